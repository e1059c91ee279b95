"""Seeded inputs, for when a model is to be timed or checked and no real ones are at hand."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_exec.converters.onnx_values import type_name
from onnx_exec.errors import InputError, LimitError
from onnx_exec.feeds import named_sizes
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Dim, Graph, Value

# What a size is taken to be where the model leaves it open. The first axis is a batch of one.
OPEN_IMAGE_SIDE = 224
OPEN_LENGTH = 32
MAX_SAMPLE_ELEMENTS = 1 << 30

# From an input's name to its shape, or from the name of a size to its value.
Shapes = Mapping[str, Sequence[int] | int]


def sample_inputs(
    graph: Graph, shapes: Shapes | None = None, given: Mapping[str, Any] | None = None, seed: int = 0
) -> dict[str, Any]:
    """`given`, and generated values for the other inputs that the graph needs.

    Floats are standard normal. Integers and booleans are 0 or 1 and start with 1, which makes them
    valid as indices, counts and masks.
    """
    feeds = dict(given or {})
    known, sizes = resolve_shapes(graph, shapes or {}, feeds)
    random = np.random.default_rng(seed)
    for value in graph.inputs:
        if value.name in feeds or value in graph.defaults or value.containers[:1] == ("optional",):
            continue
        if value.containers or value.dtype is None:
            raise InputError(
                f"Input {value.name!r} is {type_name(value)}, which cannot be made up. Supply it."
            )
        if value not in known and value.shape is None:
            raise InputError(
                f"Input {value.name!r} has no declared shape. Give one, as {value.name}=1,3,224,224."
            )
        shape = known[value] if value in known else _choose(value.shape or (), sizes)
        if math.prod(shape) > MAX_SAMPLE_ELEMENTS:
            raise LimitError(
                f"Input {value.name!r} of shape {list(shape)} is past the {MAX_SAMPLE_ELEMENTS:,} elements "
                "that are generated. Give a smaller shape, or supply the input."
            )
        feeds[value.name] = _generate(value.dtype, shape, random)
    return feeds


def resolve_shapes(
    graph: Graph, shapes: Shapes, feeds: Mapping[str, Any]
) -> tuple[dict[Value, tuple[int, ...]], dict[str, int]]:
    """The inputs whose shapes are settled, and the named sizes that are."""
    inputs = {value.name: value for value in graph.inputs}
    size_names = {size for value in graph.inputs for size in value.shape or () if isinstance(size, str)}
    known, sizes = {}, {}
    for name, shape in shapes.items():
        numbers = tuple(np.ravel(shape).tolist())
        if name in inputs:
            known[inputs[name]] = numbers
        elif name in size_names and len(numbers) == 1:
            sizes[name] = numbers[0]
        else:
            raise InputError(
                f"A shape was given for {name!r}, but the model's inputs are {list(inputs)}, and its named "
                f"sizes, which take one number each, are {sorted(size_names)}."
            )
    known.update(
        {v: np.shape(feeds[name]) for name, v in inputs.items() if name in feeds and not v.containers}
    )
    return known, {**sizes, **named_sizes(known)}


def with_sizes(value: Value, sizes: Mapping[str, int]) -> tuple[Dim, ...] | None:
    """The declared shape, with numbers for those of its named sizes that are known."""
    return value.shape and tuple(sizes.get(n, n) if isinstance(n, str) else n for n in value.shape)


def _choose(declared: Sequence[Dim], sizes: dict[str, int]) -> tuple[int, ...]:
    shape = []
    for axis, size in enumerate(declared):
        guess = 1 if axis == 0 else OPEN_IMAGE_SIDE if len(declared) == 4 else OPEN_LENGTH
        if isinstance(size, str):
            size = sizes.setdefault(size, guess)
        shape.append(size if isinstance(size, int) else guess)
    return tuple(shape)


def _generate(dtype: np.dtype, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if dtypes.is_float(dtype) or dtype.kind == "c":
        return random.standard_normal(shape, np.float32).astype(dtype, copy=False)
    bits = random.integers(2, size=shape, dtype=np.int8)
    bits.flat[:1] = 1
    return (bits.astype(str) if dtype == dtypes.STRING else bits).astype(dtype)
