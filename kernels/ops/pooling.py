"""Pooling over windows and over whole images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size, Window
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.windows import SAME_MODES, Ints, along, sliding_window, stated_window


def _windows(
    x: Array, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **sliding: Any
) -> tuple[Window, Window]:
    """The window as stated, and with the end padding that rounds the output size up for `ceil_mode`."""
    stated = sliding_window(x.shape[2:], kernel_shape, **sliding)
    if not ceil_mode or sliding.get("auto_pad") in SAME_MODES:
        return stated, stated
    # No window may start in the end padding, which holds while that is shorter than the window.
    pads = tuple(
        (before, sizes.minimum(after + stride - 1, span - 1))
        for (before, after), stride, span in zip(stated.pads, stated.strides, stated.spans)
    )
    return stated, replace(stated, pads=pads)


def _starts(window: Window, spatial: Sequence[Size], axis: int) -> Array:
    """Where in the unpadded input each window starts along one spatial axis."""
    steps = xp.arange(window.output(spatial)[axis], np.int32) * window.strides[axis]
    return steps - xp.from_sizes(window.pads[axis][0], np.int32)


def _tap_counts(x: Array, window: Window, counted_pads: Sequence[tuple[Size, Size]]) -> Array:
    """How many taps of each window fall on the input or on `counted_pads`."""
    counts: Array = 1
    for axis, (before, after) in enumerate(counted_pads):
        taps, gap = window.kernel[axis], window.dilations[axis]
        if sizes.same_shape((before, after), window.pads[axis]):
            counts = counts * taps
            continue
        starts = _starts(window, x.shape[2:], axis)
        first = np.maximum((gap - 1 - before - starts) // gap, 0)
        end = np.minimum((x.shape[2 + axis] + after + gap - 1 - starts) // gap, taps)
        counts = counts * along(np.maximum(end - first, 1), 2 + axis, x.ndim).astype(x.dtype)
    return counts


@op("AveragePool", widen=True)
def average_pool(x: Array, *, count_include_pad: int = 0, **attributes: Any) -> Array:
    stated, window = _windows(x, **attributes)
    counted_pads = stated.pads if count_include_pad else [(0, 0)] * len(stated.pads)
    return xp.pool(x, "add", window) / _tap_counts(x, window, counted_pads)


def _maximum_indices(x: Array, maxima: Array, window: Window, column_major: bool) -> Array:
    """The index in the flattened input of the first element of each window that is its maximum."""
    spatial, rank = x.shape[2:], x.ndim - 2
    plane = sizes.product(spatial)
    offsets = np.array(window.taps(), np.int32) * np.array(window.dilations, np.int32)
    flat: Array = 0
    inside: Array = True
    for axis, size in enumerate(spatial):
        position = along(_starts(window, spatial, axis), axis, rank + 1) + offsets[:, axis]
        inside = inside & (position >= 0) & (position < size)
        flat = flat * size + position
    values = xp.take(x.reshape(*x.shape[:2], plane), np.where(inside, flat, 0), 2)
    best = inside & ((values == maxima[..., None]) | (values != values))
    found: Any = np.where(best, flat, np.iinfo(np.int32).max).min(-1).astype(np.int64)
    if column_major:
        found = sum(
            found // sizes.product(spatial[axis + 1 :]) % size * sizes.product(spatial[:axis])
            for axis, size in enumerate(spatial)
        )
    planes = xp.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * rank)
    return planes * xp.from_sizes(plane) + found


@op("MaxPool")
def max_pool(x: Array, *, storage_order: int = 0, outputs: int = 1, **attributes: Any) -> Array:
    _, window = _windows(x, **attributes)
    maxima = xp.pool(x, "maximum", window)
    return maxima if outputs == 1 else (maxima, _maximum_indices(x, maxima, window, bool(storage_order)))


@op("MaxUnpool", 9)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    if output_shape is None:
        window = stated_window(kernel_shape, pads=pads, strides=strides)
        axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
        shape = [*x.shape[:2], *((size - 1) * stride + taps - sum(pair) for size, stride, taps, pair in axes)]
    else:
        shape = output_shape.tolist()
    zeros = xp.full([sizes.product(shape)], 0, x.dtype)
    return xp.reshape(xp.scatter(zeros, [indices.reshape(-1)], x.reshape(-1)), shape)


@op("LpPool", widen=True)
def lp_pool(x: Array, *, p: float = 2, **attributes: Any) -> Array:
    return xp.pool(abs(x) ** p, "add", _windows(x, **attributes)[1]) ** (1 / p)


def spatial_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


@op("GlobalAveragePool", widen=True)
def global_average_pool(x: Array) -> Array:
    return x.mean(spatial_axes(x), keepdims=True)


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(spatial_axes(x), keepdims=True)


@op("GlobalLpPool", widen=True)
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return (abs(x) ** p).sum(spatial_axes(x), keepdims=True) ** (1 / p)
