"""Convolutions, forward and transposed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size, Window
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.windows import (
    SAME_MODES,
    Ints,
    per_channel,
    sliding_window,
    split_padding,
    stated_window,
)


def _kernel(w: Array, kernel_shape: Ints) -> Sequence[Size]:
    if kernel_shape and tuple(kernel_shape) != tuple(w.shape[2:]):
        raise ValueError(f"kernel_shape {list(kernel_shape)} contradicts weights of shape {w.shape}")
    return w.shape[2:]


def add_bias(y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    if bias.size != y.shape[1]:
        raise ValueError(f"a bias of shape {bias.shape} does not fit {y.shape[1]} output channels")
    return y + per_channel(bias, y.ndim)


def convolve(
    x: Array,
    w: Array,
    dtype: Any,
    fill: Array | None = None,
    /,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Any,
) -> Array:
    """The sums of a convolution with Conv's attributes, as `dtype`. It pads with `fill`, or with zeros."""
    window = sliding_window(x.shape[2:], _kernel(w, kernel_shape), **sliding)
    if fill is not None:
        x = xp.pad(x, [(0, 0), (0, 0), *window.pads], fill)
        window = replace(window, pads=((0, 0),) * len(window.pads))
    return xp.conv(x.astype(w.dtype, copy=False) if x.dtype == np.uint8 else x, w, window, group, dtype)


@op("Conv")
def conv(x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Array:
    return add_bias(convolve(x, w, x.dtype, **attributes), bias)


def _dilate(w: Array, dilations: Sequence[int]) -> Array:
    """The weights with the gaps of a dilated kernel written out as zeros."""
    for axis, gap in enumerate(dilations, 2):
        if gap > 1:
            pads = [(0, gap - 1 if n == axis + 1 else 0) for n in range(w.ndim + 1)]
            spaced = xp.pad(np.expand_dims(w, axis + 1), pads)
            w = spaced.reshape(*w.shape[:axis], -1, *w.shape[axis + 1 :])
            w = w[(*[slice(None)] * axis, slice(1 - gap))]
    return w


def _phase_weights(w: Array, strides: Sequence[int], group: int) -> Array:
    """From [C, M / group, kernel...] to [(group, phases..., M / group), C / group, taps...].

    Output position `stride * q + phase` sums `w[stride * tap + phase] * x[q - tap]` over the taps.
    """
    kernel = w.shape[2:]
    taps = [sizes.ceil_div(size, stride) for size, stride in zip(kernel, strides)]
    w = xp.pad(w, [(0, 0), (0, 0), *((0, -size % stride) for size, stride in zip(kernel, strides))])
    inputs, outputs = w.shape[0] // group, w.shape[1]
    w = w.reshape(group, inputs, outputs, *(size for pair in zip(taps, strides) for size in pair))
    tap_axes, phase_axes = tuple(range(3, w.ndim, 2)), range(4, w.ndim, 2)
    w = np.flip(w, tap_axes).transpose(0, *phase_axes, 2, 1, *tap_axes)
    return w.reshape(group * sizes.product(strides) * outputs, inputs, *taps)


def _interleave_phases(y: Array, strides: Sequence[int], group: int) -> Array:
    """From [N, (group, phases..., channel), spatial...] to [N, (group, channel), spatial * strides...]."""
    batch, spatial, rank = y.shape[0], y.shape[2:], len(strides)
    channels = y.shape[1] // sizes.product(strides)
    y = y.reshape(batch, group, *strides, channels // group, *spatial)
    pairs = [axis for n in range(rank) for axis in (3 + rank + n, 2 + n)]
    y = y.transpose(0, 1, 2 + rank, *pairs)
    return y.reshape(batch, channels, *(size * stride for size, stride in zip(spatial, strides)))


def _transposed_extents(
    spatial: Sequence[Size], window: Window, auto_pad: str, output_padding: Ints, output_shape: Ints
) -> list[tuple[Size, Size]]:
    """For each axis, where the output starts in the uncropped result, and its size."""
    axes = zip(spatial, window.strides, window.spans, output_padding or [0] * len(spatial), strict=True)
    whole = [(size - 1) * stride + span + extra for size, stride, span, extra in axes]
    wanted: Sequence[Size]
    if output_shape:
        wanted = output_shape[-len(spatial) :]
    elif auto_pad in SAME_MODES:
        wanted = [size * stride for size, stride in zip(spatial, window.strides)]
    else:
        return [(before, size - before - after) for size, (before, after) in zip(whole, window.pads)]
    return [
        (split_padding(sizes.maximum(size - target, 0), auto_pad)[0], target)
        for size, target in zip(whole, wanted, strict=True)
    ]


@op("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **sliding: Any,
) -> Array:
    """One convolution of stride 1 gives every phase of the stride, so no zero is stuffed into the input."""
    if x.ndim != w.ndim or x.shape[1] != w.shape[0] or group < 1 or w.shape[0] % group:
        raise ValueError(f"weights of shape {w.shape} in {group} groups do not fit input {x.shape}")
    window = stated_window(_kernel(w, kernel_shape), auto_pad, **sliding)
    extents = _transposed_extents(x.shape[2:], window, auto_pad, output_padding, output_shape)
    if any(sizes.hint(size) is not None and size < 0 for _, size in extents):
        raise ValueError(f"pads {window.pads} crop more than the whole output")
    phases = _phase_weights(_dilate(w, window.dilations), window.strides, group)

    # Pad the input so that the convolution computes only the strides that the output overlaps.
    pads, crop = [], []
    for size, taps, stride, (start, count) in zip(x.shape[2:], phases.shape[2:], window.strides, extents):
        pads.append((taps - 1 - start // stride, sizes.ceil_div(start + count, stride) - size))
        crop.append(slice(start % stride, start % stride + count))
    y = xp.conv(x, phases, replace(stated_window(phases.shape[2:]), pads=tuple(pads)), group)
    y = _interleave_phases(y, window.strides, group)
    return add_bias(xp.index(y, (..., *crop)), bias)
