"""Operators that reshape, cut, join, pad and index."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from onnx_exec.ir.graph import Value
from onnx_exec.webnn import checks
from onnx_exec.webnn.checks import ANY, INDICES, dtype, shape
from onnx_exec.webnn.registry import operator
from onnx_exec.webnn.tracing import TracingBuilder


def _one_per_axis(name: str, given: Any, x: Value, least: int = 0) -> list[int]:
    return checks.integers(name, given, len(shape(x)), least)


@operator(ANY)
def reshape(build: TracingBuilder, input: Value, new_shape: Sequence[int]) -> Value:
    sizes = checks.dimensions("new_shape", new_shape)
    if math.prod(sizes) != math.prod(shape(input)):
        raise ValueError(
            f"the input's shape {list(shape(input))} and {sizes} differ in their number of elements"
        )
    return build.reshape(input, sizes)


@operator(ANY)
def transpose(build: TracingBuilder, input: Value, *, permutation: Sequence[int] | None = None) -> Value:
    """By default the axes are reversed."""
    perm = checks.axes(permutation, input, "permutation")
    return build.transpose(
        input, perm[::-1] if permutation is None else _one_per_axis("permutation", perm, input)
    )


@operator(ANY)
def expand(build: TracingBuilder, input: Value, new_shape: Sequence[int]) -> Value:
    sizes = checks.dimensions("new_shape", new_shape)
    checks.broadcasts("input", input, sizes)
    return build("Expand", input, sizes)


@operator(ANY)
def tile(build: TracingBuilder, input: Value, repetitions: Sequence[int]) -> Value:
    counts = _one_per_axis("repetitions", repetitions, input, least=1)
    checks.dimensions("the output's shape", [size * count for size, count in zip(shape(input), counts)])
    return build("Tile", input, counts) if counts else input


@operator(ANY)
def reverse(build: TracingBuilder, input: Value, *, axes: Sequence[int] | None = None) -> Value:
    return build.flip(input, checks.axes(axes, input))


@operator(ANY)
def concat(build: TracingBuilder, inputs: list[Value], axis: int) -> Value:
    axis, first = checks.axis(axis, inputs[0]), shape(inputs[0])
    for index, x in enumerate(inputs):
        own = checks.ranked(f"inputs[{index}]", x, len(first))[axis]
        checks.shaped(f"inputs[{index}]", x, [*first[:axis], own, *first[axis + 1 :]])
    return build("Concat", *inputs, axis=axis)


@operator(ANY)
def split(build: TracingBuilder, input: Value, splits: Any, *, axis: int = 0) -> list[Value]:
    """`splits` is a number of equal parts, or a list of sizes."""
    axis = checks.axis(axis, input)
    whole = shape(input)[axis]
    if isinstance(splits, Integral):
        count = checks.integer("splits", splits, 1, whole)
        sizes = [whole // count] * count
    else:
        sizes = checks.integers("splits", splits, least=1)
    if sum(sizes) != whole:
        raise ValueError(f"splits is {splits!r}, which does not divide axis {axis} of size {whole}")
    return build.node("Split", [input, sizes], len(sizes), axis=axis)


@operator(ANY, "slice")
def cut(
    build: TracingBuilder,
    input: Value,
    starts: Sequence[int],
    sizes: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
) -> Value:
    """`sizes` count the input's elements, before any stride."""
    starts, sizes = _one_per_axis("starts", starts, input), _one_per_axis("sizes", sizes, input, least=1)
    steps = None if strides is None else _one_per_axis("strides", strides, input, least=1)
    ends = [start + size for start, size in zip(starts, sizes)]
    if any(end > whole for end, whole in zip(ends, shape(input))):
        raise ValueError(f"the slice ends at {ends}, outside the input's shape {list(shape(input))}")
    return build("Slice", input, starts, ends, range(len(ends)), steps) if ends else input


@operator(ANY)
def pad(
    build: TracingBuilder,
    input: Value,
    beginning_padding: Sequence[int],
    ending_padding: Sequence[int],
    *,
    mode: str = "constant",
    value: Any = 0,
) -> Value:
    """The mode "reflection" mirrors about the edge element, and "symmetric" repeats it."""
    before = _one_per_axis("beginning_padding", beginning_padding, input)
    after = _one_per_axis("ending_padding", ending_padding, input)
    checks.dimensions("the output's shape", [sum(parts) for parts in zip(before, shape(input), after)])
    if checks.choice("mode", mode, ("constant", "edge", "reflection", "symmetric")) not in (
        "constant",
        "edge",
    ):
        for axis, size in enumerate(shape(input)):
            most = size if mode == "symmetric" else size - 1
            checks.integer(f"the {mode} padding of axis {axis}", max(before[axis], after[axis]), 0, most)
    if mode == "symmetric" or not before:
        return build.pad_symmetric(input, before, after)
    fill = checks.number("value", value, dtype(input)) if mode == "constant" else None
    return build("Pad", input, before + after, fill, mode="reflect" if mode == "reflection" else mode)


@operator(ANY)
def triangular(build: TracingBuilder, input: Value, *, upper: bool = True, diagonal: int = 0) -> Value:
    checks.ranked("input", input, 2, or_more=True)
    return build("Trilu", input, checks.integer("diagonal", diagonal, -(2**31)), upper=bool(upper))


def _clamped(build: TracingBuilder, indices: Value, sizes: Any) -> Value:
    """Indices held within [-size, size), as the specification asks. `sizes` broadcasts to them."""
    extent = np.array(sizes, np.int64)
    return build("Min", build("Max", build.cast(indices, np.int64), -extent), extent - 1)


def _element_indices(build: TracingBuilder, x: Value, indices: Value, axis: int) -> Value:
    own = checks.ranked("indices", indices, len(shape(x)))[axis]
    checks.shaped("indices", indices, [*shape(x)[:axis], own, *shape(x)[axis + 1 :]])
    return _clamped(build, indices, shape(x)[axis])


def _coordinates(build: TracingBuilder, x: Value, indices: Value) -> Value:
    depth = checks.ranked("indices", indices, 1, or_more=True)[-1]
    checks.integer("the last dimension of indices", depth, 1, len(checks.ranked("input", x, 1, or_more=True)))
    return _clamped(build, indices, shape(x)[:depth])


@operator(ANY, indices=INDICES)
def gather(build: TracingBuilder, input: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = checks.axis(axis, input)
    return build("Gather", input, _clamped(build, indices, shape(input)[axis]), axis=axis)


@operator(ANY, indices=INDICES)
def gather_elements(build: TracingBuilder, input: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = checks.axis(axis, input)
    return build("GatherElements", input, _element_indices(build, input, indices, axis), axis=axis)


@operator(ANY, indices=INDICES)
def gather_nd(build: TracingBuilder, input: Value, indices: Value) -> Value:
    return build("GatherND", input, _coordinates(build, input, indices))


@operator(ANY, indices=INDICES)
def scatter_elements(
    build: TracingBuilder, input: Value, indices: Value, updates: Value, *, axis: int = 0
) -> Value:
    axis = checks.axis(axis, input)
    checks.shaped("updates", updates, shape(indices))
    return build("ScatterElements", input, _element_indices(build, input, indices, axis), updates, axis=axis)


@operator(ANY, indices=INDICES)
def scatter_nd(build: TracingBuilder, input: Value, indices: Value, updates: Value) -> Value:
    coordinates = _coordinates(build, input, indices)
    *count, depth = shape(indices)
    checks.shaped("updates", updates, [*count, *shape(input)[depth:]])
    return build("ScatterND", input, coordinates, updates)
