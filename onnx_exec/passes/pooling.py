"""An average commutes with a pointwise convolution, which then has fewer pixels to work on."""

import math

from onnx_exec.ir.graph import Node
from onnx_exec.passes.rewriting import Editor, Replacement, constant, rule


@rule("AveragePool")
def pool_first(node: Node, editor: Editor) -> Replacement:
    conv = editor.private(node.inputs[0], "Conv")
    weights = constant(conv, 1)
    if conv is None or weights is None or math.prod(node.attrs.get("strides", [1])) <= 1:
        return None
    pointwise = math.prod([*weights.shape[2:], *conv.attrs.get("strides", ())]) == 1
    # Zeros that count towards an average would dilute the bias, and a window may hold nothing else.
    padded = any(
        any(x.attrs.get("pads", ())) or x.attrs.get("auto_pad", "NOTSET").startswith("SAME")
        for x in (conv, node)
    )
    if not pointwise or padded or node.attrs.get("ceil_mode"):
        return None
    (pooled,) = editor.copy(node, conv.inputs[0])
    return editor.copy(conv, pooled, *conv.inputs[1:])
