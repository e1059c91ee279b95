"""Operators that read images between their pixels, and Col2Im, which shares DeformConv's geometry.

Interpolation is separable: each axis gives a few taps, and every combination of taps is one gather.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.convolution import add_bias
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.resize import cubic_far, cubic_near
from onnx_exec.kernels.ops.windows import stated_window

# A pixel's index along one axis, and its weight.
Tap = tuple[Array, Array]
_FAR = 2**30


def _whole(position: Array) -> Array:
    return np.clip(position, -_FAR, _FAR).astype(np.int32)


def _nearest(position: Array) -> list[Tap]:
    return [(_whole(np.rint(position)), np.ones_like(position))]


def _linear(position: Array) -> list[Tap]:
    below = np.floor(position)
    return [(_whole(below), 1 - (position - below)), (_whole(below) + 1, position - below)]


def _cubic(position: Array, a: float = -0.75) -> list[Tap]:
    (index, rest), (_, part) = _linear(position)
    weights = cubic_far(part + 1, a), cubic_near(part, a), cubic_near(rest, a), cubic_far(rest + 1, a)
    return list(zip((index - 1, index, index + 1, index + 2), weights))


_TAPS: dict[str, Callable[[Array], list[Tap]]] = {
    "nearest": _nearest,
    "linear": _linear,
    "bilinear": _linear,
    "cubic": _cubic,
    "bicubic": _cubic,
}


def _inside(taps: list[Tap], extent: Size, padding: str, align_corners: int = 0) -> list[Tap]:
    """The taps, with those that fall outside the image moved into it."""

    def moved(index: Array, weight: Array) -> Tap:
        if padding == "zeros":
            weight = weight * ((index >= 0) & (index < extent))
        elif padding == "reflection":
            period = 2 * extent - (2 if align_corners and extent > 1 else 0)
            index = index % period
            index = np.minimum(index, period - index - (0 if align_corners else 1))
        elif padding != "border":
            raise ValueError(f"padding_mode {padding!r} is not zeros, border or reflection")
        return np.clip(index, 0, extent - 1), weight

    return [moved(*tap) for tap in taps]


def _weighted_pixels(x: Array, images: Array, taps: Sequence[list[Tap]]) -> Iterator[Array]:
    """One term of the interpolation per combination of taps, with the channels last."""
    pixels = np.moveaxis(x, 1, -1)
    for combination in itertools.product(*taps):
        indices, weights = zip(*combination)
        yield xp.index(pixels, (images, *indices)) * reduce(np.multiply, weights)[..., None]


def _interpolate(x: Array, taps: Sequence[list[Tap]]) -> Array:
    """[N, C, ...] at taps of shape [N, ...], with the channels second."""
    images = xp.reshape(xp.arange(x.shape[0], np.int32), [x.shape[0], *[1] * (taps[0][0][0].ndim - 1)])
    return np.moveaxis(reduce(np.add, _weighted_pixels(x, images, taps)), -1, 1)


@op("GridSample", 16)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2 or grid.shape[0] != x.shape[0]:
        raise ValueError("the grid must have the input's rank and batch, and a coordinate per spatial axis")
    if mode not in _TAPS:
        raise ValueError(f"mode {mode!r} is not nearest, linear or cubic")
    grid, taps = wide(grid), []
    for axis, extent in enumerate(x.shape[2:]):
        shifted = grid[..., -1 - axis] + 1
        position = shifted / 2 * (extent - 1) if align_corners else (shifted * extent - 1) / 2
        taps.append(_inside(_TAPS[mode](position), extent, padding_mode, align_corners))
    return _interpolate(wide(x), taps).astype(x.dtype, copy=False)


@op("AffineGrid", 20, widen=True)
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    spatial = [int(extent) for extent in size.tolist()[2:]]
    ticks = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in spatial]
    points = np.stack([*np.meshgrid(*ticks, indexing="ij")[::-1], np.ones(spatial)], -1).astype(theta.dtype)
    grid = xp.matmul(points.reshape(-1, len(spatial) + 1), np.swapaxes(theta, 1, 2))
    return grid.reshape(theta.shape[0], *spatial, len(spatial))


def _align_regions(
    x: Array, images: Array, starts: Array, bins: Array, samples: Any, output: Sequence[int], mode: str
) -> Array:
    """Regions that take the same number of samples per bin. `starts` and `bins` are [regions, (y, x)]."""
    taps = []
    for axis, extent in enumerate(x.shape[2:]):
        offsets = (np.arange(output[axis] * samples[axis]) + 0.5) / samples[axis]
        position = starts[:, axis, None] + offsets.astype(x.dtype) * bins[:, axis, None]
        position = np.expand_dims(position, 2 - axis)
        near = (position >= -1) & (position <= extent)
        own = _inside(_linear(np.clip(position, 0, extent - 1)), extent, "border")
        taps.append([(index, weight * near) for index, weight in own])
    # In "max" mode ONNX takes the largest weighted corner, not the largest interpolated sample.
    values = reduce(np.maximum if mode == "max" else np.add, _weighted_pixels(x, images[:, None, None], taps))
    values = values.reshape(values.shape[0], output[0], samples[0], output[1], samples[1], x.shape[1])
    return np.moveaxis(values.max((2, 4)) if mode == "max" else values.mean((2, 4)), -1, 1)


@op("RoiAlign", 10, widen=True)
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois[:, ::-1] * spatial_scale - (0.5 if centred else 0)
    starts, extents = corners[:, 2:], corners[:, :2] - corners[:, 2:]
    output = (output_height, output_width)
    bins = (extents if centred else np.maximum(extents, 1)) / np.array(output, x.dtype)
    align = partial(_align_regions, output=output, mode=mode)
    if sampling_ratio > 0:
        return align(x, images, starts, bins, (sampling_ratio, sampling_ratio))
    # The number of samples follows each region's size, which only the host can do.
    samples = np.ceil(np.asarray(bins)).astype(np.int64)
    result = np.zeros((len(rois), x.shape[1], *output), x.dtype)
    for counts in np.unique(samples[(samples > 0).all(1)], axis=0):
        alike = (samples == counts).all(1)
        result[alike] = align(x, images[alike], starts[alike], bins[alike], counts.tolist())
    return result


@op("MaxRoiPool", widen=True)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    x, rois = np.asarray(x), np.asarray(rois)
    scaled = rois[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64).tolist()

    def spans(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
        ends = zip(np.floor(edges[:-1]) + first, np.ceil(edges[1:]) + first)
        return [slice(max(int(start), 0), max(int(stop), 0)) for start, stop in ends]

    result = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for pooled, image, (left, top, right, bottom) in zip(result, rois[:, 0].astype(np.int64), corners):
        rows, columns = spans(top, bottom, pooled_shape[0]), spans(left, right, pooled_shape[1])
        for i, j in np.ndindex(*pooled_shape):
            cell = x[image, :, rows[i], columns[j]]
            pooled[:, i, j] = cell.max((1, 2)) if cell.size else 0
    return result


def _window_positions(image: Sequence[int], kernel: Sequence[int], **geometry: Any) -> np.ndarray:
    """Where each kernel element of each window lies, as [axis, kernel element, windows...]."""
    window = stated_window(kernel, **geometry)
    counts = [int(count) for count in window.output(image)]
    within = (
        np.indices(window.kernel).reshape(len(image), -1).T * window.dilations - np.array(window.pads)[:, 0]
    )
    origins = np.indices(counts).reshape(len(image), -1).T * window.strides
    return (within.T[:, :, None] + origins.T[:, None]).reshape(*within.T.shape, *counts)


@op("DeformConv", 19, widen=True)
def deform_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Sequence[int],
) -> Array:
    batch, channels, image = x.shape[0], x.shape[1], [int(extent) for extent in x.shape[2:]]
    regular = _window_positions(image, w.shape[2:], **geometry).astype(x.dtype)
    rank, elements, *windows = regular.shape
    if offsets.shape[1:] != (offset_group * elements * rank, *windows):
        raise ValueError(f"the offsets must have shape [N, {offset_group * elements * rank}, *{windows}]")
    offsets = offsets.reshape(batch * offset_group, elements, rank, *windows)
    taps = [_inside(_linear(regular[n] + offsets[:, :, n]), image[n], "zeros") for n in range(rank)]
    columns = _interpolate(x.reshape(batch * offset_group, channels // offset_group, *image), taps)
    if mask is not None:
        columns = columns * mask.reshape(batch * offset_group, 1, elements, *windows)
    columns = columns.reshape(batch, group, channels // group * elements, math.prod(windows))
    y = xp.matmul(w.reshape(group, w.shape[0] // group, -1), columns).reshape(batch, w.shape[0], *windows)
    return add_bias(y, bias)


@op("Col2Im", 18, widen=True)
def col2im(columns: Array, image_shape: Array, block_shape: Array, **geometry: Sequence[int]) -> Array:
    image, block = ([int(extent) for extent in shape.tolist()] for shape in (image_shape, block_shape))
    positions = _window_positions(image, block, **geometry).reshape(len(image), -1)
    batch, channels, pixels = columns.shape[0], columns.shape[1] // math.prod(block), math.prod(image)
    # What falls on the padding is added to one spare pixel.
    inside = ((positions >= 0) & (positions < np.array(image)[:, None])).all(0)
    targets = np.where(inside, np.ravel_multi_index(tuple(positions), image, mode="clip"), pixels)
    values = np.moveaxis(columns.reshape(batch, channels, len(targets)), -1, 0)
    sums = xp.scatter(xp.full((pixels + 1, batch, channels), 0, columns.dtype), [targets], values, "add")
    return np.moveaxis(sums[:pixels], 0, -1).reshape(batch, channels, *image)
