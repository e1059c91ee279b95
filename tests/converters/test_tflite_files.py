"""Whole TFLite files: published ones against LiteRT, and damaged or unsupported ones."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import assert_same, normal, reference
from tflite_models import Tensor, fed, ints, litert, options, pack, run_litert, schema, write

import models
import onnx_exec
from onnx_exec.converters.tflite import import_tflite
from onnx_exec.errors import ModelError, UnsupportedError

FOLDER = os.environ.get("ONNX_EXEC_TEST_DATA")
FILES = sorted(path.name for path in Path(FOLDER, "tflite").glob("*.tflite")) if FOLDER else ["none"]
MEDIAPIPE = [
    "hand_landmark_full",
    "face_detection_short_range",
    "face_detection_full_range_sparse",
    "selfie_segmentation",
]


def run_directly(data, feeds):
    return onnx_exec.InferenceSession(data, "numpy").run(None, feeds)


def run_on_opencl(data, feeds):
    device = onnx_exec.devices()[0]
    if device.kind == "numpy":
        pytest.skip("there is no OpenCL device")
    session = onnx_exec.InferenceSession(data, device, small_work_on_host=False)
    assert {step.engine for step in session.profile(feeds)} <= {"opencl"}
    return session.run(None, feeds)


def run_converted(data, feeds):
    proto = onnx_exec.convert(data)
    onnx.checker.check_model(proto, full_check=True)
    return reference(proto, feeds)


def sample_feeds(data):
    feeds = {}
    for seed, detail in enumerate(litert(data).get_input_details()):
        shape, dtype = detail["shape"].tolist(), detail["dtype"]
        pixels = np.random.default_rng(seed).integers(0, 256, shape)
        feeds[detail["name"]] = (pixels / 64 - 1.9 if dtype == np.float32 else pixels).astype(dtype)
    return feeds


@pytest.mark.parametrize(
    "run", [run_directly, run_converted, pytest.param(run_on_opencl, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", FILES)
def test_published_file(test_data, name, run):
    data = (test_data / "tflite" / name).read_bytes()
    feeds = sample_feeds(data)
    got, want = run(data, feeds), run_litert(data, feeds)
    if want[0].dtype != np.uint8:
        assert_same(got, want)
        return
    assert (got[0].dtype, got[0].shape) == (want[0].dtype, want[0].shape)
    if name.startswith("mobilenet"):
        assert got[0].argmax() == want[0].argmax()
    else:
        assert np.abs(got[0].astype(int) - want[0]).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", MEDIAPIPE)
def test_mediapipe(name, device):
    data, feeds = models.fetch(name).read_bytes(), models.inputs(name)
    want = run_litert(data, feeds, reference=False)
    for model in data, onnx_exec.convert(data):
        session = onnx_exec.InferenceSession(model, device)
        for got, expected in zip(session.run(None, feeds), want, strict=True):
            assert models.relative_error(got, expected) < 1e-4
        assert device.kind == "numpy" or "opencl" in {step.engine for step in session.profile(feeds)}


@pytest.mark.slow
@pytest.mark.parametrize("name", MEDIAPIPE)
def test_converted_mediapipe_in_onnxruntime(name):
    data, feeds = models.fetch(name).read_bytes(), models.inputs(name)
    for got, want in zip(run_converted(data, feeds), run_litert(data, feeds, reference=False), strict=True):
        # onnxruntime's Sigmoid has an absolute error of 2e-8, which is 2e-4 of one model's score.
        assert models.relative_error(got, want) < 1e-4 or np.abs(got - want).max() < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("name", MEDIAPIPE)
def test_in_nchw_only_a_reshape_needs_a_transpose(name):
    nodes = onnx_exec.convert(models.fetch(name), layout="nchw").graph.node
    transposed = {node.output[0] for node in nodes if node.op_type == "Transpose"}
    assert {node.op_type for node in nodes if transposed.intersection(node.input)} <= {"Reshape"}


def small_network():
    """A strided convolution, a pool and a dense layer, for any batch and image size."""
    image = fed(normal(1, 8, 8, 3), name="image", shapeSignature=[-1, -1, -1, 3])
    features = Tensor(shape=(1, 4, 4, 4), shapeSignature=[-1, -1, -1, 4])
    pooled = Tensor(shape=(1, 4), shapeSignature=[-1, 4])
    scores = Tensor(shape=(1, 2), name="scores", shapeSignature=[-1, 2])
    filters, bias, matrix = (Tensor(data=normal(*shape)) for shape in [(4, 3, 3, 3), (4,), (2, 4)])
    operators = [
        ("CONV_2D", [image, filters, bias], [features], options("Conv2D", strideH=2, strideW=2)),
        ("MEAN", [features, ints(1, 2)], [pooled], options("Reducer")),
        ("FULLY_CONNECTED", [pooled, matrix, None], [scores], options("FullyConnected")),
    ]
    return write(([image], [scores], operators))


def test_shape_signature_leaves_sizes_open(device):
    data = small_network()
    session = onnx_exec.InferenceSession(data, device, small_work_on_host=False)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("image", [None, None, None, 3])]
    for shape in (1, 8, 8, 3), (3, 7, 10, 3):
        feeds = {"image": normal(*shape)}
        assert_same(session.run(["scores"], feeds), run_litert(data, feeds))
    assert device.kind == "numpy" or {step.engine for step in session.profile(feeds)} == {"opencl"}


def test_weights_are_reordered_at_import():
    nodes = import_tflite(small_network()).graph.nodes
    assert [node.op for node in nodes] == ["Transpose", "Conv", "Transpose", "ReduceMean", "Gemm"]
    np.testing.assert_array_equal(nodes[1].inputs[1].const, normal(4, 3, 3, 3).transpose(0, 3, 1, 2))


def test_equal_names_are_numbered():
    a, b, out = Tensor(shape=(1,), name="x"), Tensor(shape=(1,), name="x"), Tensor(shape=(1,))
    data = write(([a, b], [out], [("SUB", [a, b], [out], None)]))
    assert run_directly(data, {"x": np.float32([5]), "x_1": np.float32([2])}) == [3]


def chain(*operators):
    tensors = [Tensor(shape=(1, 1)) for _ in range(len(operators) + 1)]
    steps = [(name, [a, a], [b], settings) for (name, settings), a, b in zip(operators, tensors, tensors[1:])]
    return write((tensors[:1], tensors[-1:], steps))


def test_unsupported_operators_are_all_listed():
    data = chain(("SVDF", None), ("ADD", None), ("MyLayer", None), ("SKIP_GRAM", None), ("SVDF", None))
    with pytest.raises(UnsupportedError, match=r": MyLayer \(custom\), SKIP_GRAM, SVDF\. "):
        import_tflite(data)


def test_unsupported_forms_are_all_listed():
    data = chain(("TRANSPOSE", None), ("FULLY_CONNECTED", options("FullyConnected", weightsFormat=1)))
    with pytest.raises(UnsupportedError, match="FULLY_CONNECTED with shuffled weights, TRANSPOSE with an"):
        import_tflite(data)


def test_subgraph_that_calls_itself():
    with pytest.raises(ModelError, match="damaged"):
        import_tflite(chain(("WHILE", options("While"))))


def test_wrong_number_of_inputs():
    with pytest.raises(ModelError, match="'ABS 0' has 2 inputs"):
        import_tflite(chain(("ABS", None)))


def constant_model(constant):
    out = Tensor()
    return write(([], [out], [("DENSIFY", [constant], [out], None)]))


def test_short_weights_are_named():
    with pytest.raises(ModelError, match="'w' needs 400 bytes, but has 8"):
        import_tflite(constant_model(Tensor(shape=(100,), data=normal(2), name="w")))


def test_huge_sparse_shape_is_refused():
    sparsity = schema.SparsityParametersT([0, 1], None, [schema.DimensionMetadataT(denseSize=10**5)] * 2)
    with pytest.raises(ModelError, match="too large"):
        import_tflite(constant_model(Tensor(shape=(10**5, 10**5), data=normal(2), sparsity=sparsity)))


def test_weights_after_the_flatbuffer():
    """Files over 2 GB keep their buffers there."""
    model = schema.ModelT.InitFromPackedBuf(constant_model(Tensor(data=normal(3))), 0)
    model.buffers[1] = schema.BufferT(offset=4096, size=12)
    data = pack(model).ljust(4096, b"\0") + np.float32([1, 2, 3]).tobytes()
    assert import_tflite(data).graph.outputs[0].const.tolist() == [1, 2, 3]
    with pytest.raises(ModelError, match="needs 12 bytes, but has 0"):
        import_tflite(data[:4096])


def test_damage_gives_a_model_error_and_no_large_allocation():
    data, refusals = small_network(), 0
    damaged = [data[:length] for length in range(0, len(data), 16)]
    for place in range(0, len(data), 8):
        damaged += [data[:place] + word + data[place + 4 :] for word in (b"\xff\xff\xff\x7f", b"\x09\0\0\0")]
    tracemalloc.start()
    for each in damaged:
        try:
            import_tflite(each)
        except ModelError:
            refusals += 1
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert refusals > len(damaged) / 3
    assert peak < 10_000_000
