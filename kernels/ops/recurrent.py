"""RNN, GRU and LSTM. The input is projected for all steps at once."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.arrays.recurrence import recur
from onnx_exec.kernels.ops.registry import OPERATORS, op

BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# The activations that are operators too, by their names in lower case.
STANDARD_ACTIVATIONS = {
    name.lower(): name
    for name in (
        "Relu",
        "Tanh",
        "Sigmoid",
        "LeakyRelu",
        "ThresholdedRelu",
        "HardSigmoid",
        "Elu",
        "Softsign",
        "Softplus",
        "Selu",
        "HardSwish",
    )
}
Activation = Callable[[Array], Array]
# From one step's projected input and the states to the next states, of which the first is the output.
Cell = Callable[..., tuple[Array, ...]]


def _affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


def _scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * np.tanh(beta * x)


def named_activation(name: str, **supplies: list[float]) -> Activation:
    """The activation of this name, which uses up the first of each list of parameters that it takes."""
    function: Any = {"affine": _affine, "scaledtanh": _scaled_tanh}.get(name.lower())
    if name.lower() in STANDARD_ACTIVATIONS:
        function = OPERATORS["", STANDARD_ACTIVATIONS[name.lower()]][0].function
    if function is None:
        raise ValueError(f"{name!r} is not an activation that this operator takes")
    taken = inspect.signature(function).parameters
    return partial(
        function, **{key: values.pop(0) for key, values in supplies.items() if values and key in taken}
    )


def _clipped(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(np.clip(x, -limit, limit))


def _scan(
    cell: Cell, projected: Array, states: Sequence[Array], lengths: Array | None, order: slice, *read: Any
) -> tuple[Array, ...]:
    """One direction's outputs in time order, then its last states. A finished sequence gives zeros."""
    if lengths is None:
        outputs, *states = recur(cell, [projected[order]], states, read)
        return outputs[order], *states

    def until_finished(x: Array, running: Array, *states: Array) -> list[Array]:
        return [np.where(running, new, old) for new, old in zip(cell(x, *states), states)]

    running = xp.reshape(xp.arange(projected.shape[0]), [-1, 1, 1]) < lengths[:, None]
    outputs, *states = recur(until_finished, [projected[order], running[order]], states, read)
    return np.where(running, outputs[order], 0), *states


def _recur(
    make_cell: Callable[..., Cell],
    default_activations: Sequence[str],
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    initial: Sequence[Array | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    """Run `make_cell(direction index, *activations)` in each direction. `bias` joins the projected input."""
    if len(BACKWARDS.get(direction, ())) != w.shape[0]:
        raise ValueError(f"direction {direction!r} does not fit weights of shape {w.shape}")
    if hidden_size not in (None, r.shape[2]):
        raise ValueError(f"hidden_size {hidden_size} contradicts recurrence weights of shape {r.shape}")
    if layout:
        x, *initial = (None if tensor is None else np.swapaxes(tensor, 0, 1) for tensor in (x, *initial))
    supplies = {"alpha": list(activation_alpha), "beta": list(activation_beta)}
    names = activations or [*default_activations] * w.shape[0]
    functions = [named_activation(name, **supplies) for name in names]
    zeros = xp.full([x.shape[1], r.shape[2]], 0, x.dtype)

    results = []
    for n, backwards in enumerate(BACKWARDS[direction]):
        own = functions[n * len(default_activations) :][: len(default_activations)]
        # The LSTM's third activation reads the cell state, which is not clipped.
        cell = make_cell(n, *(_clipped(function, clip) for function in own[:2]), *own[2:])
        projected = xp.matmul(x, w[n].T) if bias is None else xp.matmul(x, w[n].T) + bias[n]
        states = [zeros if state is None else state[n] for state in initial]
        results.append(_scan(cell, projected, states, lengths, slice(None, None, -1 if backwards else 1), r))
    sequences, *finals = zip(*results)
    y = np.stack(sequences, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(np.stack(final, layout) for final in finals)


def _joined_bias(bias: Array | None) -> Array | None:
    """The sum of the input's bias and the recurrence's."""
    return None if bias is None else np.add(*np.split(bias, 2, 1))


@op("RNN", widen=True)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    def make_cell(n: int, squash: Activation) -> Cell:
        recurrence = r[n].T
        return lambda projected, h: (squash(projected + xp.matmul(h, recurrence)),)

    return _recur(make_cell, ["Tanh"], x, w, r, _joined_bias(bias), lengths, [initial_h], **attributes)


@op("GRU", widen=True)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    gated = 2 * r.shape[2]
    input_bias, state_bias = np.split(
        np.zeros((r.shape[0], 3 * gated), x.dtype) if bias is None else bias, 2, 1
    )

    def make_cell(n: int, gate: Activation, squash: Activation) -> Cell:
        gate_weights, gate_bias = r[n, :gated].T, state_bias[n, :gated]
        new_weights, new_bias = r[n, gated:].T, state_bias[n, gated:]

        def cell(projected: Array, h: Array) -> tuple[Array, ...]:
            update, reset = np.split(
                gate(projected[:, :gated] + xp.matmul(h, gate_weights) + gate_bias), 2, 1
            )
            if linear_before_reset:
                recalled = reset * (xp.matmul(h, new_weights) + new_bias)
            else:
                recalled = xp.matmul(reset * h, new_weights) + new_bias
            return ((1 - update) * squash(projected[:, gated:] + recalled) + update * h,)

        return cell

    return _recur(make_cell, ["Sigmoid", "Tanh"], x, w, r, input_bias, lengths, [initial_h], **attributes)


@op("LSTM", widen=True)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    hidden = r.shape[2]

    def make_cell(n: int, gate: Activation, squash_input: Activation, squash_output: Activation) -> Cell:
        recurrence = r[n].T

        def cell(projected: Array, h: Array, c: Array) -> tuple[Array, ...]:
            sums = (projected + xp.matmul(h, recurrence)).reshape(h.shape[0], 4, hidden)

            def opened(index: int, seen: Array) -> Array:
                """The input (0), output (1) or forget (2) gate, whose peephole sees a cell state."""
                if peepholes is None:
                    return gate(sums[:, index])
                return gate(sums[:, index] + peepholes[n].reshape(3, hidden)[index] * seen)

            admitted = opened(0, c)
            c = (1 - admitted if input_forget else opened(2, c)) * c + admitted * squash_input(sums[:, 3])
            return opened(1, c) * squash_output(c), c

        return cell

    defaults, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    return _recur(make_cell, defaults, x, w, r, _joined_bias(bias), lengths, initial, **attributes)
