"""Sequences, which are lists that no operator changes in place, and optionals, which are None when empty."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from onnx_exec.ir.shapes import axis_index
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op


def _position(position: Array, length: int, past_end: bool = False) -> int:
    index = int(position.item())
    if not -length <= index < length + past_end:
        raise IndexError(f"position {index} is outside a sequence of {length}")
    return index + length if index < 0 else index


@op("SequenceEmpty", 11)
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@op("SequenceConstruct", 11)
def sequence_construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@op("SequenceLength", 11)
def sequence_length(sequence: list[Array]) -> Array:
    return np.asarray(len(sequence), np.int64)


@op("SequenceAt", 11)
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, len(sequence))]


@op("SequenceInsert", 11)
def sequence_insert(sequence: list[Array], tensor: Array, position: Array = None) -> list[Array]:
    at = len(sequence) if position is None else _position(position, len(sequence), past_end=True)
    return [*sequence[:at], tensor, *sequence[at:]]


@op("SequenceErase", 11)
def sequence_erase(sequence: list[Array], position: Array = None) -> list[Array]:
    at = _position(np.asarray(-1) if position is None else position, len(sequence))
    return [*sequence[:at], *sequence[at + 1 :]]


@op("SplitToSequence", 11)
def split_to_sequence(x: Array, split: Array = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    axis = axis_index(axis, x.ndim)
    extent = x.shape[axis]
    if split is not None and split.ndim:
        lengths = split.tolist()
        if sum(lengths) != extent or any(length < 0 for length in lengths):
            raise ValueError(f"parts of {lengths} do not make up {extent} elements")
        cuts = [0, *accumulate(lengths)]
    else:
        step = 1 if split is None else split.item()
        if step < 1:
            raise ValueError(f"split must be positive, not {step}")
        cuts = [*range(0, extent, step), extent]
    parts = [xp.index(x, (*[slice(None)] * axis, slice(*ends))) for ends in pairwise(cuts)]
    return parts if keepdims or split is not None else [np.squeeze(part, axis) for part in parts]


@op("ConcatFromSequence", 11)
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@op("Optional", 15)
def optional(element: Any = None, *, type: Any = None) -> Any:
    return element


@op("OptionalHasElement", 15)
def optional_has_element(element: Any = None) -> Array:
    return np.asarray(element is not None)


@op("OptionalGetElement", 15)
def optional_get_element(element: Any) -> Any:
    if element is None:
        raise ValueError("the optional is empty")
    return element
