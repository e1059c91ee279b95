"""What operators need beyond NumPy's own functions. Import it as `xp`.

Each function takes arrays, and then computes, or traced tensors, and then records primitives. The
ones that mirror NumPy exist because a plain array cannot dispatch on a symbolic size: use them
wherever a size of one operand shapes another.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes, numpy_api, primitives, shapes, sizes
from onnx_exec.ir.primitives import lift
from onnx_exec.ir.shapes import Window, as_shape, broadcast_shapes
from onnx_exec.ir.sizes import Size, Sym, Untraceable
from onnx_exec.ir.tensor import Tensor
from onnx_exec.kernels.arrays import host

__all__ = ["Array", "Size", "Untraceable", "Window", "broadcast_shapes"]

# An ndarray or a traced Tensor.
Array = Any
_longest_range = ContextVar("longest_range", default=math.inf)


def is_traced(*operands: Any) -> bool:
    """Whether any operand, or anything in a sequence or slice among them, is traced or symbolic."""
    return any(
        is_traced(*x)
        if isinstance(x, list | tuple)
        else is_traced(x.start, x.stop)
        if isinstance(x, slice)
        else isinstance(x, Tensor | Sym)
        for x in operands
    )


def from_sizes(elements: Any, dtype: Any = np.int64) -> Array:
    """A size, or a list of sizes, as a tensor."""
    return primitives.from_sizes(elements, np.dtype(dtype))


@contextmanager
def ranges_traced_beyond(count: float) -> Iterator[None]:
    """`arange` has no operand to show that it is being traced. Meanwhile, a longer one is."""
    token = _longest_range.set(count)
    try:
        yield
    finally:
        _longest_range.reset(token)


def arange(count: Size, dtype: Any = np.int64) -> Array:
    if isinstance(count, Sym) or count > _longest_range.get():
        return primitives.iota(count).astype(dtype)
    return np.arange(count).astype(dtype)


def unfolded(x: Array, beside: Array) -> Array:
    """`x`, traced if `beside` is, so that what is computed from a constant does not become a larger one."""
    return lift(x) if is_traced(beside) else x


def broadcast_to(x: Array, shape: Any) -> Array:
    shape = as_shape(shape)
    return primitives.broadcast(lift(x), shape) if is_traced(x, shape) else np.broadcast_to(x, shape)


def full(shape: Any, fill: Any, dtype: Any) -> Array:
    """A read-only tensor of one value, which takes no memory."""
    return broadcast_to(np.asarray(fill).astype(dtype), shape)


def reshape(x: Array, shape: Any) -> Array:
    shape = as_shape(shape)
    return (lift(x) if is_traced(shape) else x).reshape(shape)


def index(x: Array, key: Any) -> Array:
    """`x[key]`."""
    return (lift(x) if is_traced(key) else x)[key]


def take(x: Array, indices: Array, axis: int) -> Array:
    return numpy_api.take(x, indices, axis) if is_traced(x, indices) else np.take(x, indices, axis)


def pad(x: Array, pads: Sequence[tuple[Size, Size]], fill: Array = 0) -> Array:
    """Put a border of the scalar `fill` round `x`. Pads are (before, after) per axis; negative ones crop."""
    if len(pads) != x.ndim:
        raise ValueError(f"pads for {len(pads)} axes do not fit rank {x.ndim}")
    grown = [(sizes.maximum(before, 0), sizes.maximum(after, 0)) for before, after in pads]
    if is_traced(x, fill, grown):
        x = primitives.pad(lift(x), grown, lift(numpy_api.typed(fill, x.dtype).reshape(())))
    else:
        x = host.pad(x, grown, fill)
    ends = zip(pads, grown, x.shape, strict=True)
    crop = [slice(g[0] - p[0], sizes.maximum(size - g[1] + p[1], 0)) for p, g, size in ends]
    return index(x, (*crop, ...))


def scatter(x: Array, indices: Sequence[Array], updates: Array, function: str | None = None) -> Array:
    """A copy of `x` after `x[tuple(indices)] = updates`, or after combining with them by `function`."""
    if is_traced(x, indices, updates):
        return primitives.scatter(
            lift(x), [lift(i) for i in indices], numpy_api.typed(updates, x.dtype), function
        )
    result = np.array(x)
    if function is None:
        result[tuple(indices)] = updates
    else:
        getattr(np, function).at(result, tuple(indices), updates)
    return result


def erf(x: Array) -> Array:
    return primitives.elementwise("erf", [x], x.dtype) if is_traced(x) else host.erf(x)


def sigmoid(x: Array) -> Array:
    return primitives.elementwise("sigmoid", [x], x.dtype) if is_traced(x) else 1 / (1 + np.exp(-x))


def truncating_divide(a: Array, b: Array) -> Array:
    """Integer division toward zero."""
    if is_traced(a, b):
        a, b = numpy_api.common(a, b)
        return primitives.elementwise("truncating_divide", [a, b], a.dtype)
    return (a - np.fmod(a, b)) // b


def softmax(x: Array, axis: int) -> Array:
    """Between two matrix products, the compiler makes this one attention kernel."""
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def matmul(a: Array, b: Array, dtype: Any = None) -> Array:
    """`a @ b` with sums of at least 32 bits. Quantised code passes int16 operands and `dtype` int32."""
    dtype = np.dtype(dtype or np.result_type(a.dtype, b.dtype))
    if is_traced(a, b):
        return numpy_api.matmul(a, b, dtype)
    return host.matmul(a, b, dtype)


def conv(x: Array, w: Array, window: Window, group: int = 1, dtype: Any = None) -> Array:
    """Convolve [N, C, ...] with [M, C / group, ...]. Types are as for `matmul`."""
    dtype = np.dtype(dtype or x.dtype)
    if is_traced(x, w):
        return primitives.conv(lift(x), numpy_api.typed(w, x.dtype), window, group, dtype)
    shape = shapes.conv_shape(x.shape, w.shape, window, group)
    return host.conv(pad(x, [(0, 0), (0, 0), *window.pads]), w, window, shape, dtype)


def pool(x: Array, function: str, window: Window) -> Array:
    """The sum ("add") or the "maximum" of each window of [N, C, ...]. Padding takes no part."""
    if is_traced(x):
        return primitives.pool(function, x, window)
    fill = 0 if function == "add" else dtypes.extreme(x.dtype, highest=False)
    padded = pad(x, [(0, 0), (0, 0), *window.pads], fill)
    return host.pool(padded, function, window, window.output(x.shape[2:]))
