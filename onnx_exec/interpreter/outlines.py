"""What can still be said of a node's outputs when it cannot be traced: types, ranks and some sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnx_exec.ir import dtypes
from onnx_exec.ir.families import GEMM_OF_ANY_RANK, RECURRENT, names
from onnx_exec.ir.graph import Node
from onnx_exec.ir.sizes import Size

# A shape in which None is an unknown size, or None for an unknown rank.
type Outline = Sequence[Size | None] | None

_SAME_SHAPE = names(
    """RandomNormalLike RandomUniformLike Bernoulli Dropout Cast CastLike CumSum ScatterND ScatterElements
    Softmax LogSoftmax Trilu InstanceNormalization"""
)
_SAME_BATCH_AND_CHANNELS = names("MaxPool AveragePool LpPool GridSample")
_SAME_RANK = names("Pad Tile Concat Split TopK Resize Upsample Slice GatherElements Gemm")
_FIXED_RANKS = {"Size": 0, "Shape": 1, "Range": 1, "NonZero": 2, "NonMaxSuppression": 2, "Flatten": 2}


def output_dtypes(node: Node, given: Sequence[np.dtype | None]) -> list[np.dtype | None]:
    """From the type constraints of the operator's schema, and the types of the inputs."""
    if not onnx.defs.has(node.op, node.opset, node.domain):
        return [None] * len(node.outputs)
    target = node.attrs.get("to", node.attrs.get("dtype"))
    if target in onnx.helper.get_all_tensor_dtypes():
        return [dtypes.from_onnx(target)]
    if node.op == "ConstantOfShape":
        return [node.attrs.get("value", np.float32(0)).dtype]
    if node.op in ("RandomNormalLike", "RandomUniformLike", "Bernoulli"):
        return [given[0]]
    schema = onnx.defs.get_schema(node.op, node.opset, node.domain)
    bound = {
        f.type_str: dtype for f, dtype in zip(schema.inputs, given) if dtype is not None and f.is_homogeneous
    }
    formals = [schema.outputs[min(index, len(schema.outputs) - 1)] for index in range(len(node.outputs))]
    return [bound.get(formal.type_str, _only_dtype(formal.types)) for formal in formals]


def _only_dtype(allowed: set[str]) -> np.dtype | None:
    (first, *others) = allowed
    if others or not first.startswith("tensor("):
        return None
    return dtypes.from_onnx(first.removeprefix("tensor(").removesuffix(")"))


def output_outlines(node: Node, inputs: list[Any]) -> list[Outline]:
    """`inputs` are arrays, traced tensors, or None where not even the rank is known."""
    if node.op in RECURRENT and not node.domain:
        return _recurrent(node, inputs[0])[: len(node.outputs)]
    return [None if node.domain else _outline(node, inputs)] * len(node.outputs)


def _outline(node: Node, inputs: list[Any]) -> Outline:
    x, second = [*inputs, None, None][:2]
    if node.op in _FIXED_RANKS:
        return [None] * _FIXED_RANKS[node.op]
    if node.op == "Gemm" and node.opset < GEMM_OF_ANY_RANK:
        return [None, None]
    if node.op in ("RandomNormal", "RandomUniform"):
        return node.attrs["shape"]
    if node.op in ("Conv", "ConvTranspose") and second is not None and second.ndim > 2:
        channels = second.shape[0] if node.op == "Conv" else second.shape[1] * node.attrs.get("group", 1)
        return [x.shape[0] if x is not None and x.ndim else None, channels, *[None] * (second.ndim - 2)]
    if node.op == "Transpose" and "perm" in node.attrs:
        return [None] * len(node.attrs["perm"])
    if node.op in ("Reshape", "ConstantOfShape"):
        target = inputs[-1]
        length = target.shape[0] if target is not None and target.ndim == 1 else None
        return [None] * length if isinstance(length, int) else None
    if x is None:
        return None
    if node.op in _SAME_SHAPE:
        return x.shape
    if node.op in _SAME_BATCH_AND_CHANNELS:
        return [*x.shape[:2], *[None] * (x.ndim - 2)]
    if node.op in _SAME_RANK:
        changed = _changed_axes(node, inputs, x.ndim)
        return [None if axis in changed else size for axis, size in enumerate(x.shape)]
    return None


def _changed_axes(node: Node, inputs: list[Any], rank: int) -> Sequence[int]:
    if node.op == "Slice" and len(inputs) > 3 and isinstance(axes := inputs[3], np.ndarray) and rank:
        return (axes.ravel() % rank).tolist()
    if node.op == "Resize" and len(inputs) == 3 and isinstance(scales := inputs[2], np.ndarray):
        cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        if scales.size == rank and not cropped and "axes" not in node.attrs:
            return np.flatnonzero(scales != 1).tolist()
    return range(rank)


def _recurrent(node: Node, x: Any) -> list[Outline]:
    directions = 2 if node.attrs.get("direction") == "bidirectional" else 1
    hidden = node.attrs.get("hidden_size")
    first, second = x.shape[:2] if x is not None and x.ndim == 3 else (None, None)
    if node.attrs.get("layout"):
        return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
    return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]
