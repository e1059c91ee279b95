"""The NumPy functions that traced tensors support, in terms of primitives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes, primitives, sizes
from onnx_exec.ir.primitives import lift
from onnx_exec.ir.shapes import as_shape, as_size, axis_index, axis_indices, slice_range
from onnx_exec.ir.sizes import Size, Sym, Untraceable, same
from onnx_exec.ir.tensor import TRACED, Tensor


def traces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(form: Callable[..., Any]) -> Callable[..., Any]:
        TRACED.update(dict.fromkeys(functions, form))
        return form

    return register


@traces("astype", np.astype)
def typed(x: Any, dtype: Any, copy: bool = True) -> Tensor:
    """A scalar, size, array or tensor, as a tensor of this type."""
    dtype = np.dtype(dtype)
    if isinstance(x, Tensor | Sym):
        return lift(primitives.cast(lift(x), dtype))
    return lift(np.asarray(x).astype(dtype, copy=False))


def _example(x: Any) -> Any:
    """What stands for an operand in NumPy's type promotion."""
    return 0 if isinstance(x, Sym) else x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x


def common(*operands: Any) -> list[Tensor]:
    dtype = np.result_type(*map(_example, operands))
    return [typed(operand, dtype) for operand in operands]


@traces("ufunc")
def _ufunc(ufunc: np.ufunc, *operands: Any) -> Any:
    name = ufunc.__name__
    if name not in primitives.FUNCTIONS:
        raise Untraceable(f"np.{name} has no device form")
    examples = [_example(np.asarray(x) if isinstance(x, bool | list | tuple) else x) for x in operands]
    kinds = [example if isinstance(example, np.dtype) else type(example) for example in examples]
    *wanted, result = ufunc.resolve_dtypes((*kinds, None))
    if name == "power" and isinstance(operands[1], int) and operands[1] == 2:
        return operands[0] * operands[0]
    if wanted[0] == dtypes.BOOL:
        name = _ON_BOOLEANS.get(name, name)
    return primitives.elementwise(name, [typed(x, t) for x, t in zip(operands, wanted, strict=True)], result)


_ON_BOOLEANS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}
TRACED.update(
    {
        np.logical_and: lambda a, b: typed(a, bool) & typed(b, bool),
        np.logical_or: lambda a, b: typed(a, bool) | typed(b, bool),
        np.logical_xor: lambda a, b: typed(a, bool) ^ typed(b, bool),
        np.logical_not: lambda x: ~typed(x, bool),
        np.square: lambda x: x * x,
        np.reciprocal: lambda x: 1 / x,
        np.positive: lambda x: x,
        np.isfinite: lambda x: ~(np.isnan(x) | np.isinf(x)),
        np.copy: lambda x, **_: x,
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.result_type: lambda *operands: np.result_type(*map(_example, operands)),
        np.ravel: lambda x: x.reshape(-1),
        np.zeros_like: lambda x, dtype=None: _full_like(x, 0, dtype),
        np.ones_like: lambda x, dtype=None: _full_like(x, 1, dtype),
        np.reshape: lambda x, shape: primitives.reshape(x, as_shape(shape)),
        np.broadcast_to: lambda x, shape: primitives.broadcast(x, as_shape(shape)),
    }
)


@traces(np.full_like)
def _full_like(x: Tensor, fill_value: Any, dtype: Any = None) -> Any:
    return primitives.broadcast(typed(fill_value, dtype or x.dtype), x.shape)


@traces(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        raise Untraceable("the size of its result depends on the data")
    a, b = common(*choices)
    return primitives.elementwise("where", [typed(condition, bool), a, b], a.dtype)


@traces(np.clip)
def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@traces(np.transpose)
def _transpose(x: Tensor, axes: Any = None) -> Any:
    return primitives.transpose(
        x, tuple(reversed(range(x.ndim))) if axes is None else axis_indices(axes, x.ndim)
    )


@traces(np.moveaxis)
def _moveaxis(x: Tensor, source: Any, destination: Any) -> Any:
    moves = dict(zip(axis_indices(destination, x.ndim), axis_indices(source, x.ndim), strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moves.values())
    return x.transpose([moves[axis] if axis in moves else next(others) for axis in range(x.ndim)])


@traces(np.swapaxes)
def _swapaxes(x: Tensor, axis1: int, axis2: int) -> Any:
    axes = list(range(x.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return x.transpose(axes)


@traces(np.squeeze)
def _squeeze(x: Tensor, axis: Any = None) -> Any:
    axes = [n for n, size in enumerate(x.shape) if size == 1] if axis is None else axis_indices(axis, x.ndim)
    return x.reshape([size for n, size in enumerate(x.shape) if n not in axes])


@traces(np.expand_dims)
def _expand_dims(x: Tensor, axis: Any) -> Any:
    rank = x.ndim + len(as_shape(axis))
    axes, old = axis_indices(axis, rank), iter(x.shape)
    return x.reshape([1 if n in axes else next(old) for n in range(rank)])


@traces(np.flip)
def _flip(x: Tensor, axis: Any = None) -> Any:
    axes = axis_indices(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if n in axes else 1) for n in range(x.ndim))]


@traces(np.concatenate)
def _concatenate(parts: Sequence[Any], axis: int = 0) -> Any:
    tensors = common(*(part if hasattr(part, "dtype") else np.asarray(part) for part in parts))
    return primitives.concat(tensors, axis_index(axis, tensors[0].ndim))


@traces(np.stack)
def _stack(parts: Sequence[Any], axis: int = 0) -> Any:
    return _concatenate([np.expand_dims(part, axis) for part in parts], axis)


@traces(np.split)
def _split(x: Tensor, sections: Any, axis: int = 0) -> list[Any]:
    axis, extent = axis_index(axis, x.ndim), x.shape[axis]
    if isinstance(sections, int):
        if extent % sections:
            raise ValueError(f"{extent} elements do not split into {sections} equal parts")
        sections = [extent // sections * n for n in range(1, sections)]
    cuts = [0, *as_shape(sections), None]
    return [x[(*[slice(None)] * axis, slice(*cuts[n : n + 2]))] for n in range(len(cuts) - 1)]


@traces(np.tile)
def _tile(x: Tensor, repeats: Any) -> Any:
    repeats = as_shape(repeats)
    rank = max(len(repeats), x.ndim)
    pairs = list(zip((1,) * (rank - len(repeats)) + repeats, (1,) * (rank - x.ndim) + x.shape, strict=True))
    spaced = x.reshape([size for _, extent in pairs for size in (1, extent)])
    spread = primitives.broadcast(lift(spaced), tuple(size for pair in pairs for size in pair))
    return spread.reshape([a * b for a, b in pairs])


@traces(np.repeat)
def _repeat(x: Tensor, repeats: Any, axis: int) -> Any:
    axis, count = axis_index(axis, x.ndim), as_size(repeats)
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = primitives.broadcast(
        lift(x.reshape(*before, extent, 1, *after)), (*before, extent, count, *after)
    )
    return spread.reshape([*before, extent * count, *after])


def _position(index: Size, extent: Size) -> Size:
    position = index + extent if index < 0 else index
    if sizes.hint(extent - position) is not None and not 0 <= position < extent:
        raise IndexError(f"index {index} is out of bounds for an axis of size {extent}")
    return position


@traces("getitem")
def getitem(x: Tensor, key: Any) -> Any:
    """Basic indexing, and index arrays that stand next to each other."""
    keys = [np.asarray(k) if isinstance(k, list) else k for k in (key if isinstance(key, tuple) else [key])]
    missing = x.ndim - sum(k is not None and k is not Ellipsis for k in keys)
    if missing < 0:
        raise IndexError(f"too many indices for rank {x.ndim}")
    at = next((n for n, k in enumerate(keys) if k is Ellipsis), len(keys))
    keys[at : at + 1] = [slice(None)] * missing
    fancy = any(isinstance(k, Tensor | np.ndarray) for k in keys)
    ranges, shape, picks = [], list[Size](), {}
    extents = iter(x.shape)
    for n, k in enumerate(keys):
        if k is None:
            shape.append(1)
        elif fancy or isinstance(k, slice):
            if not isinstance(k, slice):
                picks[n], k = lift(k), slice(None)
            ranges.append(slice_range(k, next(extents)))
            shape.append(ranges[-1][2])
        else:
            ranges.append((_position(as_size(k), next(extents)), 1, 1))
    if ranges:
        x = primitives.strided_slice(x, *zip(*ranges, strict=True))
    x = x.reshape(shape)
    if not picks:
        return x
    if max(picks) - min(picks) >= len(picks) or any(pick.dtype == dtypes.BOOL for pick in picks.values()):
        raise Untraceable("this kind of indexing has no device form")
    return primitives.gather(lift(x), list(picks.values()), min(picks))


@traces(np.take)
def take(x: Any, indices: Any, axis: int) -> Any:
    """One index, or evenly spaced known ones, make a view."""
    x, indices = lift(x), lift(indices)
    before = [slice(None)] * axis_index(axis, x.ndim)
    if indices.op in ("const", "sizes") and same(indices.size, 1):
        picked = x[(*before, indices.item())]
        return picked.reshape([*x.shape[: len(before)], *indices.shape, *x.shape[len(before) + 1 :]])
    return x[(*before, indices)]


@traces(np.take_along_axis)
def _take_along_axis(x: Any, indices: Any, axis: int) -> Any:
    x, axis = lift(x), axis_index(axis, x.ndim)
    picks = [indices if n == axis else positions(x.shape, n) for n in range(x.ndim)]
    return primitives.gather(x, [lift(pick) for pick in picks], 0)


def positions(shape: Sequence[Size], axis: int) -> Any:
    """The index along `axis`, shaped to broadcast against `shape`."""
    return primitives.iota(shape[axis]).reshape([size if n == axis else 1 for n, size in enumerate(shape)])


def _reduce(
    function: str, x: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False, initial: Any = None
) -> Any:
    if dtype is None and function in ("add", "multiply") and x.dtype.kind in "biu":
        dtype = np.uint64 if x.dtype.kind == "u" else np.int64
    axes = axis_indices(axis, x.ndim)
    result = primitives.reduce(function, typed(x, dtype or x.dtype), axes)
    if initial is not None and initial != dtypes.extreme(result.dtype, function == "minimum"):
        result = getattr(np, function)(result, np.asarray(initial, result.dtype))
    return result if keepdims else np.squeeze(result, axes)


for _function, _name in [(np.sum, "add"), (np.prod, "multiply"), (np.max, "maximum"), (np.min, "minimum")]:
    TRACED[_function] = partial(_reduce, _name)
TRACED[np.any] = lambda x, *args, **kwargs: typed(x, bool).max(*args, **kwargs)
TRACED[np.all] = lambda x, *args, **kwargs: typed(x, bool).min(*args, **kwargs)


@traces(np.mean)
def _mean(x: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    dtype = np.dtype(dtype or (x.dtype if dtypes.is_float(x.dtype) else np.float64))
    count = sizes.product(x.shape[n] for n in axis_indices(axis, x.ndim))
    return (x.sum(axis, dtype=dtypes.widened(dtype), keepdims=keepdims) / count).astype(dtype)


@traces(np.var)
def _var(x: Tensor, axis: Any = None, keepdims: bool = False) -> Any:
    return np.square(x - x.mean(axis, keepdims=True)).mean(axis, keepdims=keepdims)


def _arg_extreme(function: str, x: Tensor, axis: int, keepdims: bool = False) -> Any:
    axis = axis_index(axis, x.ndim)
    if same(x.shape[axis], 0):
        raise ValueError(f"axis {axis} is empty, so it has no {function}")
    best = (x == primitives.reduce(function, x, (axis,))) | (x != x)
    where = positions(x.shape, axis).astype(np.int32)
    candidates: Any = np.where(best, where, np.iinfo(np.int32).max)
    return candidates.min(axis, keepdims=keepdims).astype(np.int64)


def _scan(function: str, x: Tensor, axis: int, dtype: Any = None) -> Tensor:
    dtype = dtype or np.cumsum(np.empty(0, x.dtype)).dtype
    return primitives.scan(function, typed(x, dtype), axis_index(axis, x.ndim))


TRACED[np.argmax], TRACED[np.argmin] = partial(_arg_extreme, "maximum"), partial(_arg_extreme, "minimum")
TRACED[np.cumsum], TRACED[np.cumprod] = partial(_scan, "add"), partial(_scan, "multiply")


@traces(np.matmul)
def matmul(a: Any, b: Any, dtype: np.dtype | None = None) -> Any:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("a matrix product takes no scalars")
    left, right = common(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    result = primitives.matmul(left, right, dtype or left.dtype)
    return np.squeeze(result, (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
