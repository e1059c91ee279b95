"""Building graphs: layouts, saving, and the refusal of bad arguments."""

import inspect

import numpy as np
import onnx
import pytest
from graphs import assert_same, normal, parse, reference

from onnx_exec.errors import InputError
from onnx_exec.webnn import ML, MLGraphBuilder


def new_builder(device="numpy"):
    return ML().create_context(device=device, small_work_on_host=False).create_graph_builder()


def compute(builder, feeds, *operands):
    graph = builder.build({f"y{index}": operand for index, operand in enumerate(operands)})
    results = list(builder.context.compute(graph, feeds).values())
    if builder.context.device.kind != "numpy":
        assert {step.engine for step in graph.session.profile(feeds)} == {"opencl"}
    return results


def test_every_operator_is_a_method_with_a_signature():
    operators = new_builder().context.op_support_limits()
    assert len(operators) == 95
    assert operators["gather"]["indices"] == ["int32", "uint32", "int64"]
    assert str(inspect.signature(MLGraphBuilder.gather)) == "(self, input, indices, *, axis=0, label='')"


def test_every_filter_layout_gives_the_same_convolution(device):
    image, weights = normal(1, 4, 6, 5), normal(6, 2, 3, 2)
    text = "g (float[1,4,6,5] x) => (float[1,6,H,W] y) { y = Conv <group=2, pads=[1,2,0,3]> (x, w) }"
    (want,) = reference(parse(text, w=weights), {"x": image})
    builder = new_builder(device)
    x, results = builder.input("x", [1, 6, 5, 4]), []
    options = {"groups": 2, "padding": [1, 0, 2, 3], "input_layout": "nhwc"}
    for layout in "oihw", "hwio", "ohwi", "ihwo":
        filter = builder.constant(np.einsum(f"oihw->{layout}", weights))
        results.append(builder.conv2d(x, filter, filter_layout=layout, **options))
    assert (results[0].data_type, results[0].shape) == ("float32", [1, 5, 9, 6])
    got = compute(builder, {"x": image.transpose(0, 2, 3, 1)}, *results)
    assert_same(got, [want.transpose(0, 2, 3, 1)] * 4)


def test_indices_are_clamped_silently(device):
    builder = new_builder(device)
    x, indices = builder.input("x", [3]), builder.input("indices", [3], "int32")
    gathered = builder.gather(x, indices)
    scattered = builder.scatter_elements(x, indices, builder.constant([7.0, 8.0, 9.0]))
    feeds = {"x": np.float32([1, 2, 3]), "indices": np.int32([99, -2, -99])}
    assert [y.tolist() for y in compute(builder, feeds, gathered, scattered)] == [[3, 2, 1], [9, 8, 7]]


def test_tests_of_numbers_and_rounding(device):
    builder = new_builder(device)
    x = builder.input("x", [5])
    results = builder.is_nan(x), builder.is_infinite(x), builder.round_even(x)
    got = compute(builder, {"x": np.float32([np.nan, -np.inf, 0.5, 1.5, -2.5])}, *results)
    rounded = np.float32([np.nan, -np.inf, 0, 2, -2])
    assert_same(got, [np.uint8([1, 0, 0, 0, 0]), np.uint8([0, 1, 0, 0, 0]), rounded])


def test_quantisation_saturates():
    builder = new_builder()
    x, scale = builder.input("x", [3]), builder.constant(0.5)
    results = [builder.quantize_linear(x, scale, builder.constant(1, data_type=t)) for t in ("int8", "int32")]
    got = compute(builder, {"x": np.float32([-1e12, 1.25, 1e12])}, *results)
    assert [y.tolist() for y in got] == [[-128, 3, 127], [-(2**31), 3, 2**31 - 1]]


def test_numbers_saturate_in_an_integer_type():
    builder = new_builder()
    x = builder.input("x", [2], "uint8")
    results = builder.clamp(x, min_value=-5, max_value=1000), builder.pad(x, [1], [0], value=300)
    assert [y.tolist() for y in compute(builder, {"x": [0, 255]}, *results)] == [[0, 255], [255, 0, 255]]


def test_constants_are_copied_and_unused_inputs_dropped():
    builder, weights = new_builder(), np.ones(2)
    builder.input("unused", [1])
    y = builder.add(builder.input("x", [2]), builder.constant(weights))
    weights[:] = 5
    assert_same(compute(builder, {"x": np.float32([1, 2])}, y), [np.float32([2, 3])])


def test_a_saved_graph_runs_in_onnxruntime(tmp_path):
    builder = new_builder()
    x = builder.input("image", [1, 5, 5, 3])
    filter = builder.constant(normal(4, 3, 3, 3))
    features = builder.conv2d(x, filter, input_layout="nhwc", filter_layout="ohwi", label="stem")
    pooled = builder.average_pool2d(builder.relu(features), layout="nhwc")
    graph = builder.build({"scores": builder.softmax(builder.reshape(pooled, [1, 4]), 1)})
    feeds = {"image": normal(1, 5, 5, 3)}
    got = builder.context.compute(graph, feeds)
    graph.save(tmp_path / "model.onnx")
    saved = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [node.name for node in saved.graph.node if node.op_type == "Conv"][0].startswith("stem")
    assert_same([got["scores"]], reference(saved, feeds))


def zeros(builder, *shape, data_type="float32"):
    return builder.constant(np.zeros(shape, data_type))


# Each call gets a builder and an input of shape [1, 3, 4, 4].
REFUSALS = [
    (lambda b, x: b.add(x, 1.0), r"add: b must be an MLOperand, not float\. Make one with"),
    (lambda b, x: b.add(x, zeros(b, 1, data_type="int32")), "a is float32 and b is int32"),
    (lambda b, x: b.add(x, zeros(b, 5), label="skip"), "add 'skip': .*4 against 5"),
    (lambda b, x: b.add(x, zeros(new_builder(), 1)), "b belongs to another builder"),
    (lambda b, x: b.exp(b.cast(x, "int32")), "data type of input is 'int32', but must be one of float32"),
    (lambda b, x: b.relu(x, alpha=1), "unexpected keyword argument 'alpha'"),
    (lambda b, x: b.conv2d(x, zeros(b, 2, 4, 1, 1)), "nchw input has 3 channels"),
    (lambda b, x: b.conv2d(x, zeros(b, 2, 3, 5, 5)), r"window spans \[5, 5\]"),
    (lambda b, x: b.conv2d(x, zeros(b, 2, 3, 1, 1), padding=[1, 1]), "must be a list of 4 integers"),
    (lambda b, x: b.conv2d(x, zeros(b, 2, 3, 1, 1), strides=[1, 0]), r"strides\[1\] is 0"),
    (lambda b, x: b.conv2d(x, zeros(b, 2, 3, 1, 1), bias=zeros(b, 3)), r"bias has shape \[3\]"),
    (lambda b, x: b.conv2d(x, x, filter_layout="iohw"), "must be one of oihw, hwio, ohwi, ihwo"),
    (lambda b, x: b.conv_transpose2d(x, zeros(b, 3, 1, 2, 2), output_sizes=[5, 9]), "from 5 to 5"),
    (lambda b, x: b.max_pool2d(x, output_sizes=[2, 2]), r"output_sizes\[0\] is 2"),
    (lambda b, x: b.matmul(x, zeros(b, 3, 2)), "a has 4 columns, but b has 3 rows"),
    (lambda b, x: b.softmax(x, -1), "axis is -1, but must be an integer from 0 to 3"),
    (lambda b, x: b.softmax(x), "axis is None"),
    (lambda b, x: b.reduce_sum(x, axes=[1, 1]), "an axis twice"),
    (lambda b, x: b.reshape(x, [5, 5]), "differ in their number of elements"),
    (lambda b, x: b.expand(x, [3, 4, 1]), "does not broadcast"),
    (lambda b, x: b.tile(x, [1000] * 4), "more than 2,147,483,647 elements"),
    (lambda b, x: b.transpose(x, permutation=[1, 0]), "list of 4 integers"),
    (lambda b, x: b.slice(x, [0, 2, 0, 0], [1, 2, 1, 1]), "outside the input's shape"),
    (lambda b, x: b.split(x, 3, axis=2), "does not divide axis 2"),
    (lambda b, x: b.concat([], 0), "at least one entry"),
    (lambda b, x: b.concat([x, zeros(b, 1, 3, 4, 5)], 0), r"inputs\[1\] has shape"),
    (lambda b, x: b.pad(x, [0, 0, 0, 4], [0] * 4, mode="reflection"), "from 0 to 3"),
    (lambda b, x: b.clamp(x, min_value=2, max_value=1), "above max_value"),
    (lambda b, x: b.gru(zeros(b, 2, 1, 3), zeros(b, 1, 6, 3), zeros(b, 1, 6, 3), 2, 2), "recurrent_weight"),
    (lambda b, x: b.input("x", [1]), "already has the name 'x'"),
    (lambda b, x: b.input("z", [0]), r"shape\[0\] is 0"),
    (lambda b, x: b.input("z", [1], "double"), "data_type is 'double'"),
    (lambda b, x: b.constant([300], data_type="uint8"), "300 overflows uint8"),
    (lambda b, x: b.constant(np.uint64([2**63]), data_type="int64"), "overflows int64"),
    (lambda b, x: b.constant([0.5], data_type="int32"), "holds float64"),
    (lambda b, x: b.build({}), "at least one entry"),
    (lambda b, x: b.build({"y": x}), "is an input or a constant"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_bad_argument_is_named_and_the_builder_stays_usable(call, message):
    builder = new_builder()
    x, image = builder.input("x", [1, 3, 4, 4]), normal(1, 3, 4, 4)
    with pytest.raises(InputError, match=message):
        call(builder, x)
    assert_same(compute(builder, {"x": image}, builder.neg(x)), [-image])


def test_a_builder_builds_once():
    builder = new_builder()
    y = builder.relu(builder.input("x", [1]))
    builder.build({"y": y})
    with pytest.raises(InputError, match="has built its graph"):
        builder.relu(y)
