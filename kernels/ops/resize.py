"""Resize and Upsample, one axis at a time. Coordinates are float32 tensors, so image sizes stay symbolic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.shapes import axis_indices
from onnx_exec.ir.sizes import hint, same
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.windows import along

# A coordinate that float32 rounding has moved off a tie still counts as one, as in onnxruntime.
HALF = 0.5 + 1e-6
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - HALF),
    "round_prefer_ceil": lambda x: np.floor(x + HALF),
    "floor": np.floor,
    "ceil": np.ceil,
}
# The coordinate modes and roundings under which nearest upscaling by a whole number repeats each element.
REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (mode, rounding)
        for mode in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
# How far each filter reaches to either side.
SUPPORTS = {"linear": 1, "cubic": 2}
CROPPING = "tf_crop_and_resize"


@dataclass(frozen=True)
class Axis:
    """One axis, from `old` elements to `new`. Without a stated `scale`, it is their ratio."""

    index: int
    old: Size
    new: Size
    scale: float | None
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def whole_factor(self) -> int | None:
        """The scale, if it is a whole number whatever the symbolic sizes are."""
        factor = self.scale or (hint(self.new) or 0) // (hint(self.old) or 1) or 1
        exact = factor == int(factor) and same(self.new, self.old * int(factor))
        return int(factor) if exact and self.region == (0.0, 1.0) else None

    def coordinates(self, mode: str) -> Array:
        """Where in the input each element of the output lies."""
        at = xp.arange(self.new, np.float32)
        old, new = xp.from_sizes(self.old, np.float32), xp.from_sizes(self.new, np.float32)
        scale = new / old if self.scale is None else np.float32(self.scale)
        match mode:
            case "half_pixel":
                return (at + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (old * scale)) + (at + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return np.where(new > 1, (at + 0.5) / scale - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "asymmetric":
                return at / scale
            case "align_corners":
                return at * (old - 1) / np.maximum(new - 1, 1)
            case "tf_crop_and_resize":
                start, end = self.region
                spread = start * (old - 1) + at * (end - start) * (old - 1) / np.maximum(new - 1, 1)
                return np.where(new > 1, spread, 0.5 * (start + end) * (old - 1))
        raise ValueError(f"{mode!r} is not a coordinate_transformation_mode")

    def take(self, x: Array, positions: Array) -> Array:
        """The elements at whole-numbered positions, where those outside count as the edge."""
        last = xp.from_sizes(self.old - 1, np.int32)
        return xp.take(x, np.minimum(np.maximum(positions.astype(np.int32), 0), last), self.index)

    def contains(self, positions: Array) -> Array:
        return (positions >= 0) & (positions <= xp.from_sizes(self.old - 1, np.float32))


def _scaled_size(size: Size, scale: float) -> Size:
    """The floor of the float32 product, which stays symbolic wherever a fraction gives the same."""
    if not 0 < scale < math.inf:
        raise ValueError(f"scales must be positive, not {scale}")
    ratio = Fraction(scale).limit_denominator(256)
    multiple = size * ratio.numerator
    if np.float32(ratio) != np.float32(scale) or (ratio > scale and multiple % ratio.denominator == 0):
        return int(np.float32(int(size)) * np.float32(scale))
    return multiple // ratio.denominator


def _targets(
    old: Sequence[Size], scales: Sequence[float], sizes: Sequence[Size], policy: str
) -> list[tuple[Size, float | None]]:
    """The new size and the stated scale of each axis."""
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(old):
        raise ValueError(f"it needs either scales or sizes for {len(old)} axes, not {scales} and {sizes}")
    if scales:
        return [(_scaled_size(size, scale), scale) for size, scale in zip(old, scales)]
    if policy == "stretch":
        return [(size, None) for size in sizes]
    if policy not in ("not_larger", "not_smaller"):
        raise ValueError(f"{policy!r} is not a keep_aspect_ratio_policy")
    scale = (min if policy == "not_larger" else max)(int(new) / int(size) for new, size in zip(sizes, old))
    return [(int(int(size) * scale + 0.5), scale) for size in old]


def cubic_near(distance: Array, a: float) -> Array:
    """The cubic filter's weight at a distance of up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Array, a: float) -> Array:
    """Its weight at a distance of 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def _filter(mode: str, distance: Array, a: float) -> Array:
    if mode == "linear":
        return np.maximum(1 - distance, 0)
    return np.where(distance <= 1, cubic_near(distance, a), np.where(distance < 2, cubic_far(distance, a), 0))


def _interpolate(
    x: Array,
    axis: Axis,
    coordinates: Array,
    mode: str,
    *,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
) -> Array:
    # An empty result may come of any tiny scale, whose filter would have no end.
    shrink = min(axis.scale or int(axis.new) / int(axis.old), 1) if antialias and axis.new else 1
    reach = math.ceil(SUPPORTS[mode] / shrink)
    taps = [np.floor(coordinates) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_filter(mode, abs(tap - coordinates) * shrink, cubic_coeff_a) for tap in taps]
    if exclude_outside:
        weights = [np.where(axis.contains(tap), weight, 0) for tap, weight in zip(taps, weights)]
    if exclude_outside or antialias:
        total = sum(weights[1:], weights[0])
        weights = [weight / total for weight in weights]
    terms = (axis.take(x, tap) * along(weight, axis.index, x.ndim) for tap, weight in zip(taps, weights))
    return sum(terms, next(terms))


def _restored(y: Array, dtype: np.dtype) -> Array:
    if dtypes.is_integer(dtype) and y.dtype != dtype:
        y = np.clip(np.rint(y), dtypes.extreme(dtype, False), dtypes.extreme(dtype, True))
    return y.astype(dtype, copy=False)


@op("Resize", 11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
    **filtering: Any,
) -> Array:
    if mode not in ("nearest", *SUPPORTS) or nearest_mode not in ROUNDINGS:
        raise ValueError(f"mode {mode!r} with nearest_mode {nearest_mode!r} is not a way to resize")
    indices, transform = axis_indices(axes or None, x.ndim), coordinate_transformation_mode
    scales, sizes = ([] if given is None or given.size == 0 else given.tolist() for given in (scales, sizes))
    targets = _targets([x.shape[n] for n in indices], scales, sizes, keep_aspect_ratio_policy)
    regions = [(0.0, 1.0)] * len(indices)
    if transform == CROPPING and roi is not None and roi.size:
        regions = list(zip(*roi.reshape(2, len(indices)).tolist()))
    resized = [Axis(n, x.shape[n], *target, region) for n, target, region in zip(indices, targets, regions)]

    y, inside = x, []
    for axis in resized:
        if axis.whole_factor == 1:
            continue
        if mode == "nearest" and axis.whole_factor and (transform, nearest_mode) in REPEATING:
            y = np.repeat(y, axis.whole_factor, axis.index)
            continue
        coordinates = axis.coordinates(transform)
        if mode == "nearest":
            y = axis.take(y, ROUNDINGS[nearest_mode](coordinates))
        else:
            y = y.astype(np.promote_types(y.dtype, np.float32), copy=False)
            y = _interpolate(y, axis, coordinates, mode, **filtering)
        if transform == CROPPING:
            inside.append(along(axis.contains(coordinates), axis.index, x.ndim))
    for mask in inside:
        y = np.where(mask, y, np.asarray(extrapolation_value).astype(y.dtype))
    return _restored(y, x.dtype)


@op("Resize", 10)
@op("Upsample", 9)
def resize_by_scales(x: Array, scales: Array, *, mode: str = "nearest") -> Array:
    """Nearest rounds down where an axis grows, and up where it shrinks."""
    factors = np.array(scales.tolist(), np.float32)
    legacy: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        return resize(x, None, factors, **legacy)
    shrunk = resize(x, None, np.minimum(factors, 1), nearest_mode="ceil", **legacy)
    return resize(shrunk, None, np.maximum(factors, 1), nearest_mode="floor", **legacy)


@op("Upsample", 7)
def upsample_by_attribute(x: Array, *, scales: Sequence[float], mode: str = "nearest") -> Array:
    return resize_by_scales(x, np.array(scales), mode=mode)
