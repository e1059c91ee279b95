"""Tensors made from shapes and positions."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.shapes import as_size, axis_index
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.windows import along


def positions(shape: Sequence[Size], axis: int) -> Array:
    """The index along `axis`, shaped to broadcast against `shape`."""
    axis = axis_index(axis, len(shape))
    return along(xp.arange(shape[axis]), axis, len(shape))


def zero(dtype: np.dtype) -> np.ndarray:
    """Zero, false or the empty string."""
    return np.array("", dtype) if dtype == dtypes.STRING else np.zeros((), dtype)


@op("ConstantOfShape", 9)
def constant_of_shape(shape: Array, *, value: np.ndarray | None = None) -> Array:
    return xp.broadcast_to(zero(dtypes.FLOAT32) if value is None else value.reshape(()), shape)


def _range_length(*scalars: Array) -> Size:
    start, limit, delta = numbers = [scalar.item() for scalar in scalars]
    if delta == 0:
        raise ValueError("delta cannot be zero")
    if any(isinstance(number, float) and not number.is_integer() for number in numbers):
        return max(math.ceil((limit - start) / delta), 0)
    # Whole numbers, even in a float tensor, may be symbolic sizes.
    start, limit, delta = map(as_size, scalars)
    return sizes.maximum(sizes.ceil_div(limit - start if delta > 0 else start - limit, abs(delta)), 0)


@op("Range", 11, widen=True)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """Each element is computed from its index, so no error accumulates whatever `stash_type` is."""
    return start + xp.arange(_range_length(start, limit, delta), start.dtype) * delta


@op("EyeLike", 9)
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError(f"the input must be a matrix, not of rank {x.ndim}")
    diagonal = positions(x.shape, 1) == positions(x.shape, 0) + k
    return diagonal.astype(x.dtype if dtype is None else dtypes.from_onnx(dtype))


@op("Trilu", 14)
def trilu(x: Array, k: Array = None, *, upper: int = 1) -> Array:
    diagonal = positions(x.shape, -1) - positions(x.shape, -2)
    k = 0 if k is None else k.reshape(())
    return np.where(diagonal >= k if upper else diagonal <= k, x, zero(x.dtype))


@op("OneHot", 9)
def one_hot(indices: Array, depth: Array, values: Array, *, opset: int, axis: int = -1) -> Array:
    count, axis = as_size(depth), axis_index(axis, indices.ndim + 1)
    if count < 0 or values.size != 2:
        raise ValueError("depth cannot be negative, and values must be [off, on]")
    hot = np.expand_dims(indices.astype(np.int64), axis)
    if opset >= 11:
        hot = np.where(hot < 0, hot + xp.from_sizes(count), hot)
    classes = positions([count] * hot.ndim, axis)
    return np.where(hot == classes, values[1, ...], values[0, ...])
