import itertools
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from graphs import normal, parse

from onnx_exec import InferenceSession, InputError


def echo(declared):
    return InferenceSession(parse(f"g ({declared} x) => ({declared} x) {{}}"), "numpy")


@pytest.fixture
def adder():
    return InferenceSession(
        parse("g (float[n, 3, 4, 4] a, float[n, 1, 1, 1] b) => (y, z) { y = Add(a, b) z = Neg(b) }"), "numpy"
    )


def test_describes_itself_as_onnxruntime_does():
    model = parse(
        """g (float16[n, ?, 2] x, seq(int64[2]) s, map(string, float) m, float w) =>
             (float16[n, ?, 2] y, seq(map(int64, float)) z, float v) {
            y = Identity(x)  v = Neg(w)  z = ai.onnx.ml.ZipMap <classlabels_int64s = [1]> (p) }""",
        w=np.float32(1),
        p=normal(1, 1),
    )
    model.producer_name, model.model_version = "test", 3
    model.metadata_props.add(key="k", value="v")
    ours, theirs = InferenceSession(model, "numpy"), onnxruntime.InferenceSession(model.SerializeToString())
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, want = ([(a.name, a.shape, a.type) for a in getattr(s, method)()] for s in (ours, theirs))
        assert got == want
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)


def test_awkward_arrays_are_accepted_and_left_alone(device):
    session = InferenceSession(
        parse("g (float[2, 3] x) => (y) { y = Relu(x) }"), device, small_work_on_host=False
    )
    x = normal(2, 3)
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    read_only = np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    for given in (
        x.copy(),
        strided,
        read_only,
        np.asfortranarray(x),
        x.astype(">f4"),
        x.astype(float),
        x.tolist(),
    ):
        np.testing.assert_array_equal(session.run(None, {"x": given})[0], np.maximum(x, 0), strict=True)
        np.testing.assert_array_equal(given, x)


@pytest.mark.parametrize(
    ("declared", "given", "want"),
    [
        ("uint8[2]", [0, 255], np.array([0, 255], np.uint8)),
        ("int64", 5, np.array(5)),
        ("int32[0]", [], np.zeros(0, np.int32)),
        ("bool[2]", [0, 1], np.array([False, True])),
        ("float16[2]", [np.inf, 1], np.array([np.inf, 1], np.float16)),
        ("float[1]", [-3.4028235e38], np.array([np.finfo(np.float32).min])),
        ("float[1]", np.ones(1, ml_dtypes.bfloat16), np.ones(1, np.float32)),
        ("bfloat16[1]", [2.0], np.array([2], ml_dtypes.bfloat16)),
        ("int4[1]", [-8], np.array([-8], ml_dtypes.int4)),
        ("string[2]", np.array(["a", "é"]), np.array(["a", "é"], object)),
        ("string[1]", ["é".encode()], np.array(["é"], object)),
    ],
)
def test_casts(declared, given, want):
    np.testing.assert_array_equal(echo(declared).run(None, {"x": given})[0], want, strict=True)


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ("int64[1]", [1.0], "floats are not rounded"),
        ("uint8[1]", [-1], "-1 overflows uint8"),
        ("int64[1]", np.array([2**63], np.uint64), "overflows int64"),
        ("int64[1]", [2**70], "at most 64 bits"),
        ("bool[1]", [2], "2 overflows bool"),
        ("float16[1]", [7e4], "70000.0 overflows float16"),
        ("float8e4m3fn[1]", [500.0], "overflows"),
        ("float[1]", ["1"], "not real numbers"),
        ("float[1]", [1j], "not real numbers"),
        ("float[2, ?]", [[1], [1, 2]], "inhomogeneous"),
        ("float", None, "NoneType"),
        ("string[2]", ["a", 1], "not every element is a string"),
        ("seq(int64[1])", np.zeros((2, 1), int), "Pass a list"),
        ("seq(int64[1])", [[1], [0.5]], "floats are not rounded"),
        ("map(int64, float)", [1], "Pass a dict"),
        ("map(int64, float)", {"a": 1}, "not real numbers"),
        ("optional(int8[1])", [300], "overflows"),
    ],
)
def test_refused_values(declared, given, message):
    with pytest.raises(InputError, match=f"Input 'x' takes .*{message}"):
        echo(declared).run(None, {"x": given})


def test_containers():
    (items,) = echo("seq(float[?])").run(None, {"x": ([1], np.array([2.0, 3.0]))})
    assert [(item.dtype, item.tolist()) for item in items] == [(np.float32, [1]), (np.float32, [2, 3])]
    assert echo("map(string, float)").run(None, {"x": {"a": 1}}) == [{"a": 1.0}]
    assert echo("optional(float[1])").run(None, {}) == [None]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": (1, 3, 4, 4)}, r"missing 'b'. It takes 'a' \(float32\[n, 3, 4, 4\]\)"),
        ({"a": (1, 3, 4, 4), "c": (1,)}, "no input 'c'"),
        ({"a": (1, 3, 5, 4), "b": (1, 1, 1, 1)}, r"takes shape \[n, 3, 4, 4\], but was given \[1, 3, 5, 4\]"),
        ({"a": (1, 4, 4, 3), "b": (1, 1, 1, 1)}, r"NHWC.*transpose\(0, 3, 1, 2\)"),
        ({"a": (3, 4, 4), "b": (1, 1, 1, 1)}, "batch axis"),
        ({"a": (2, 3, 4, 4), "b": (1, 1, 1, 1)}, "'n' is 2 on axis 0 of 'a', but 1 on axis 0 of 'b'"),
    ],
)
def test_refused_names_and_shapes_leave_the_session_usable(adder, shapes, message):
    good = {"a": normal(1, 3, 4, 4), "b": normal(1, 1, 1, 1)}
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            adder.run(None, {name: normal(*shape) for name, shape in shapes.items()})
        np.testing.assert_array_equal(adder.run(["z"], good), [-good["b"]])


@pytest.mark.parametrize(("names", "feeds"), [(["w"], {}), ("y", {}), (None, [1])])
def test_wrong_calls(adder, names, feeds):
    with pytest.raises(InputError):
        adder.run(names, feeds)


@pytest.mark.parametrize("pickled", [False, True])
def test_outputs_are_the_callers_own(device, pickled):
    model = parse(
        """g (float[2, 2] x, float[2, 2] d) => (x, d, w, t, a, b, c) {
            t = Transpose(x)  a = Add(x, w)  b = Identity(a)  c = Flatten <axis = 0> (a) }""",
        w=normal(2, 2, seed=1),
        d=normal(2, 2, seed=2),
    )
    session, x = InferenceSession(model, device, small_work_on_host=False), normal(2, 2)
    if pickled:
        options, session = session.options, pickle.loads(pickle.dumps(session))
        assert (session.device.id, session.options) == (device.id, options)
    outputs = [*session.run(None, {"x": x}), *session.run(["a", "a"], {"x": x})]
    assert all(y.flags.writeable and y.flags.c_contiguous for y in outputs)
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations([x, *outputs], 2)))
    want = [y.copy() for y in outputs]
    for y in outputs:
        y.fill(9)
    for again, expected in zip(session.run(None, {"x": x}), want):
        np.testing.assert_array_equal(again, expected)


def test_import_starts_no_driver_and_the_other_ways_in_load_on_use():
    script = """if True:
        import sys, onnx_exec
        assert not {"pyopencl", "PIL", "typer", "onnxruntime", "huggingface_hub"} & sys.modules.keys()
        assert onnx_exec.vision.load_image and onnx_exec.backend.prepare
        assert callable(onnx_exec.convert)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_device_tensors_feed_run_and_dispatch(device):
    model = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    session, x = InferenceSession(model, device, small_work_on_host=False), normal(5)
    (negated,) = session.dispatch({"x": x})
    (restored,) = session.dispatch({"x": negated})
    np.testing.assert_array_equal(restored.numpy(), x)
    np.testing.assert_array_equal(session.run(None, {"x": device.tensor(x)}), [-x])
    for wrong, message in [(x.astype(np.float16), "device tensor of float16"), (x[None], "takes shape")]:
        with pytest.raises(InputError, match=message):
            session.dispatch({"x": device.tensor(wrong)})


def test_result_does_not_alias_a_device_tensor(device):
    session, x = InferenceSession(parse("g (float[5] x) => (x) {}"), device), normal(5)
    tensor = device.tensor(x)
    session.run(None, {"x": tensor})[0].fill(9)
    np.testing.assert_array_equal(tensor.numpy(), x)
