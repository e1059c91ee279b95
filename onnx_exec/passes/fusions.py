"""Operators that exporters spell out, recovered where the model's opset has them.

These rules read the types and shapes that inference noted.
"""

import math

from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.rewriting import (
    Editor,
    Replacement,
    constant,
    parameter,
    required,
    rule,
    split_constant,
)


def scalar(value: Value | None, beside: Value) -> float | None:
    """The number in a float constant of one element, which cannot raise the rank of `beside`."""
    array = None if value is None else value.const
    if array is None or array.size != 1 or not dtypes.is_float(array.dtype):
        return None
    return float(array.item()) if array.ndim <= len(beside.shape or ()) else None


def _near(number: float | None, wanted: float) -> bool:
    """Equal, but for the digits that exporters drop."""
    return number is not None and math.isclose(number, wanted, rel_tol=2e-6)


def with_scalar(value: Value | None, op: str, number: float, editor: Editor) -> Value | None:
    """The `x` of `value = x op number`."""
    parts = split_constant(editor.producer(value, op))
    return parts.variable if parts and _near(scalar(parts.constant, parts.variable), number) else None


def factors(node: Node, editor: Editor, depth: int = 3) -> tuple[list[Value], float]:
    """A tree of multiplications, `depth` levels deep, as its tensors and the product of its scalars."""

    def expand(value: Value) -> tuple[list[Value], float]:
        inner = editor.private(value, "Mul", "Div") if depth > 1 else None
        return factors(inner, editor, depth - 1) if inner else ([value], 1)

    left, right = required(node, 0), required(node, 1)
    if node.op == "Div":
        if not (divisor := scalar(right, left)):
            return [node.output], 1
        tensors, number = expand(left)
        return tensors, number / divisor
    for x, other in ((left, right), (right, left)):
        if (multiplier := scalar(other, x)) is not None:
            tensors, number = expand(x)
            return tensors, number * multiplier
    (first, a), (second, b) = expand(left), expand(right)
    return first + second, a * b


def _scaled(value: Value | None, number: float, editor: Editor) -> Value | None:
    """The `x` of `value = x * number`, which may be written as a division."""
    return with_scalar(value, "Mul", number, editor) or with_scalar(value, "Div", 1 / number, editor)


def _is_cube(value: Value | None, x: Value, editor: Editor) -> bool:
    product = editor.producer(value, "Mul")
    if product:
        return factors(product, editor) == ([x] * 3, 1)
    return with_scalar(value, "Pow", 3, editor) is x


def _gelu_form(x: Value, gate: Value, editor: Editor) -> str | None:
    """How `gate` approximates twice the normal distribution function of `x`, if it does."""
    curve = editor.producer(with_scalar(gate, "Add", 1, editor), "Erf", "Tanh")
    if curve is None:
        return None
    if curve.op == "Erf":
        return "none" if _scaled(curve.inputs[0], math.sqrt(0.5), editor) is x else None
    total = editor.producer(_scaled(curve.inputs[0], math.sqrt(2 / math.pi), editor), "Add")
    if total is None or x not in total.inputs:
        return None
    other = total.inputs[1 if total.inputs[0] is x else 0]
    return "tanh" if _is_cube(_scaled(other, 0.044715, editor), x, editor) else None


def _inside_relu6(gate: Value, editor: Editor) -> Value | None:
    """The `x` of `gate = clip(x + 3, 0, 6)`."""
    clip = editor.private(gate, "Clip")
    if clip is None or (parameter(clip, "min", 1), parameter(clip, "max", 2)) != (0, 6):
        return None
    return with_scalar(clip.inputs[0], "Add", 3, editor)


@rule("Mul", "Div")
def recover_activation(node: Node, editor: Editor) -> Replacement:
    """Gelu, HardSwish, HardSigmoid and Swish."""
    if node.output.dtype not in (dtypes.FLOAT32, dtypes.FLOAT16) or node.opset < 7:
        return None
    tensors, number = factors(node, editor)
    if len(tensors) == 1 and _near(number, 1 / 6) and (shifted := _inside_relu6(tensors[0], editor)):
        return editor.add("HardSigmoid", shifted, alpha=1 / 6, beta=0.5)
    for x, gate in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
        if node.opset >= 20 and _near(number, 0.5) and (form := _gelu_form(x, gate, editor)):
            return editor.add("Gelu", x, approximate=form)
        if _near(number, 1 / 6) and _inside_relu6(gate, editor) is x:
            return editor.add("Mul", x, editor.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))
        curve = editor.private(gate, "HardSigmoid", "Sigmoid")
        if curve is None or curve.inputs[0] is not x or number != 1:
            continue
        if curve.op == "Sigmoid" and node.opset >= 24:
            return editor.add("Swish", x)
        is_swish_gate = _near(curve.attrs.get("alpha"), 1 / 6) and _near(curve.attrs.get("beta", 0.5), 0.5)
        if is_swish_gate and node.opset >= 14:
            return editor.add("HardSwish", x)
    return None


@rule("Add")
def recover_gemm(node: Node, editor: Editor) -> Replacement:
    parts = split_constant(node)
    product = editor.private(parts.variable, "MatMul") if parts else None
    weights = constant(product, 1)
    if parts is None or product is None or weights is None or node.opset < 7:
        return None
    x, bias = required(product), parts.numbers
    if len(x.shape or ()) != 2 or weights.ndim != 2 or weights.dtype not in (dtypes.FLOAT32, dtypes.FLOAT16):
        return None
    if bias.shape not in ((weights.shape[1],), (1, weights.shape[1])):
        return None
    return editor.add("Gemm", x, product.inputs[1], parts.constant)


@rule("Clip", "Relu")
def merge_relu(node: Node, editor: Editor) -> Replacement:
    """A Relu is idle before another, or before a Clip at or above zero."""
    relu = editor.source(node, "Relu")
    lowest = 0 if node.op == "Relu" else parameter(node, "min", 1)
    if relu is None or not isinstance(lowest, int | float) or not lowest >= 0:
        return None
    return editor.copy(node, relu.inputs[0], *node.inputs[1:])


RULES = (recover_activation, recover_gemm, merge_relu)
