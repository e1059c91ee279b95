"""NumPy forms of the primitives that NumPy lacks. Products go through BLAS."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.shapes import Window

# erf(x) = x P(x^2) / Q(x^2) on [-ERF_RANGE, ERF_RANGE], highest power first. The fit is good to 2e-8.
ERF_RANGE = 3.9
ERF_P = (2.0664665e-06, 0.00028506343, 0.0037383945, 0.052668232, 0.18966794, 1.1283791)
ERF_Q = (3.8270016e-05, 0.0011573882, 0.014914374, 0.11381942, 0.50142163, 1.0)
# Elements worked on at a time, so that temporaries stay in the cache.
_BLOCK = 1 << 15
# The most bytes of unrolled windows that a convolution holds.
_COLUMN_BYTES = 1 << 25


def _horner(coefficients: Sequence[float], x: np.ndarray) -> np.ndarray:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def erf(x: np.ndarray) -> np.ndarray:
    if dtypes.widened(x.dtype) != dtypes.FLOAT32:
        return np.vectorize(math.erf, otypes=[np.float64])(x).astype(x.dtype)
    flat = np.clip(x.astype(np.float32, copy=False).reshape(-1), -ERF_RANGE, ERF_RANGE)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        square = block * block
        block *= _horner(ERF_P, square)
        block /= _horner(ERF_Q, square)
        np.copysign(1, block, out=block, where=square >= np.float32(ERF_RANGE) ** 2)
    return flat.reshape(x.shape).astype(x.dtype, copy=False)


def pad(x: np.ndarray, pads: Sequence[tuple[Any, Any]], fill: Any) -> np.ndarray:
    if not any(before or after for before, after in pads):
        return x
    axes = list(zip(x.shape, pads, strict=True))
    result = np.full([size + sum(pair) for size, pair in axes], np.reshape(fill, ()), x.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in axes)] = x
    return result


def _for_blas(x: np.ndarray) -> np.ndarray:
    """BLAS has no narrow types. Doubles hold the sums of quantised products exactly."""
    return x.astype(
        np.float64 if x.dtype.kind in "iu" and x.itemsize <= 2 else dtypes.widened(x.dtype), copy=False
    )


def _from_blas(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (x.astype(np.int64) if dtype.kind in "iu" and x.dtype.kind == "f" else x).astype(dtype, copy=False)


def matmul(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
    a, b = _for_blas(a), _for_blas(b)
    if a.ndim > 2 and b.ndim == 2 and a.size:
        return _from_blas(a.reshape(-1, a.shape[-1]) @ b, dtype).reshape(*a.shape[:-1], b.shape[1])
    return _from_blas(a @ b, dtype)


def _tap(padded: np.ndarray, window: Window, tap: Sequence[int], spatial: Sequence[Any]) -> np.ndarray:
    """The element that one tap of the kernel sees from each output position."""
    axes = zip(tap, window.dilations, window.strides, spatial, strict=True)
    key: Any = (..., *(slice(t * gap, t * gap + size * stride, stride) for t, gap, stride, size in axes))
    return padded[key]


def conv(padded: np.ndarray, w: np.ndarray, window: Window, shape: Any, dtype: np.dtype) -> np.ndarray:
    padded, w = _for_blas(padded), _for_blas(w)
    result = np.zeros(shape, padded.dtype)
    if not result.size or not w.size:
        return result.astype(dtype)
    batch, channels, spatial, taps = shape[0], padded.shape[1], shape[2:], window.taps()
    groups = channels // w.shape[1]
    weights = w.reshape(groups, shape[1] // groups, -1)
    views = [_tap(padded, window, tap, spatial) for tap in taps]
    rows = max(1, _COLUMN_BYTES // (len(taps) * views[0][0, :, 0].nbytes))
    for image in range(batch):
        for row in range(0, spatial[0], rows):
            parts = [view[image, :, row : row + rows] for view in views]
            columns = np.stack(parts, axis=1) if len(parts) > 1 else parts[0]
            target = result[image, :, row : row + rows].reshape(groups, weights.shape[1], -1)
            np.matmul(weights, columns.reshape(groups, weights.shape[2], -1), out=target)
    return _from_blas(result, dtype)


def pool(padded: np.ndarray, function: str, window: Window, spatial: Sequence[Any]) -> np.ndarray:
    first, *others = (_tap(padded, window, tap, spatial) for tap in window.taps())
    result = first.astype(dtypes.widened(padded.dtype))
    for view in others:
        getattr(np, function)(result, view, out=result)
    return result.astype(padded.dtype, copy=False)
