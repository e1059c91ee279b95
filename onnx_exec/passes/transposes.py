"""Transposes that a neighbour absorbs: another Transpose, or the weights of a product."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_exec.ir.graph import Node, Value
from onnx_exec.ir.sizes import same
from onnx_exec.passes.rewriting import Editor, Replacement, constant, required, rule


def permutation(transpose: Node) -> list[int] | None:
    """The axes of a Transpose node, where they are known and valid."""
    shape = required(transpose).shape
    perm = transpose.attrs.get("perm", None if shape is None else range(len(shape))[::-1])
    return list(perm) if perm is not None and sorted(perm) == list(range(len(perm))) else None


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def keeps_order(shape: Sequence[Any] | None, perm: Sequence[int]) -> bool:
    """Whether a transposition moves only axes of size 1, so that it costs nothing."""
    padded = [1] * (len(perm) - len(shape or ())) + list(shape or ())
    moved = [axis for axis in perm if not same(padded[axis], 1)]
    return moved == sorted(moved)


@rule("Transpose")
def cancel_transposes(node: Node, editor: Editor) -> Replacement:
    if (outer := permutation(node)) is None:
        return None
    if outer == sorted(outer):
        return required(node)
    before = editor.source(node, "Transpose")
    if before is None or (inner := permutation(before)) is None or len(inner) != len(outer):
        return None
    return editor.add("Transpose", before.inputs[0], perm=[inner[axis] for axis in outer])


@rule("Gemm", "MatMul")
def reorder_weights(node: Node, editor: Editor) -> Replacement:
    """A product with a flattened transpose reads the untransposed data, with its weights reordered."""
    flat = editor.private(node.inputs[0], "Flatten", "Reshape")
    transpose = editor.private(flat.inputs[0], "Transpose") if flat else None
    weights, perm = constant(node, 1), permutation(transpose) if transpose else None
    if flat is None or transpose is None or not perm or weights is None or weights.ndim != 2:
        return None
    extents = [size for size in (transpose.output.shape or ())[1:] if isinstance(size, int)]
    rows = weights.T if node.attrs.get("transB") else weights
    keeps_batch = perm[0] == 0 and len(extents) == len(perm) - 1 and math.prod(extents) == len(rows)
    if not keeps_batch or not rows.size or node.attrs.get("transA"):
        return None
    if len(flat.output.shape or ()) != 2 or editor.uses[node.inputs[1]] > 1:
        return None
    order = [perm.index(axis) - 1 for axis in range(1, len(perm))]
    rows = rows.reshape(*extents, -1).transpose(*order, -1).reshape(rows.shape)
    reordered = Value.constant(rows.T if node.attrs.get("transB") else rows, required(node, 1).name)
    return editor.copy(node, editor.add("Flatten", transpose.inputs[0], axis=1), reordered, *node.inputs[2:])


@rule("Gemm")
def transpose_within_gemm(node: Node, editor: Editor) -> Replacement:
    for position, flag in enumerate(("transA", "transB")):
        transpose = editor.source(node, "Transpose", position=position)
        if transpose and permutation(transpose) == [1, 0]:
            inputs = [*node.inputs[:position], transpose.inputs[0], *node.inputs[position + 1 :]]
            return editor.copy(node, *inputs, **{flag: int(not node.attrs.get(flag))})
    return None
