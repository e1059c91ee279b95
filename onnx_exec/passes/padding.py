"""A border of zeros becomes the padding of the convolution that reads it."""

import numpy as np

from onnx_exec.ir.graph import Node
from onnx_exec.passes.rewriting import Editor, Replacement, constant, integers, operand, rule


def pad_amounts(pad: Node, rank: int) -> np.ndarray | None:
    """What a Pad node adds before (row 0) and after (row 1) each axis, if that is constant."""
    pads, axes = integers(pad, "pads", 1), integers(pad, "axes", 3, range(rank))
    if pads is None or axes is None or len(pads) != 2 * len(axes) or not all(-rank <= a < rank for a in axes):
        return None
    amounts = np.zeros((2, rank), np.int64)
    amounts[:, axes] = np.reshape(pads, (2, -1))
    return amounts


def _pads_with_zeros(pad: Node) -> bool:
    fill = constant(pad, 2) if operand(pad, 2) else np.array(pad.attrs.get("value", 0))
    return pad.attrs.get("mode", "constant") == "constant" and fill is not None and not fill.any()


@rule("Conv")
def fold_pad(node: Node, editor: Editor) -> Replacement:
    pad, weights = editor.source(node, "Pad"), constant(node, 1)
    if pad is None or weights is None or node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    amounts = pad_amounts(pad, weights.ndim)
    if amounts is None or not _pads_with_zeros(pad) or amounts[:, :2].any() or (amounts < 0).any():
        return None
    added = amounts[:, 2:].ravel()
    own = node.attrs.get("pads", [0] * added.size)
    if len(own) != added.size or (any(own) and node.attrs.get("auto_pad") == "VALID"):
        return None
    return editor.copy(node, pad.inputs[0], *node.inputs[1:], pads=(added + own).tolist(), auto_pad=None)
