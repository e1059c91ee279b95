"""Nodes that return their input, whatever its shape."""

from onnx.helper import np_dtype_to_tensor_dtype

from onnx_exec.ir.graph import Node
from onnx_exec.passes.rewriting import Editor, Replacement, parameter, required, rule, split_constant

NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}


@rule("Identity", "Concat", "Sum", "Mean", "Max", "Min")
def drop_copy(node: Node, editor: Editor) -> Replacement:
    return required(node) if len(node.inputs) == 1 else None


@rule("Dropout")
def drop_dropout(node: Node, editor: Editor) -> Replacement:
    inferring = node.attrs.get("is_test") if node.opset < 7 else parameter(node, "", 2, False) is False
    mask_is_used = any(editor.uses[mask] for mask in node.outputs[1:] if mask)
    return required(node) if inferring and not mask_is_used else None


@rule("Cast")
def drop_idle_cast(node: Node, editor: Editor) -> Replacement:
    x, target = required(node), node.attrs["to"]
    # Float8 is left alone, since casting it to itself saturates infinities.
    if x.dtype is None or x.dtype.name.startswith("float8"):
        return None
    return x if np_dtype_to_tensor_dtype(x.dtype) == target else None


@rule(*NEUTRAL)
def drop_neutral_arithmetic(node: Node, editor: Editor) -> Replacement:
    """Adding a single 0, or multiplying by a single 1, where that cannot raise the rank."""
    if not (parts := split_constant(node)):
        return None
    x, _, number = parts
    neutral = number.size == 1 and number.item() == NEUTRAL[node.op]
    return x if neutral and number.ndim <= len(x.shape or ()) else None


RULES = (drop_copy, drop_dropout, drop_idle_cast, drop_neutral_arithmetic)
