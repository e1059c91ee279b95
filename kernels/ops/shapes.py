"""Operators that read shapes, or move elements by a fixed pattern.

Where a parameter was an attribute in older opsets and is an input in newer ones, one function takes both.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.shapes import as_shape, axis_index, axis_indices, reshaped
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size
from onnx_exec.kernels.ops.generators import zero
from onnx_exec.kernels.ops.registry import op


def _per_axis(rank: int, axes: Array, settings: Iterable[Any], default: Any) -> list[Any]:
    """A setting for every axis, from those for the listed `axes`. None lists them all."""
    chosen, given = axis_indices(axes, rank), list(settings)
    if len(chosen) != len(given):
        raise ValueError(f"it has parameters for {len(given)} axes, but works on {len(chosen)}")
    by_axis = dict(zip(chosen, given, strict=True))
    return [by_axis.get(axis, default) for axis in range(rank)]


@op("Identity")
def identity(x: Any) -> Any:
    return x


@op("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return xp.from_sizes(x.shape[start:end])


@op("Size")
def size_of(x: Array) -> Array:
    return xp.from_sizes(x.size)


@op("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    target = as_shape(shape)
    if not allowzero:
        if 0 in target[x.ndim :]:
            raise ValueError(f"a 0 in shape {target} copies an axis that the input lacks")
        target = tuple(x.shape[axis] if size == 0 else size for axis, size in enumerate(target))
    return xp.reshape(x, reshaped(x.shape, target))


@op("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    cut = axis if axis == x.ndim else axis_index(axis, x.ndim)
    return x.reshape(sizes.product(x.shape[:cut]), sizes.product(x.shape[cut:]))


@op("Squeeze")
def squeeze(x: Array, axes: Array = None) -> Array:
    listed = () if axes is None else axis_indices(axes, x.ndim)
    return np.squeeze(x, listed or None)


@op("Unsqueeze")
def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(map(int, as_shape(axes))))


@op("Transpose")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return np.transpose(x, perm)


@op("Expand", 8)
def expand(x: Array, shape: Array) -> Array:
    return xp.broadcast_to(x, xp.broadcast_shapes(x.shape, as_shape(shape)))


@op("Tile", 6)
def tile(x: Array, repeats: Array) -> Array:
    pairs = list(zip(_per_axis(x.ndim, None, as_shape(repeats), 1), x.shape, strict=True))
    spaced = x.reshape([size for extent in x.shape for size in (1, extent)])
    copies = xp.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return xp.reshape(copies, [count * extent for count, extent in pairs])


@op("Concat")
def concat(*parts: Array, axis: int = 1) -> Array:
    return np.concatenate(parts, axis)


@op("Split")
def split_(
    x: Array, split: Array = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> tuple[Array, ...]:
    extent = x.shape[axis_index(axis, x.ndim)]
    lengths = () if split is None else as_shape(split)
    if not lengths and num_outputs:
        chunk = sizes.ceil_div(extent, num_outputs)
        lengths = (*[chunk] * (num_outputs - 1), extent - chunk * (num_outputs - 1))
    lengths = lengths or (extent // outputs,) * outputs
    # A size of which no value is known yet cannot be checked.
    surplus, *known = (sizes.hint(size) or 0 for size in (extent - sum(lengths), *lengths))
    if len(lengths) != outputs or surplus or min(known) < 0:
        raise ValueError(f"{extent} elements do not split into {outputs} parts of lengths {list(lengths)}")
    keys = (slice(sum(lengths[:n]), sum(lengths[: n + 1])) for n in range(outputs))
    return tuple(xp.index(x, tuple(_per_axis(x.ndim, axis, [key], slice(None)))) for key in keys)


@op("Slice")
def slice_(x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None) -> Array:
    starts, ends = as_shape(starts), as_shape(ends)
    axes = axis_indices(range(len(starts)) if axes is None else axes, x.ndim)
    steps = (1,) * len(starts) if steps is None else as_shape(steps)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("starts, ends, axes and steps differ in length")
    keys = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that element and Python none.
        too_early = step < 0 and start < -1 and start < -x.shape[axis]
        keys[axis] = slice(0 if too_early else start, end, int(step))
    return xp.index(x, (*keys, ...))


def _border_sources(extent: Size, before: Size, after: Size, mode: str) -> Array:
    """For each position of a padded axis, the position that it copies."""
    if extent == 0:
        raise ValueError(f"an empty axis cannot be padded in mode {mode!r}")
    position = xp.arange(before + extent + after) - xp.from_sizes(before)
    last = xp.from_sizes(extent - 1)
    if mode == "edge":
        return np.minimum(np.maximum(position, 0), last)
    if mode == "wrap":
        return position % (last + 1)
    return last - np.absolute(position % np.maximum(2 * last, 1) - last)


@op("Pad", 11)
def pad(x: Array, pads: Array, fill: Array = None, axes: Array = None, *, mode: str = "constant") -> Array:
    """Negative pads crop, and do so before a border is copied from what is left."""
    amounts = as_shape(pads)
    half = len(amounts) // 2
    pairs = _per_axis(x.ndim, axes, zip(amounts[:half], amounts[half:], strict=True), (0, 0))
    if mode == "constant":
        return xp.pad(x, pairs, zero(x.dtype) if fill is None or fill.size == 0 else fill)
    if mode not in ("edge", "reflect", "wrap"):
        raise ValueError(f"mode must be constant, edge, reflect or wrap, not {mode!r}")
    x = xp.pad(x, [(sizes.minimum(before, 0), sizes.minimum(after, 0)) for before, after in pairs])
    for axis, pair in enumerate(pairs):
        before, after = (sizes.maximum(amount, 0) for amount in pair)
        if not sizes.same(before + after, 0):
            x = xp.take(x, _border_sources(x.shape[axis], before, after, mode), axis)
    return x


@op("Pad", 2)
def pad_by_attributes(x: Array, *, pads: list[int], value: float = 0.0, mode: str = "constant") -> Array:
    return pad(x, pads, np.asarray(value, x.dtype), mode=mode)


@op("CenterCropPad", 18)
def center_crop_pad(x: Array, shape: Array, *, axes: list[int] | None = None) -> Array:
    pairs = []
    for extent, target in zip(x.shape, _per_axis(x.ndim, axes, as_shape(shape), None), strict=True):
        growth = 0 if target is None else target - extent
        before = growth // 2 if growth >= 0 else -(-growth // 2)
        pairs.append((before, growth - before))
    return xp.pad(x, pairs, zero(x.dtype))


def _blocks_lead(mode: str, blocksize: int) -> bool:
    """Whether the place within a block varies more slowly along the depth than the channel does."""
    if mode not in ("DCR", "CRD") or blocksize < 1:
        raise ValueError(f"mode must be DCR or CRD and blocksize positive, not {mode!r} and {blocksize}")
    return mode == "DCR"


@op("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    blocks_lead = _blocks_lead(mode, blocksize)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if blocks_lead:
        x = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    order = (0, 3, 5, 1, 2, 4) if _blocks_lead(mode, blocksize) else (0, 1, 3, 5, 2, 4)
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = x.reshape(batch, channels, rows, blocksize, columns, blocksize).transpose(order)
    return x.reshape(batch, channels * blocksize**2, rows, columns)
