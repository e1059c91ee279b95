"""If, Loop, Scan and SequenceMap. Tracing follows one branch, and unrolls a short loop."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.tensor import Tensor
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import Subgraph, op

MAX_UNROLLED = 32
# A loop over constants may never end, and loading a model must.
MAX_FOLDED = 1024


def _check_length(body: Subgraph, iteration: int, values: Any) -> None:
    if iteration >= MAX_UNROLLED and xp.is_traced(values):
        raise xp.Untraceable(f"it has more than {MAX_UNROLLED} iterations")
    if iteration >= MAX_FOLDED and body.ahead_of_time:
        raise xp.Untraceable(f"it has more than {MAX_FOLDED} iterations")


def _stand_in(dtype: np.dtype, shape: Sequence[Any]) -> Tensor:
    return Tensor("input", [], dtype, shape)


def _empty_stack(example: Any) -> Array:
    shape = [0 if isinstance(size, str | None) else size for size in example.shape or ()]
    return xp.full([0, *shape], 0, example.dtype or dtypes.FLOAT32)


def _stacked(steps: list[list[Array]], body: Subgraph, inputs: list[Any], first: int) -> list[Array]:
    """The body's outputs from `first` on, over all steps. With none, tracing `inputs` gives their types."""
    if steps:
        return [np.stack(column) for column in zip(*steps)]
    examples: Sequence[Any]
    try:
        examples = body(*inputs)
    except xp.Untraceable:
        examples = body.graph.outputs
    return [_empty_stack(example) for example in examples[first:]]


@op("If")
def if_(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if condition.item() else else_branch())


@op("Loop")
def loop(limit: Array = None, condition: Array = None, *state: Any, body: Subgraph) -> tuple[Any, ...]:
    trips = None if limit is None else limit.item()
    # The standard makes a loop with a trip count and no condition a plain `for`.
    counted = condition is None and trips is not None
    condition = np.asarray(True) if condition is None else condition
    carried, steps = list(state), list[list[Array]]()
    for iteration in count():
        if (trips is not None and iteration >= trips) or not (counted or condition.item()):
            break
        _check_length(body, iteration, [carried, steps[-1:]])
        condition, *results = body(np.asarray(iteration, np.int64), condition, *carried)
        carried = results[: len(state)]
        steps.append(results[len(state) :])
    if len(body.graph.outputs) == 1 + len(state):
        return tuple(carried)
    inputs = [_stand_in(dtypes.INT64, ()), condition, *state]
    return *carried, *_stacked(steps, body, inputs, 1 + len(state))


def _directed(x: Array, backward: int) -> Array:
    return x[::-1] if backward else x


@op("Scan", 9)
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}, but there are {len(inputs)} inputs")
    carried, zeros = list(inputs[:-num_scan_inputs]), [0] * num_scan_inputs
    ways = zip(inputs[len(carried) :], scan_input_axes or zeros, scan_input_directions or zeros, strict=True)
    scanned = [_directed(np.moveaxis(x, axis, 0), backward) for x, axis, backward in ways]
    length = scanned[0].shape[0]
    if any(x.shape[0] != length for x in scanned):
        raise ValueError("the scan inputs differ in length")
    steps: list[list[Array]] = []
    # Asked first, so that a long symbolic length is not pinned.
    _check_length(body, length - 1, inputs)
    for iteration in range(length):
        _check_length(body, iteration, [carried, steps[-1:]])
        results = body(*carried, *(x[iteration, ...] for x in scanned))
        steps.append(results[len(carried) :])
        carried = results[: len(carried)]
    stand_ins = [_stand_in(x.dtype, x.shape[1:]) for x in scanned]
    stacks = _stacked(steps, body, [*carried, *stand_ins], len(carried))
    zeros = [0] * len(stacks)
    ways = zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return *carried, *(np.moveaxis(_directed(y, backward), 0, axis) for y, axis, backward in ways)


@op("Scan", 8)
def batched_scan(
    lengths: Array, *inputs: Array, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Array, ...]:
    """Every input has a batch axis first, and the outputs of short sequences are padded with zeros."""
    batch, longest = inputs[-1].shape[:2]
    states, rows = len(inputs) - num_scan_inputs, []
    for row, length in enumerate([longest] * batch if lengths is None else lengths.tolist()):
        own = [*(x[row, ...] for x in inputs[:states]), *(x[row, :length] for x in inputs[states:])]
        results = scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        padded = [xp.pad(y, [(0, longest - length), *[(0, 0)] * (y.ndim - 1)]) for y in results[states:]]
        rows.append([*results[:states], *padded])
    return tuple(np.stack(column) for column in zip(*rows))


@op("SequenceMap", 17)
def sequence_map(sequence: list[Array], *others: Any, body: Subgraph) -> tuple[list[Array], ...]:
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    if any(len(column) != len(sequence) for column in columns):
        raise ValueError("the sequences differ in length")
    steps = [body(*row) for row in zip(sequence, *columns)]
    return tuple([step[n] for step in steps] for n in range(len(body.graph.outputs)))
