"""Test graphs written as a bare list of nodes, typed by their feeds. Every node's results are outputs."""

import numpy as np
import pytest
from graphs import check, parse
from onnx import helper

import onnx_exec
from onnx_exec.converters.load import load_model
from onnx_exec.interpreter.walk import Interpreter
from onnx_exec.ir import sizes
from onnx_exec.ir.tensor import Tensor


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def strings(*values):
    return np.array(values, object)


def model_of(nodes, feeds, opset=18, **constants):
    model = parse(f"g () => () {{ {nodes} }}", opset, **constants)
    for name, feed in feeds.items():
        element_type = helper.np_dtype_to_tensor_dtype(feed.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element_type, feed.shape))
    names = [name for node in model.graph.node for name in node.output if name]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return model


def check_nodes(nodes, feeds, device, want=None, opset=18, on_host=(), atol=1e-5, **constants):
    check(model_of(nodes, feeds, opset, **constants), feeds, device, want, atol=atol, on_host=on_host)


def run_nodes(nodes, feeds, opset=18, **constants):
    """The results on NumPy."""
    return onnx_exec.InferenceSession(model_of(nodes, feeds, opset, **constants), "numpy").run(None, feeds)


def assert_refused(message, nodes, feeds, opset=18, **constants):
    with pytest.raises(onnx_exec.Error, match=message):
        run_nodes(nodes, feeds, opset, **constants)


def assert_trace_holds(nodes, x, axis, opset=18, **constants):
    """Trace with 7 elements along a symbolic axis of `x`. The guards and shapes must hold for `x` itself."""
    symbol = sizes.Symbol("s0", 2, hint=7, guards=sizes.Guards())
    actual = {symbol: x.shape[axis]}
    graph = load_model(model_of(nodes, {"x": x}, opset, **constants)).graph
    symbolic = Tensor("input", [], x.dtype, (*x.shape[:axis], symbol.size, *x.shape[axis + 1 :]))
    traced = Interpreter().call(graph, {}, symbolic)

    for (gap, relation), held in symbol.guards.assumed.items():
        assert sizes.RELATIONS[relation](sizes.substitute(gap, actual), 0) == held, (gap, relation)
    for tensor, array in zip(traced, run_nodes(nodes, {"x": x}, opset, **constants), strict=True):
        shape = tuple(sizes.substitute(size, actual) for size in tensor.shape)
        assert (shape, tensor.dtype) == (array.shape, array.dtype)
