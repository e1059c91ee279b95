"""Shape arithmetic gives way to constants, as far as that holds for every size of the inputs."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from onnx_exec.interpreter.infer import Facts, infer, known_elements
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.shapes import Shape
from onnx_exec.ir.sizes import same, same_shape
from onnx_exec.passes.rewriting import Editor, Replacement, Rule, integers, operand, required, rewrite
from onnx_exec.passes.transposes import keeps_order, permutation

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def fold_shapes(graph: Graph) -> bool:
    """Infer shapes, note them on the values, and apply all that follows from them."""
    folder = _Folder(infer(graph))
    return rewrite(
        graph,
        Rule(frozenset(), folder.reuse_sizes),
        Rule(frozenset({*RESHAPES, "Expand", "Tile", "Slice", "Split", "Pad"}), folder.drop_idle),
        Rule(frozenset({"Concat"}), folder.drop_empty_parts),
        Rule(frozenset({"Reshape"}), folder.unflatten_softmax),
        Rule(frozenset(RESHAPES), folder.simplify_reshape),
        Rule(frozenset({"Transpose"}), folder.merge_into_reshape),
    )


def constant_target(source: Shape | None, shape: Shape, inferred: int | None) -> np.ndarray | None:
    """A Reshape target that turns `source` into `shape` whatever the symbols are, if there is one.

    A -1 is ambiguous beside a size that turns out to be 0, so it stands beside a copied size only on the
    axis where the model had it already (`inferred`).
    """
    target = []
    for axis, size in enumerate(shape):
        copied = source is not None and axis < len(source) and same(size, source[axis])
        target.append(size if isinstance(size, int) and size else 0 if copied else -1)
    if target.count(-1) > 1 or any(same(size, 0) for size in shape):
        return None
    if -1 in target and 0 in target and target.index(-1) != inferred:
        return None
    return np.array(target, np.int64)


class _Folder:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        # The values that hold each list of sizes.
        self._holders: dict[Hashable, list[Value]] = {}

    def _shape(self, value: Value | None) -> Shape | None:
        fact: Any = value and self._facts.get(value, value.const)
        return None if fact is None else fact.shape

    def reuse_sizes(self, node: Node, editor: Editor) -> Replacement:
        """A result that is known is a constant, and sizes that were worked out before are not again."""
        fact = self._facts.get(node.output) if len(node.outputs) == 1 and node.outputs[0] else None
        if isinstance(fact, np.ndarray):
            return None if node.op == "DequantizeLinear" else Value.constant(fact)
        if fact is None or (elements := known_elements(fact)) is None:
            return None
        holders = self._holders.setdefault((fact.dtype, fact.shape, repr(elements)), [])
        earlier = next((value for value in holders if editor.sees(value)), None)
        if earlier is None:
            holders.append(node.output)
        return earlier

    def drop_idle(self, node: Node, editor: Editor) -> Replacement:
        before, after = self._shape(node.inputs[0]), self._shape(node.outputs[0])
        if before is None or after is None or len(node.outputs) > 1 or not same_shape(before, after):
            return None
        if node.op == "Slice":
            steps = integers(node, "steps", 4, [])
            return required(node) if steps is not None and all(step > 0 for step in steps) else None
        if node.op == "Pad":
            pads = integers(node, "pads", 1)
            return required(node) if pads is not None and not any(pads) else None
        return required(node)

    def drop_empty_parts(self, node: Node, editor: Editor) -> Replacement:
        axis = node.attrs.get("axis", 1)
        shapes = [self._shape(value) for value in node.inputs]
        empty = [
            bool(shape and -len(shape) <= axis < len(shape) and same(shape[axis], 0)) for shape in shapes
        ]
        kept = [value for value, is_empty in zip(node.inputs, empty) if not is_empty]
        return editor.copy(node, *kept) if 0 < len(kept) < len(node.inputs) else None

    def unflatten_softmax(self, node: Node, editor: Editor) -> Replacement:
        """ONNX's version converter flattens the input of an old Softmax, even over the last axis."""
        softmax = editor.private(node.inputs[0], "Softmax", "LogSoftmax")
        if softmax is None or softmax.attrs.get("axis", -1) not in (-1, 1) or node.opset < 13:
            return None
        flatten = editor.source(softmax, "Flatten")
        before, after = self._shape(flatten.inputs[0] if flatten else None), self._shape(node.output)
        if flatten is None or not before or not after or not same_shape(before, after):
            return None
        is_last = flatten.attrs.get("axis", 1) in (-1, len(before) - 1)
        return editor.copy(softmax, flatten.inputs[0], axis=-1) if is_last else None

    def simplify_reshape(self, node: Node, editor: Editor) -> Replacement:
        """Reshape from the start of a chain of reshapes, and to a constant target."""
        shape = self._shape(node.output)
        if shape is None or node.opset < 5:
            return None
        target = operand(node, 1) if node.op == "Reshape" else None
        elements = known_elements(self._facts.get(target, target.const)) if target else None
        inferred = next((axis for axis, size in enumerate(elements or ()) if same(size, -1)), None)
        before = editor.source(node, *RESHAPES)
        if before and (result := self._reshape(required(before), shape, inferred, editor)):
            return result
        if target and target.const is None:
            return self._reshape(required(node), shape, inferred, editor)
        return None

    def merge_into_reshape(self, node: Node, editor: Editor) -> Replacement:
        """A Transpose that moves only axes of size 1 is a Reshape."""
        before, after, perm = self._shape(node.inputs[0]), self._shape(node.output), permutation(node)
        if before is None or after is None or perm is None or len(perm) != len(before) or node.opset < 5:
            return None
        return self._reshape(required(node), after, None, editor) if keeps_order(before, perm) else None

    def _reshape(self, x: Value, shape: Shape, inferred: int | None, editor: Editor) -> Value | None:
        source = self._shape(x)
        if source is not None and same_shape(source, shape):
            return x
        target = constant_target(source, shape, inferred)
        return None if target is None else editor.add("Reshape", x, target)
