"""Neighbouring transposes become one, or none."""

from onnx_exec.ir.graph import Node
from onnx_exec.passes.rewriting import Editor, Replacement, required, rule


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
