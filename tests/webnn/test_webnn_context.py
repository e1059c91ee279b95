"""Device types, tensors and dispatch."""

from types import SimpleNamespace

import numpy as np
import pytest

from onnx_exec.errors import DeviceError, InputError
from onnx_exec.webnn import ML
from onnx_exec.webnn import context as context_module


@pytest.fixture
def context(device):
    return ML().create_context(device=device, small_work_on_host=False)


def doubler(context):
    builder = context.create_graph_builder()
    return builder.build({"y": builder.mul(builder.input("x", [2]), builder.constant(2.0))})


def pretend_devices(monkeypatch, *kinds):
    found = [SimpleNamespace(kind=kind, name=f"some {kind}") for kind in kinds]
    monkeypatch.setattr(context_module, "devices", lambda: found)
    monkeypatch.setattr(context_module, "select", lambda device: device)


def test_each_device_type_takes_its_kind(monkeypatch):
    pretend_devices(monkeypatch, "numpy", "gpu", "accelerator", "cpu")
    contexts = [ML().create_context(device_type=wanted) for wanted in ("cpu", "gpu", "npu")]
    assert [context.device.kind for context in contexts] == ["cpu", "gpu", "accelerator"]
    assert [context.accelerated for context in contexts] == [False, True, True]
    assert ML().create_context(accelerated=False).device.kind == "cpu"


def test_a_missing_device_type_is_not_swapped(monkeypatch):
    pretend_devices(monkeypatch, "numpy")
    assert ML().create_context("cpu").device.kind == "numpy"
    with pytest.raises(DeviceError, match=r"no OpenCL accelerator \(npu\)\. It has: some numpy"):
        ML().create_context("npu")
    with pytest.raises(DeviceError, match="no OpenCL GPU"):
        ML().create_context("gpu")


@pytest.mark.parametrize("options", [{"device_type": "tpu"}, {"precision": "fp8"}, {"colour": "red"}])
def test_wrong_options(options):
    with pytest.raises(InputError):
        ML().create_context(**options)


def test_dispatches_chain_through_tensors(context):
    graph, (a, b, c) = doubler(context), (context.create_tensor([2]) for _ in range(3))
    assert context.read_tensor(b).tolist() == [0, 0]
    context.write_tensor(a, [1, 2])
    for source, target in (a, b), (b, c), (c, a):
        context.dispatch(graph, {"x": source}, {"y": target})
    assert [context.read_tensor(tensor).tolist() for tensor in (a, b, c)] == [[8, 16], [2, 4], [4, 8]]


def test_outputs_share_no_memory(context):
    builder = context.create_graph_builder()
    x = builder.input("x", [2])
    same, negated = builder.identity(x), builder.neg(x)
    fixed = builder.identity(builder.constant([5.0, 6.0]))
    graph = builder.build({"x": same, "a": negated, "b": negated, "c": fixed})
    source, outputs = context.create_tensor([2]), {name: context.create_tensor([2]) for name in "xabc"}
    for _ in range(2):
        context.write_tensor(source, [1, 2])
        context.dispatch(graph, {"x": source}, outputs)
        context.write_tensor(source, [0, 0])
        for name, want in zip("xabc", [[1, 2], [-1, -2], [-1, -2], [5, 6]]):
            assert context.read_tensor(outputs[name]).tolist() == want
            context.write_tensor(outputs[name], [9, 9])


def test_a_constant_tensor_outlives_its_use():
    context = ML().create_context(device="numpy")
    builder, tensor = context.create_graph_builder(), context.create_constant_tensor(np.int32([3, 4]))
    graph = builder.build({"y": builder.neg(builder.constant(tensor))})
    tensor.destroy()
    assert context.compute(graph, {})["y"].tolist() == [-3, -4]


def test_misused_tensors(context):
    graph, x, y = doubler(context), context.create_tensor([2]), context.create_tensor([2])
    foreign, destroyed = ML().create_context(device="numpy").create_tensor([2]), context.create_tensor([2])
    destroyed.destroy()
    for tensor, message in [
        (foreign, "belongs to another context"),
        (destroyed, "has been destroyed"),
        (y, "a tensor of its own"),
        (context.create_tensor([3], "int32"), r"input 'x' is float32\[2\], but its tensor is int32\[3\]"),
        (context.create_constant_tensor(np.float32([1, 2])), "is a constant tensor"),
        (np.float32([1, 2]), "must be an MLTensor, not ndarray"),
    ]:
        with pytest.raises(InputError, match=message):
            context.dispatch(graph, {"x": tensor}, {"y": y})
    with pytest.raises(InputError, match=r"outputs are \['y'\], but \['z'\] were given"):
        context.dispatch(graph, {"x": x}, {"z": y})
    with pytest.raises(InputError, match="not readable"):
        context.read_tensor(context.create_tensor([2], readable=False))
    with pytest.raises(InputError, match="not writable"):
        context.write_tensor(context.create_tensor([2], writable=False), [1, 2])
    with pytest.raises(InputError, match=r"data has shape \[3\]"):
        context.write_tensor(x, [1, 2, 3])


def test_destroying_a_context_destroys_what_it_owns(context):
    graph, tensor = doubler(context), context.create_tensor([2])
    context.destroy()
    for use in lambda: context.read_tensor(tensor), lambda: context.compute(graph, {}), graph.to_onnx:
        with pytest.raises(InputError, match="has been destroyed"):
            use()
