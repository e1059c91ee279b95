"""How an operator's parameters change when its operands are transposed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_exec.ir import families
from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.padding import pad_amounts
from onnx_exec.passes.rewriting import constant, integers, operand, required

# New inputs by position, and new attributes by name.
Changes = dict[int | str, Any]
# The changes that a transposition calls for.
Changer = Callable[[list[int]], Changes]


@dataclass(frozen=True)
class Reordering:
    rank: int
    # The positions of the inputs that are transposed, each with its own rank.
    operands: dict[int, int]
    changes: Changer
    # The axes that the result lacks.
    dropped: frozenset[int] = frozenset()
    # The one transposition that the node takes, if it does not take all.
    only: list[int] | None = None

    @property
    def keeps_rank(self) -> bool:
        return not self.dropped

    def turning(self, node: Node) -> list[Value]:
        """The values of full rank whose axis order is that of the node."""
        read = [required(node, position) for position, rank in self.operands.items() if rank == self.rank]
        return [value for value in read if value.const is None] + (node.writes() if self.keeps_rank else [])

    def result_order(self, perm: list[int]) -> list[int]:
        """How the results are transposed when the operands are transposed by `perm`."""
        kept = [axis for axis in perm if axis not in self.dropped]
        return [sorted(kept).index(axis) for axis in kept]

    def parameters(self, node: Node, perm: list[int]) -> tuple[list[Any], dict[str, Any]]:
        changes = self.changes(perm)
        count = max([len(node.inputs), *(key + 1 for key in changes if isinstance(key, int))])
        inputs = [changes.get(position, operand(node, position)) for position in range(count)]
        return inputs, {name: attr for name, attr in changes.items() if isinstance(name, str)}


def reordering(node: Node) -> Reordering | None:
    """None for a node that works in one axis order only, or of which too little is known."""
    if node.domain or node.opset < 7 or not node.inputs or not node.inputs[0]:
        return None
    spread = node.op in families.BROADCASTING or node.op in ("Concat", "PRelu")
    shapes = [value and value.shape for value in (node.inputs if spread else node.inputs[:1])]
    ranks = [len(shape) for shape in shapes if isinstance(shape, tuple)]
    if len(ranks) < len(shapes) or max(ranks) < 2:
        return None
    rank, operands = max(ranks), dict(enumerate(ranks))
    if node.op in families.REDUCTIONS or node.op in ("ArgMax", "ArgMin"):
        return _reduction(node, rank)
    changes = _changes(node, rank)
    if changes and node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest":
        # Engines interpolate only over an image's own axes, and all of them do in NCHW.
        before, after = required(node).shape or (), node.output.shape or ()
        is_nhwc = len(before) == len(after) == 4 and before[3] is not None and before[3] == after[3]
        return Reordering(rank, operands, changes, only=[0, 3, 1, 2]) if is_nhwc else None
    return Reordering(rank, operands, changes) if changes else None


def _moved(axes: Sequence[int], perm: list[int]) -> list[int]:
    return [perm.index(axis % len(perm)) for axis in axes]


def _setting(node: Node, name: str, position: int, since: int, numbers: Any) -> Changes:
    """Integers that are an input from opset `since` on, and an attribute before."""
    numbers = np.array(numbers, np.int64)
    return {position: numbers} if node.opset >= since else {name: numbers.tolist()}


def _changes(node: Node, rank: int) -> Changer | None:
    if node.op in families.UNARY or node.op in families.BROADCASTING or node.op in ("Clip", "PRelu"):
        return lambda perm: {}
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        scale = required(node, 1).shape
        if scale is None or node.attrs.get("block_size"):
            return None
        return (lambda perm: {}) if scale in ((), (1,)) else _axis(node, default=1)
    if node.op in ("Concat", "Split"):
        return _axis(node, default=0)
    if node.op in ("Softmax", "LogSoftmax", "Hardmax") and node.opset >= 13:
        return _axis(node, default=-1)
    if node.op == "Slice":
        return _slice(node)
    if node.op == "Pad" and (amounts := pad_amounts(node, rank)) is not None:
        no_axes: Changes = {3: None} if operand(node, 3) else {}
        return lambda perm: _setting(node, "pads", 1, 11, amounts[:, perm].ravel()) | no_axes
    if node.op == "Tile" and (repeats := constant(node, 1)) is not None and repeats.size == rank:
        return lambda perm: {1: repeats[perm]}
    return _resize(node, rank) if node.op == "Resize" and node.opset >= 11 else None


def _axis(node: Node, default: int) -> Changer:
    return lambda perm: {"axis": _moved([node.attrs.get("axis", default)], perm)[0]}


def _slice(node: Node) -> Changer | None:
    starts = integers(node, "starts", 1)
    if starts is None or (axes := integers(node, "axes", 3, range(len(starts)))) is None:
        return None
    if node.opset < 10:
        return lambda perm: {"axes": _moved(axes, perm)}
    return lambda perm: {3: np.array(_moved(axes, perm), required(node, 1).dtype)}


def _resize(node: Node, rank: int) -> Changer | None:
    if "axes" in node.attrs:
        return lambda perm: {"axes": _moved(node.attrs["axes"], perm)}
    given = {position: constant(node, position) for position in (1, 2, 3) if operand(node, position)}
    known = {
        position: array for position, array in given.items() if array is not None and array.size % rank == 0
    }
    if len(known) < len(given):
        return None
    return lambda perm: {
        position: array.reshape(-1, rank)[:, perm].ravel() for position, array in known.items()
    }


def _reduction(node: Node, rank: int) -> Reordering | None:
    single = node.op in ("ArgMax", "ArgMin")
    axes = [node.attrs.get("axis", 0)] if single else integers(node, "axes", 1)
    if not axes:
        return None

    def changes(perm: list[int]) -> Changes:
        moved = sorted(_moved(axes, perm))
        since = 13 if node.op == "ReduceSum" else 18
        return {"axis": moved[0]} if single else _setting(node, "axes", 1, since, moved)

    dropped = frozenset(() if node.attrs.get("keepdims", 1) else (axis % rank for axis in axes))
    return Reordering(rank, {0: rank}, changes, dropped)
