"""Takes a graph to an older opset. What operators gained since is spelled by older means, or refused."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_exec.interpreter.infer import infer
from onnx_exec.ir import dtypes, families
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.shapes import axis_indices
from onnx_exec.ir.sizes import ceil_div
from onnx_exec.passes.rewriting import (
    Editor,
    Replacement,
    integers,
    operand,
    required,
    rewrite,
    rule,
)
from onnx_exec.passes.shape_folding import fold_shapes

# The rules below know the changes since this opset.
OLDEST_RESTATED = 13
# The opset that brought each of these values of an older attribute.
_NEW_VALUES = {("Pad", "wrap"): 19, ("Resize", "half_pixel_symmetric"): 19} | {
    (op, reduction): since
    for op in ("ScatterElements", "ScatterND")
    for reduction, since in (("max", 18), ("min", 18), ("mean", 29))
}
# The opset from which an operator's inputs or defaults mean something else.
_REDEFINED = {"GroupNormalization": 21, "HammingWindow": 29, "MeanVarianceNormalization": 29}


def _rank(node: Node) -> int:
    """That of the first input, or 0 where it is unknown."""
    return len(required(node).shape or ())


@rule("Softmax", "LogSoftmax", "Hardmax")
def _axis_last(node: Node, editor: Editor) -> Replacement:
    """The older operators flatten the axes from theirs on, and begin at 1 unless told."""
    axis, order = node.attrs.setdefault("axis", -1), list(range(_rank(node)))
    if axis in (-1, len(order) - 1):
        return None
    if not order:
        raise ValueError(f"the rank of the input of {node} is not known")
    order[axis], order[-1] = order[-1], order[axis]
    (y,) = editor.copy(node, editor.add("Transpose", node.inputs[0], perm=order), axis=-1)
    return editor.add("Transpose", y, perm=order)


@rule("Reshape")
def _without_allowzero(node: Node, editor: Editor) -> Replacement:
    """As in inference, a computed size of 0 is taken to mean itself either way."""
    if not node.attrs.get("allowzero") or 0 in (integers(node, "shape", 1) or ()):
        return None
    return editor.copy(node, *node.inputs, allowzero=None)


@rule("Shape")
def _sliced_shape(node: Node, editor: Editor) -> Replacement:
    if not node.attrs:
        return None
    start, end = node.attrs.get("start", 0), node.attrs.get("end", np.iinfo(np.int64).max)
    return editor.add("Slice", editor.add("Shape", node.inputs[0]), np.array([start]), np.array([end]))


@rule("CastLike")
def _plain_cast(node: Node, editor: Editor) -> Replacement:
    if (dtype := required(node, 1).dtype) is None:
        return None
    return editor.add("Cast", node.inputs[0], to=helper.np_dtype_to_tensor_dtype(dtype), **node.attrs)


@rule("RoiAlign")
def _unshifted_regions(node: Node, editor: Editor) -> Replacement:
    if node.attrs.pop("coordinate_transformation_mode", None) != "output_half_pixel":
        raise ValueError(f"{node} shifts its regions by half a pixel")
    return None


@rule(*families.REDUCTIONS - {"ReduceSum"})
def _axes_as_attribute(node: Node, editor: Editor) -> Replacement:
    if not operand(node, 1) or (axes := integers(node, "axes", 1)) is None:
        return None
    return editor.copy(node, node.inputs[0], **({"axes": axes, "noop_with_empty_axes": None} if axes else {}))


@rule("Split")
def _listed_lengths(node: Node, editor: Editor) -> Replacement:
    count, shape = node.attrs.get("num_outputs"), required(node).shape
    if not count or not shape or not isinstance(extent := shape[node.attrs.get("axis", 0)], int):
        return None
    ends = np.minimum(np.arange(count + 1) * ceil_div(extent, count), extent)
    return editor.copy(node, node.inputs[0], np.diff(ends), num_outputs=None)


def _spread(values: Any, places: tuple[int, ...], others: Any, count: int, editor: Editor) -> Value:
    """`count` elements: the `values` at their `places`, and the `others` elsewhere."""
    picks = np.arange(count)
    picks[list(places)] = count + np.arange(len(places))
    return editor.add("Gather", editor.add("Concat", others, values, axis=0), picks)


@rule("Pad")
def _pads_for_all_axes(node: Node, editor: Editor) -> Replacement:
    rank, listed = _rank(node), integers(node, "axes", 3)
    if not rank or listed is None:
        return None
    axes = axis_indices(listed, rank)
    places = (*axes, *(rank + axis for axis in axes))
    pads = _spread(node.inputs[1], places, np.zeros(2 * rank, np.int64), 2 * rank, editor)
    return editor.copy(node, node.inputs[0], pads, node.inputs[2])


@rule("Resize")
def _resize_all_axes(node: Node, editor: Editor) -> Replacement:
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if "axes" not in node.attrs or crops or not (rank := _rank(node)):
        return None
    x, axes = required(node), axis_indices(node.attrs["axes"], rank)
    if sizes := operand(node, 3):
        sizes = _spread(sizes, axes, editor.add("Shape", x), rank, editor)
        return editor.copy(node, x, None, None, sizes, axes=None)
    scales = _spread(operand(node, 2), axes, np.ones(rank, np.float32), rank, editor)
    return editor.copy(node, x, None, scales, axes=None)


@rule("GridSample")
def _older_mode_names(node: Node, editor: Editor) -> Replacement:
    mode = node.attrs.get("mode")
    return editor.copy(node, *node.inputs, mode=f"bi{mode}") if mode in ("linear", "cubic") else None


@rule("DFT")
def _axis_as_attribute(node: Node, editor: Editor) -> Replacement:
    if "axis" in node.attrs or (axis := integers(node, "axis", 2, [-2])) is None:
        return None
    return editor.copy(node, *node.inputs[:2], axis=axis[0])


@rule("Mod")
def _integers_only(node: Node, editor: Editor) -> Replacement:
    dtype = node.output.dtype
    if dtype is not None and dtypes.is_float(dtype) and not node.attrs.get("fmod"):
        raise ValueError(f"{node} takes floats without fmod")
    return None


@rule("GatherND", "ScatterND")
def _long_indices(node: Node, editor: Editor) -> Replacement:
    if required(node, 1).dtype != dtypes.INT32:
        return None
    indices = editor.add("Cast", node.inputs[1], to=onnx.TensorProto.INT64)
    return editor.copy(node, node.inputs[0], indices, *node.inputs[2:])


# The rules that undo what each opset brought.
_UNDOING = {
    13: [_axis_last],
    14: [_without_allowzero],
    15: [_sliced_shape, _plain_cast],
    16: [_unshifted_regions],
    18: [_axes_as_attribute, _listed_lengths, _pads_for_all_axes, _resize_all_axes],
    20: [_older_mode_names, _axis_as_attribute],
    28: [_integers_only],
    29: [_long_indices],
}


def carries_over(node: Node, opset: int) -> bool:
    """Whether the operator can stand at another opset, rather than be spelled out or refused."""
    if min(opset, node.opset) < _REDEFINED.get(node.op, 0) <= max(opset, node.opset):
        return False
    return opset >= node.opset or onnx.defs.has(node.op, opset)


def restate(graph: Graph, present: int, wanted: int) -> None:
    """Write the nodes for opset `wanted`, but not below `OLDEST_RESTATED`. A refusal is a ValueError."""
    # Axes that functions compute from ranks become constants, and the rules get their types and shapes.
    fold_shapes(graph)
    infer(graph)
    rules = [each for since, rules in _UNDOING.items() if wanted < since <= present for each in rules]
    rewrite(graph, *rules)
    for node in graph.all_nodes():
        if not node.domain:
            _relabel(node, max(wanted, OLDEST_RESTATED))


def _relabel(node: Node, opset: int) -> None:
    """Newer inputs must be left out, and newer attributes at their defaults, which are then dropped."""
    if not carries_over(node, opset):
        raise ValueError(f"{node} has no older form")
    older, newer = (onnx.defs.get_schema(node.op, version) for version in (opset, node.opset))
    for name, value in list(node.attrs.items()):
        if name in older.attributes:
            is_expressible = not isinstance(value, str) or _NEW_VALUES.get((node.op, value), 0) <= opset
        else:
            is_expressible = _is_default(name, node.attrs.pop(name), newer.attributes[name].default_value)
        if not is_expressible:
            raise ValueError(f"{node} needs {name}={value!r}")
    if any(node.inputs[older.max_input :]):
        raise ValueError(f"{node} needs more than {older.max_input} inputs")
    node.inputs, node.opset = node.inputs[: older.max_input], opset


def _is_default(name: str, value: Any, default: onnx.AttributeProto) -> bool:
    if name == "dilations":
        return set(value) <= {1}
    given = value.encode() if isinstance(value, str) else value
    return bool(default.type) and given == helper.get_attribute_value(default)
