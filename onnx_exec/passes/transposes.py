"""Transposes that a neighbour absorbs: another Transpose, or the weights of a product."""

import math

from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.rewriting import Editor, Replacement, constant, required, rule


def permutation(transpose: Node) -> list[int] | None:
    """The axes of a Transpose node, where they are known and valid."""
    shape = required(transpose).shape
    perm = transpose.attrs.get("perm", None if shape is None else range(len(shape))[::-1])
    return list(perm) if perm is not None and sorted(perm) == list(range(len(perm))) else None


@rule("Transpose")
def cancel_transposes(node: Node, editor: Editor) -> Replacement:
    if (outer := permutation(node)) is None:
        return None
    if outer == sorted(outer):
        return required(node)
    before = editor.producer(node.inputs[0], "Transpose")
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
    if (
        perm[0]
        or len(extents) != len(perm) - 1
        or math.prod(extents) != len(rows)
        or node.attrs.get("transA")
    ):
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
        transpose = editor.producer(node.inputs[position], "Transpose")
        if transpose and permutation(transpose) == [1, 0]:
            inputs = [*node.inputs[:position], transpose.inputs[0], *node.inputs[position + 1 :]]
            return editor.copy(node, *inputs, **{flag: 1 - node.attrs.get(flag, 0)})
    return None
