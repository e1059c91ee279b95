"""Reductions, running totals and selection along axes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.shapes import as_shape, as_size, axis_index, axis_indices
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.arithmetic import divide
from onnx_exec.kernels.ops.registry import op

Axes = tuple[int, ...]
# It keeps the reduced axes, with size 1.
Reducer = Callable[[Array, Axes], Array]


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, dtype=x.dtype, keepdims=True)


def _max(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=dtypes.extreme(x.dtype, highest=False))


def _min(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=dtypes.extreme(x.dtype, highest=True))


def _as_float(x: Array) -> Array:
    return x if dtypes.is_float(x.dtype) else x.astype(np.float64)


def _mean(x: Array, axes: Axes) -> Array:
    total = x.sum(axes, keepdims=True)
    return divide(total, xp.from_sizes(sizes.product(x.shape[axis] for axis in axes), total.dtype))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = _as_float(x)
    top = _max(x, axes)
    shift = np.where(np.isinf(top), 0, top)
    return np.log(_sum(np.exp(x - shift), axes)) + shift


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: _sum(np.absolute(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(_as_float(x)), axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(_as_float(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _max,
    "ReduceMean": _mean,
    "ReduceMin": _min,
    "ReduceProd": lambda x, axes: x.prod(axes, dtype=x.dtype, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
}


def _reduce(
    reducer: Reducer, x: Array, /, axes: Array = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """`axes` is an attribute in older opsets and an input in newer ones."""
    listed = () if axes is None else as_shape(axes)
    chosen = axis_indices(listed if listed or noop_with_empty_axes else None, x.ndim)
    result = reducer(x, chosen).astype(x.dtype, copy=False)
    return result if keepdims else np.squeeze(result, chosen)


def _arg_extreme(
    find: Callable[..., Array], x: Array, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    found = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return xp.from_sizes(x.shape[axis] - 1) - found if select_last_index else found


def _accumulate(
    scan: Callable[..., Array], start: int, x: Array, axis: Array, /, *, exclusive: int = 0, reverse: int = 0
) -> Array:
    along = axis_index(axis.item(), x.ndim)
    x = np.flip(x, along) if reverse else x
    if exclusive:
        x = xp.pad(x, [(1, -1) if n == along else (0, 0) for n in range(x.ndim)], start)
    result = scan(x, along, dtype=x.dtype)
    return np.flip(result, along) if reverse else result


for _name, _reducer in _REDUCERS.items():
    op(_name, widen=True)(partial(_reduce, _reducer))
op("ArgMax", widen=True)(partial(_arg_extreme, np.argmax))
op("ArgMin", widen=True)(partial(_arg_extreme, np.argmin))
op("CumSum", 11, widen=True)(partial(_accumulate, np.cumsum, 0))
op("CumProd", 26, widen=True)(partial(_accumulate, np.cumprod, 1))


@op("TopK", widen=True)
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """The result is always sorted. Among equals the lower index comes first, and NaN counts as largest."""
    count, extent = as_size(k), x.shape[axis_index(axis, x.ndim)]
    if not 0 <= count <= extent:
        raise ValueError(f"k is {count}, but axis {axis} has {extent} elements")
    if largest:
        order = extent - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = xp.take(order, xp.arange(count), axis)
    return np.take_along_axis(x, indices, axis), indices
