"""Products of dequantised bytes multiply the bytes themselves, on a device where that is faster."""

import math
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.passes.constants import fold_in_memory
from onnx_exec.passes.rewriting import Editor, Replacement, constant, operand, required, rewrite, rule

# A convolution with fewer channels in a group wastes the instructions that multiply bytes.
LEAST_CHANNELS = 8
# Roughly what Winograd gains on floats, for a window that slides by one.
WINOGRAD_SPEED = 2.5
# Longer sums of products of bytes could overflow.
MAX_DEPTH = 2**31 // 255**2


class Quantised(NamedTuple):
    codes: Value
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int


def multiply_bytes(graph: Graph, speed: float) -> None:
    """`speed` is how many times faster than floats the device multiplies bytes."""

    @rule("Conv")
    def convolve_bytes(node: Node, editor: Editor) -> Replacement:
        w = _weights(node, editor, 0)
        if w is None or (codes := w.codes.const) is None or codes.shape[1] < LEAST_CHANNELS:
            return None
        slides = math.prod(codes.shape[2:]) > 1 and max(node.attrs.get("strides", [1])) == 1
        if (slides and speed < WINOGRAD_SPEED) or (x := _activations(node, editor)) is None:
            return None
        sums = editor.add("ConvInteger", x.codes, codes, x.zero_point, w.zero_point, **node.attrs)
        per_channel = np.array([-1, *[1] * (codes.ndim - 2)])
        bias = operand(node, 2) and editor.add("Reshape", node.inputs[2], per_channel)
        return _scaled(editor, sums, (x.scale * w.scale).reshape(per_channel), bias)

    if speed > 1 and any(node.op == "DequantizeLinear" for inner in graph.walk() for node in inner.nodes):
        rewrite(graph, _fold_codes, _make_unsigned, convolve_bytes, _multiply_matrices)


@rule("QuantizeLinear", "Cast", "Identity", "ConstantOfShape")
def _fold_codes(node: Node, editor: Editor) -> Replacement:
    return fold_in_memory.apply(node, editor)


@rule("DequantizeLinear")
def _make_unsigned(node: Node, editor: Editor) -> Replacement:
    """Instructions take unsigned activations, and a shift of both zero points changes no result."""
    source = editor.source(node, "QuantizeLinear")
    zero_points = [constant(each, 2) for each in (source, node)]
    if source is None or any(zero is None or zero.dtype != np.int8 for zero in zero_points):
        return None
    first, second = (np.asarray(np.add(zero, 128, dtype=np.int16), np.uint8) for zero in zero_points)  # type: ignore[arg-type]
    (codes,) = editor.copy(source, *source.inputs[:2], first, output_dtype=None)
    return editor.copy(node, codes, node.inputs[1], second)


@rule("MatMul", "Gemm")
def _multiply_matrices(node: Node, editor: Editor) -> Replacement:
    transposed = bool(node.attrs.get("transB"))
    w = _weights(node, editor, 0 if transposed else 1)
    plain = not node.attrs.get("transA") and node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
    if w is None or not plain or (codes := w.codes.const) is None or codes.ndim != 2:
        return None
    if (x := _activations(node, editor)) is None:
        return None
    sums = editor.add("MatMulInteger", x.codes, codes.T if transposed else codes, x.zero_point, w.zero_point)
    return _scaled(editor, sums, x.scale * w.scale, operand(node, 2))


def _scaled(editor: Editor, sums: Value, scale: Any, bias: Value | None) -> Value:
    y = editor.add("Mul", editor.add("Cast", sums, to=TensorProto.FLOAT), np.asarray(scale))
    return editor.add("Add", y, bias) if bias else y


def _dequantised(value: Value | None, editor: Editor) -> Quantised | None:
    """The bytes that a float32 value comes from."""
    node = editor.producer(value, "DequantizeLinear")
    scale, zero_point = constant(node, 1), constant(node, 2)
    if node is None or scale is None or node.attrs.get("block_size") or node.attrs.get("output_dtype"):
        return None
    if operand(node, 2) is None and (codes := constant(node, 0)) is not None:
        zero_point = np.zeros(scale.shape, codes.dtype)
    if zero_point is None or zero_point.dtype not in (np.int8, np.uint8) or scale.dtype != dtypes.FLOAT32:
        return None
    if scale.size == 1 == zero_point.size:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    found = Quantised(required(node), scale, zero_point, node.attrs.get("axis", 1))
    return found if scale.shape == zero_point.shape else None


def _activations(product: Node, editor: Editor) -> Quantised | None:
    transpose = editor.source(product, "Transpose")
    found = _dequantised(required(transpose or product), editor)
    if found is None or found.scale.ndim:
        return None
    return found._replace(codes=editor.copy(transpose, found.codes)[0]) if transpose else found


def _weights(product: Node, editor: Editor, axis: int) -> Quantised | None:
    """They may have a scale for each index along `axis`, which is that of the results."""
    found = _dequantised(required(product, 1), editor)
    if found is None or (codes := found.codes.const) is None or codes.ndim < 2 or not codes.size:
        return None
    fits = found.scale.shape == (codes.shape[axis],) and found.axis in (axis, axis - codes.ndim)
    return found if (fits or not found.scale.ndim) and codes.size // codes.shape[axis] <= MAX_DEPTH else None
