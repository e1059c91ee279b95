"""Loops over time. When traced they unroll, unless the plan can repeat a run of its kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from onnx_exec.ir import primitives
from onnx_exec.ir.sizes import Size, Untraceable
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array

# Each step is traced by itself, and a count that changes between calls is traced again each time.
MAX_UNROLLED_STEPS = 128
MAX_CHANGING_STEPS = 8
# From one element of each sequence, and then the states, to the next states.
Step = Callable[..., Sequence[Array]]
_may_repeat = ContextVar("may_repeat", default=False)


@contextmanager
def repeating(allowed: bool) -> Iterator[None]:
    token = _may_repeat.set(allowed)
    try:
        yield
    finally:
        _may_repeat.reset(token)


def time_steps(count: Size, *operands: Any) -> range:
    """The steps of a recurrence on these operands, unless there are too many to unroll."""
    most = MAX_CHANGING_STEPS if xp.is_traced(count) else MAX_UNROLLED_STEPS
    if xp.is_traced(*operands) and count > most:
        raise Untraceable(f"it recurs over more than {most} steps")
    return range(count)


def recur(step: Step, sequences: Sequence[Array], states: Sequence[Array], *read: Any) -> tuple[Array, ...]:
    """The first state after each step, and then the last states. They all have one shape and type.

    `read` is whatever else `step` reads.
    """
    count, first = sequences[0].shape[0], states[0]
    if _may_repeat.get() and xp.is_traced(sequences, states, read) and count > 1:
        loop = primitives.Repeat(count)
        before: Array = primitives.previous(primitives.lift(np.concatenate(states, -1)), loop)
        elements = (primitives.element_at_turn(primitives.lift(x), loop) for x in sequences)
        after = step(*elements, *np.split(before, len(states), -1))
        history: Array = primitives.recur(primitives.lift(np.concatenate(after, -1)), before)
        histories = np.split(history, len(states), -1)
        return histories[0][1:], *(history[-1] for history in histories)
    outputs = []
    for n in time_steps(count, sequences, states, read):
        states = step(*(x[n] for x in sequences), *states)
        outputs.append(states[0])
    return np.stack(outputs) if outputs else xp.full([0, *first.shape], 0, first.dtype), *states
