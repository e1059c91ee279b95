"""Operators that read or write at positions given by data."""

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.shapes import agree, axis_index
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.generators import positions
from onnx_exec.kernels.ops.registry import op

_COMBINERS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _element_key(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """Index arrays that take `indices` along `axis`, and each element's own position elsewhere."""
    if indices.ndim != x.ndim:
        raise ValueError(f"the indices have rank {indices.ndim} and the data rank {x.ndim}")
    axis = axis_index(axis, x.ndim)
    return tuple(indices if n == axis else positions(indices.shape, n) for n in range(x.ndim))


def _tuple_key(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """Index arrays from the coordinates that lie along the last axis of `indices`."""
    if not 0 <= batch_dims < indices.ndim or batch_dims + indices.shape[-1] > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not address data of shape {x.shape}")
    batches = [positions(x.shape[:batch_dims] + indices.shape[batch_dims:-1], n) for n in range(batch_dims)]
    return (*batches, *(indices[..., n] for n in range(indices.shape[-1])))


def _scatter_mean(x: Array, key: tuple[Array, ...], updates: Array) -> Array:
    """An element's own value counts once. Integers round down."""
    wide = {"i": np.int64, "u": np.uint64}.get(x.dtype.kind, dtypes.widened(x.dtype))
    total = xp.scatter(x.astype(wide), key, updates.astype(wide), "add")
    count = xp.scatter(xp.full(x.shape, 1, wide), key, xp.full(updates.shape, 1, wide), "add")
    return (total / count if dtypes.is_float(x.dtype) else total // count).astype(x.dtype)


def _scatter(x: Array, key: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        return _scatter_mean(x, key, updates)
    if reduction not in _COMBINERS:
        raise ValueError(f"reduction must be {', '.join(_COMBINERS)} or mean, not {reduction!r}")
    return xp.scatter(x, key, updates, _COMBINERS[reduction])


@op("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = axis_index(axis, x.ndim)
    if indices.ndim == 0:
        # With a scalar index, NumPy would return a bare string instead of an array.
        return np.squeeze(xp.take(x, indices.reshape(1), axis), axis)
    return xp.take(x, indices, axis)


@op("GatherElements", 11)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return xp.index(x, _element_key(x, indices, axis))


@op("GatherND", 11)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return xp.index(x, (*_tuple_key(x, indices, batch_dims), ...))


@op("Scatter", 9)
@op("ScatterElements", 11)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter(x, _element_key(x, indices, axis), updates, reduction)


@op("ScatterND", 11)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    if indices.shape[-1] == 0:
        # An index with no coordinates addresses the whole tensor.
        return _scatter(x[None], (xp.full(indices.shape[:-1], 0, np.int64),), updates, reduction)[0, ...]
    return _scatter(x, _tuple_key(x, indices), updates, reduction)


@op("TensorScatter", 24)
def tensor_scatter(
    cache: Array, update: Array, write_indices: Array = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    axis = axis_index(axis, cache.ndim)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ValueError("axis cannot be the batch axis, and mode must be linear or circular")
    *leading, steps = (positions(update.shape[: axis + 1], n) for n in range(axis + 1))
    if write_indices is not None:
        steps = steps + write_indices.reshape(update.shape[0], *[1] * axis)
    if mode == "circular":
        steps = steps % xp.from_sizes(cache.shape[axis])
    return xp.scatter(cache, [*leading, steps], update)


@op("ReverseSequence", 10)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError("one of batch_axis and time_axis must be 0, and the other 1")
    agree(lengths.size, x.shape[batch_axis], "the number of lengths and the batch size")
    batch, time = positions(x.shape[:2], batch_axis), positions(x.shape[:2], time_axis)
    lengths = xp.reshape(lengths, batch.shape)
    source = np.where(time < lengths, lengths - 1 - time, time)
    return xp.index(x, (source, batch) if time_axis == 0 else (batch, source))


@op("Compress", 9)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    kept = np.flatnonzero(condition)
    return gather(x.reshape(-1), kept) if axis is None else gather(x, kept, axis=axis)


@op("NonZero", 9)
def non_zero(x: Array) -> Array:
    return np.argwhere(x).T


@op("Unique", 11, widen=True)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.reshape(-1), 0
    # NumPy compares whole slices only of numbers, so each element is replaced by its rank.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(
        ranks, return_index=True, return_inverse=True, return_counts=True, axis=axis
    )
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return np.take(x, first, axis), first, inverse.reshape(-1), counts
