import json

import numpy as np
import onnx
import pytest
from graphs import assert_same, normal, parse, reference
from onnx import TensorProto, numpy_helper
from rewrites import counted, operators

import onnx_exec
from onnx_exec import ConversionError, InputError
from onnx_exec.accuracy import relative_error
from onnx_exec.cli import main
from onnx_exec.conversion.pipeline import Conversion
from onnx_exec.conversion.settings import Settings
from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.simplify import PASSES

IMAGE = normal(2, 8, 6, 5)


def network(opset=18):
    text = """g (float[n, 8, 6, 5] x) => (float[n, 8, 6, 5] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) hidden = Relu(a) b = Conv<pads = [1, 1, 1, 1]>(hidden, v)
        y = Add(b, hidden) }"""
    return parse(text, opset, w=normal(8, 8, 3, 3), v=normal(8, 8, 3, 3, seed=1))


def overflowing():
    text = "g (float[1, 32] x) => (float[1, 32] y) { a = MatMul(x, big) y = MatMul(a, small) }"
    return parse(text, big=normal(32, 32, scale=1.5e4), small=normal(32, 32, scale=1e-3))


def dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def weight_types(model):
    return {tensor.data_type for tensor in model.graph.initializer}


def test_names_metadata_and_overridable_inputs_are_kept():
    text = "g (float[2] x, float[2] w) => (float[2] y) { n = Neg(w) s = Add(x, n) y = Identity(s) }"
    model = parse(text, w=normal(2))
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    before = model.SerializeToString()
    result = onnx_exec.convert(model)
    assert model.SerializeToString() == before
    assert result.metadata_props == model.metadata_props
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    for feeds in ({"x": normal(2)}, {"x": normal(2), "w": normal(2, seed=1)}):
        assert_same(reference(result, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("precision", "stored"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)]
)
@pytest.mark.parametrize("opset", [11, 18])
def test_precision_halves_the_weights_and_keeps_the_ends(precision, stored, opset):
    result = onnx_exec.convert(network(opset), precision)
    assert weight_types(result) == {stored}
    assert operators(result.graph)["Cast"] <= 3
    (got,), (want,) = reference(result, {"x": IMAGE}), reference(network(), {"x": IMAGE})
    assert got.dtype == np.float32
    assert 0 < relative_error(got, want) < 1e-2


def test_narrow_ends():
    result = onnx_exec.convert(network(), "fp16", narrow_io=True)
    assert reference(result, {"x": IMAGE.astype(np.float16)})[0].dtype == np.float16


def test_tied_weights_are_stored_once():
    text = """g (int64[3] ids) => (float[3, 200] y) {
        e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }"""
    for precision in ("fp16", "bf16"):
        result = onnx_exec.convert(parse(text, table=normal(200, 64)), precision)
        assert [len(tensor.raw_data) for tensor in result.graph.initializer] == [200 * 64 * 2]


def test_a_branch_computes_in_fp16_and_returns_its_declared_type():
    text = """g (float[1, 32] x, bool c) => (float[1, 32] y) {
        a = MatMul(x, w)
        y = If(c) <then_branch = t () => (float[1, 32] p) { p = MatMul(a, w) },
                   else_branch = e () => (float[1, 32] q) { q = Exp(a) }> }"""
    model = parse(text, w=normal(32, 32, scale=0.1))
    result = onnx_exec.convert(model, "fp16")
    assert weight_types(result) == {TensorProto.FLOAT16}
    for choice in (True, False):
        feeds = {"x": normal(1, 32), "c": np.array(choice)}
        assert_same(reference(result, feeds), reference(model, feeds), 1e-2, 1e-2)


def test_overflow_fails_on_noise_and_is_avoided_with_samples():
    with pytest.raises(ConversionError, match="new NaNs or infinities"):
        onnx_exec.convert(overflowing(), "fp16")
    feeds = {"x": normal(1, 32)}
    result = onnx_exec.convert(overflowing(), "fp16", samples=feeds)
    got = onnx_exec.InferenceSession(result, "numpy").run(None, feeds)
    assert relative_error(got, reference(overflowing(), feeds)) < 2e-3


def test_rounding_fails_only_on_samples_and_can_be_overridden():
    onnx_exec.convert(network(), "bf16", tolerance=1e-6)
    with pytest.raises(ConversionError, match="Output 'y' has an error"):
        onnx_exec.convert(network(), "bf16", samples={"x": IMAGE}, tolerance=1e-6)
    with pytest.warns(UserWarning, match="Output 'y' has an error"):
        onnx_exec.convert(network(), "bf16", samples={"x": IMAGE}, tolerance=1e-6, force=True)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_wrong_rewrite_fails(precision, monkeypatch):
    def spoil(graph):
        graph.nodes[1].op = "Abs"
        return False

    monkeypatch.setitem(PASSES, "spoil", spoil)
    with pytest.raises(ConversionError, match="on the generated inputs"):
        onnx_exec.convert(network(), precision)


def test_both_runs_draw_the_same_numbers():
    text = """g (float[9] x) => (float[9] y, float[9] z) {
        dead = RandomNormalLike(x) r = RandomNormalLike(x) y = Identity(r) z = RandomNormalLike(x) }"""
    assert operators(onnx_exec.convert(parse(text)).graph) == counted("RandomNormalLike RandomNormalLike")


def test_a_model_that_refuses_generated_inputs_is_reported_as_unchecked():
    model = parse("g (float[n] x) => (float[7, 3] y) { y = Reshape(x, shape) }", shape=[7, 3])
    with pytest.warns(UserWarning, match="not checked.*--sample"):
        onnx_exec.convert(model)


@pytest.mark.parametrize("shape", [(2, 8, 6, 5), (2, 6, 5, 8)])
def test_layout_there_and_back(shape):
    last = onnx_exec.convert(network(), layout="nhwc", shapes={"x": shape})
    assert dims(last.graph.input[0]) == dims(last.graph.output[0]) == [2, 6, 5, 8]
    (want,) = reference(network(), {"x": IMAGE})
    assert_same(reference(last, {"x": IMAGE.transpose(0, 2, 3, 1)}), [want.transpose(0, 2, 3, 1)], atol=1e-4)
    assert onnx_exec.convert(last, layout="nhwc").graph.input == last.graph.input
    assert operators(onnx_exec.convert(last, layout="nchw").graph) == operators(network().graph)


def test_tflite_in_nchw_has_no_transposes(test_data):
    path = test_data / "tflite" / "mobilenet_v1_0.25_128_quant.tflite"
    result = onnx_exec.convert(path, layout="nchw")
    assert dims(result.graph.input[0]) == [1, 3, 128, 128]
    assert "Transpose" not in operators(result.graph)


def test_cutting():
    head = onnx_exec.convert(network(), outputs=["hidden"])
    tail = onnx_exec.convert(network(), inputs=["hidden"])
    assert dims(tail.graph.input[0]) == ["n", 8, 6, 5]
    assert len(head.graph.initializer) == len(tail.graph.initializer) == len(tail.graph.input) == 1
    (hidden,) = reference(head, {"x": IMAGE})
    assert_same(reference(tail, {"hidden": hidden}), reference(network(), {"x": IMAGE}))


def test_edits_change_the_signature_before_the_check():
    def take_bytes(model):
        (old,) = model.graph.inputs
        model.graph.inputs = [Value("pixels", np.dtype(np.uint8), old.shape)]
        model.graph.nodes.insert(0, Node("Cast", [*model.graph.inputs], [old], {"to": 1}, opset=18))

    conversion = Conversion(network(), Settings(edits=[take_bytes]))
    conversion.finish([{"pixels": np.ones(IMAGE.shape, np.uint8)}])
    assert conversion.report.errors == {"y": 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "Unknown precision"),
        ({"layout": "hwc"}, "Unknown layout"),
        ({"narrow_io": True}, "need a precision"),
        ({"precision": "bf16", "opset": 11}, "from 13 to"),
        ({"shapes": {"image": [1]}}, "inputs are"),
        ({"shapes": {"x": [1, 3, 6, 5]}}, "takes shape"),
        ({"shapes": {"n": -1}}, "whole numbers"),
        ({"outputs": ["hiden"]}, "Similar names are 'hidden'"),
        ({"inputs": ["b"], "outputs": ["a"]}, "No output depends on 'b'"),
        ({"samples": {"x": normal(3)}}, "takes shape"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        onnx_exec.convert(network(), **options)


def test_cases_keep_their_values(test_data):
    folders = sorted((test_data / "cases").iterdir())
    assert folders
    for folder in folders:
        case = json.loads((folder / "case.json").read_text())
        precision = None if case["precision"] == "fp32" else case["precision"]
        session = onnx_exec.InferenceSession(onnx_exec.convert(folder / "model.onnx", precision), "numpy")
        for data in folder.glob("test_data_set_*"):
            inputs, outputs = (map(onnx.load_tensor, sorted(data.glob(p))) for p in ("input_*", "output_*"))
            got = session.run(None, {tensor.name: numpy_helper.to_array(tensor) for tensor in inputs})
            assert_same(got, list(map(numpy_helper.to_array, outputs)), case["rtol"], case["atol"])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "in.onnx")
    np.save("x.npy", IMAGE)

    def call(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["convert", *line.split()])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return out + err

    return call


def test_the_command_prints_a_table_and_the_error(command):
    lines = [
        line.split() for line in command("in.onnx -o out.onnx --precision fp16 --sample x.npy").splitlines()
    ]
    assert ["weight", "bytes", "4,608", "2,304"] in lines
    assert any(line[:1] == ["y"] and 0 < float(line[1]) < 2e-2 for line in lines)
    onnx.checker.check_model("out.onnx", full_check=True)
    assert json.loads(command("in.onnx -o out.onnx --to hidden --json"))["errors"] == {"hidden": 0}


def test_a_failure_leaves_earlier_files_alone(command, tmp_path):
    command("in.onnx -o out.onnx --external-data")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert tmp_path / "out.onnx.data" in before
    failing = "in.onnx -o out.onnx --external-data --precision bf16 --sample x.npy --tolerance 0"
    assert "--force" in command(failing, status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert "warning:" in command(f"{failing} --force")
    assert weight_types(onnx.load("out.onnx")) == {TensorProto.BFLOAT16}


def test_the_weights_of_a_renamed_input_are_not_overwritten(command, tmp_path):
    command("in.onnx -o model.onnx --external-data")
    (tmp_path / "model.onnx").rename("old.onnx")
    assert "holds the weights" in command("old.onnx -o model.onnx --external-data --precision fp16", status=1)
    command("old.onnx -o old.onnx --external-data --precision fp16")
    assert weight_types(onnx.load("old.onnx")) == {TensorProto.FLOAT16}
