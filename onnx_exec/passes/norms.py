"""LayerNormalization and RMSNormalization, recovered from their spelled-out forms."""

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.fusions import scalar, with_scalar
from onnx_exec.passes.rewriting import (
    Editor,
    Replacement,
    constant,
    integers,
    operand,
    required,
    rule,
    split_constant,
)


def _mean_of(value: Value | None, editor: Editor) -> tuple[Value, int] | None:
    """The `x` of a mean over the last axes, and the first of those, counted from the end."""
    mean = editor.producer(value, "ReduceMean")
    axes = integers(mean, "axes", 1) if mean else None
    if mean is None or not axes or not mean.attrs.get("keepdims", 1) or not (shape := required(mean).shape):
        return None
    trailing = sorted(axis % len(shape) - len(shape) for axis in axes) == list(range(-len(axes), 0))
    return (required(mean), -len(axes)) if trailing else None


def _root_mean_square(value: Value | None, editor: Editor) -> tuple[Value, int, float] | None:
    """The `x`, the axis and the epsilon of `value = sqrt(mean(x * x) + epsilon)`."""
    parts = split_constant(editor.source(editor.producer(value, "Sqrt"), "Add"))
    found = _mean_of(parts.variable, editor) if parts else None
    if parts is None or found is None or (epsilon := scalar(parts.constant, parts.variable)) is None:
        return None
    squares, axis = found
    product = editor.producer(squares, "Mul")
    is_square = product and product.inputs[0] is product.inputs[1]
    x = product.inputs[0] if product and is_square else with_scalar(squares, "Pow", 2, editor)
    return (x, axis, epsilon) if x else None


def _quotient(node: Node, editor: Editor) -> tuple[Value | None, Value | None] | None:
    """The two sides of `a / b`, or of `a * (1 / b)`."""
    if node.op == "Div":
        return node.inputs[0], node.inputs[1]
    inverse = editor.source(node, "Reciprocal", position=1)
    return (node.inputs[0], inverse.inputs[0]) if inverse else None


@rule("Div", "Mul")
def recover_norm(node: Node, editor: Editor) -> Replacement:
    """The norm starts with a scale of ones, and `absorb_affine` gives it the real one."""
    sides = _quotient(node, editor) if node.opset >= 17 else None
    found = _root_mean_square(sides[1], editor) if sides else None
    if sides is None or found is None or found[0] is not sides[0]:
        return None
    x, axis, epsilon = found
    extents = [size for size in (x.shape or ())[axis:] if isinstance(size, int)]
    if len(extents) != -axis or x.dtype not in (dtypes.FLOAT32, dtypes.FLOAT16):
        return None
    ones = np.ones(extents, x.dtype)
    centred = editor.producer(x, "Sub")
    if centred and _mean_of(centred.inputs[1], editor) == (centred.inputs[0], axis):
        return editor.add("LayerNormalization", centred.inputs[0], ones, axis=axis, epsilon=epsilon)
    return editor.add("RMSNormalization", x, ones, axis=axis, epsilon=epsilon) if node.opset >= 23 else None


@rule("Mul", "Add")
def absorb_affine(node: Node, editor: Editor) -> Replacement:
    parts = split_constant(node)
    norm = editor.private(parts.variable, "LayerNormalization", "RMSNormalization") if parts else None
    scale = constant(norm, 1)
    if parts is None or norm is None or scale is None or len(norm.outputs) > 1 or operand(norm, 2):
        return None
    if parts.numbers.shape != scale.shape or parts.numbers.dtype != scale.dtype:
        return None
    if node.op == "Mul":
        return editor.copy(norm, norm.inputs[0], parts.constant) if (scale == 1).all() else None
    return editor.copy(norm, *norm.inputs[:2], parts.constant) if norm.op == "LayerNormalization" else None


RULES = (recover_norm, absorb_affine)
