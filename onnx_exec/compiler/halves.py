"""Proves that the two halves of a batch never meet, by rewriting each primitive for one half."""

import copy
import math
from collections.abc import Sequence

import numpy as np

from onnx_exec.ir.tensor import Tensor, ancestry


class _Entangled(Exception):
    """The halves meet, or may."""


def halve(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]] | None:
    """Inputs and outputs with half the first axis, if those serve either half. All sizes must be numbers."""
    # For each tensor that comes from the inputs: its half, and the axis that was halved.
    halves: dict[int, tuple[Tensor, int]] = {}
    try:
        halves.update({id(x): (_halved(x, 0, ()), 0) for x in inputs})
        for x in ancestry(outputs):
            axes = [halves[id(arg)][1] if id(arg) in halves else None for arg in x.args]
            if any(axis is not None for axis in axes):
                axis, wanted = _follow(x, axes)
                args = [
                    halves[id(arg)][0] if own is not None else _either_half(arg, at)
                    for arg, own, at in zip(x.args, axes, wanted, strict=True)
                ]
                if any(own not in (None, at) for own, at in zip(axes, wanted)):
                    raise _Entangled
                halves[id(x)] = _halved(x, axis, args), axis
    except _Entangled:
        return None
    if not all(id(x) in halves and halves[id(x)][1] == 0 for x in outputs):
        return None
    return [halves[id(x)][0] for x in inputs], [halves[id(x)][0] for x in outputs]


def _halved(x: Tensor, axis: int, args: Sequence[Tensor]) -> Tensor:
    if axis >= x.ndim or x.shape[axis] % 2 or 0 in x.shape:
        raise _Entangled
    half = copy.copy(x)
    half.args, half.shape = tuple(args), (*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :])
    return half


def _follow(x: Tensor, axes: list[int | None]) -> tuple[int, list[int | None]]:
    """The halved axis of `x`, and that of each operand, which is None if both halves need all of it."""
    n, axis = next((n, axis) for n, axis in enumerate(axes) if axis is not None)
    source, attrs = x.args[n], x.attrs
    only_first: list[int | None] = [axis, *[None] * (len(axes) - 1)]
    if x.op in ("elementwise", "broadcast") or (x.op == "matmul" and axis < source.ndim - 2):
        from_end = source.ndim - axis
        return x.ndim - from_end, [_aligned(arg, from_end) for arg in x.args]
    if x.op == "matmul" and n == 0 and axis == source.ndim - 2:
        return x.ndim - 2, only_first
    if x.op == "transpose":
        return attrs["axes"].index(axis), only_first
    if x.op == "reshape":
        before = math.prod(source.shape[:axis])
        starts = (at for at, extent in enumerate(x.shape) if math.prod(x.shape[:at]) == before and extent > 1)
        return next(starts, x.ndim), only_first
    if x.op == "concat" and attrs["axis"] != axis:
        return axis, [axis] * len(axes)
    if n == 0 and _keeps_axis(x, axis):
        return axis, only_first
    raise _Entangled


def _keeps_axis(x: Tensor, axis: int) -> bool:
    """Whether each index along the axis is computed from the same index of the first operand."""
    if axis >= x.ndim or x.shape[axis] != x.args[0].shape[axis]:
        return False
    if x.op == "slice":
        return x.attrs["steps"][axis] == 1
    if x.op == "gather":
        return axis < x.attrs["axis"]
    if x.op == "scan":
        return axis != x.attrs["axis"]
    return x.op in ("pad", "reduce") or (x.op in ("conv", "pool") and axis == 0)


def _aligned(x: Tensor, from_end: int) -> int | None:
    return x.ndim - from_end if from_end <= x.ndim and x.shape[-from_end] != 1 else None


def _either_half(x: Tensor, axis: int | None) -> Tensor:
    """Of a tensor that does not come from the inputs. Its halves must be alike."""
    if axis is None:
        return x
    if x.op in ("broadcast", "elementwise"):
        return _halved(x, axis, [_either_half(arg, _aligned(arg, x.ndim - axis)) for arg in x.args])
    if x.op != "const":
        raise _Entangled
    half = _halved(x, axis, ())
    first, second = np.split(x.attrs["array"], 2, axis)
    if first.tobytes() != second.tobytes():
        raise _Entangled
    half.attrs = {"array": first}
    return half
