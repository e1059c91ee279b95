"""Softmax and LogSoftmax, recovered from their spelled-out forms."""

from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.rewriting import Editor, Replacement, parameter, required, rule


def _axis(reduction: Node | None) -> int | None:
    """The one axis that a reduction runs over and keeps."""
    axes = reduction and reduction.attrs.get("keepdims", 1) and parameter(reduction, "axes", 1)
    return axes[0] if isinstance(axes, list) and len(axes) == 1 else None


def _logits(total: Value | None, editor: Editor) -> tuple[Node, Node, int] | None:
    """The Sub, the Exp and the axis of `total = sum(exp(x - max(x)))`."""
    summed = editor.producer(total, "ReduceSum")
    exp = editor.source(summed, "Exp")
    shifted = editor.source(exp, "Sub")
    peak = editor.source(shifted, "ReduceMax", position=1)
    if not (exp and shifted and peak) or peak.inputs[0] is not shifted.inputs[0]:
        return None
    axis = _axis(summed)
    # Before opset 13, the operators flatten all the axes from theirs on.
    if axis is None or axis != _axis(peak) or not (peak.opset >= 13 or (axis == -1 and peak.opset >= 11)):
        return None
    return shifted, exp, axis


@rule("Sub")
def recover_log_softmax(node: Node, editor: Editor) -> Replacement:
    """The operator keeps results near zero exact, which the spelled-out form does not."""
    log = editor.source(node, "Log", position=1)
    found = log and _logits(log.inputs[0], editor)
    if not found or found[0].output is not node.inputs[0]:
        return None
    return editor.add("LogSoftmax", required(found[0]), axis=found[2])


@rule("Div")
def recover_softmax(node: Node, editor: Editor) -> Replacement:
    found = _logits(node.inputs[1], editor)
    if not found or found[1].output is not node.inputs[0]:
        return None
    return editor.add("Softmax", required(found[0]), axis=found[2])
