"""GRU and LSTM, for a sequence and for one step. A cell is a sequence of one step in one direction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_exec.ir.graph import Value
from onnx_exec.webnn import checks
from onnx_exec.webnn.checks import FLOATS, shape
from onnx_exec.webnn.registry import operator
from onnx_exec.webnn.tracing import TracingBuilder

_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}
# The orders that the gates may come in. ONNX has the first.
_LAYOUTS = {"GRU": ("zrn", "rzn"), "LSTM": ("iofg", "ifgo")}


@dataclass
class _Layer:
    """What the four operators share. `steps` and `direction` are None for a cell."""

    build: TracingBuilder
    op: str
    input: Value
    hidden_size: int
    layout: str
    steps: int | None = None
    direction: str | None = None

    def __post_init__(self) -> None:
        self.hidden_size = checks.integer("hidden_size", self.hidden_size, 1)
        checks.choice("layout", self.layout, _LAYOUTS[self.op])
        self.is_cell = self.direction is None
        self.batch, self.features = checks.ranked("input", self.input, 2 if self.is_cell else 3)[-2:]
        self.directions = 2 if self.direction == "both" else 1
        if not self.is_cell:
            checks.shaped(
                "input", self.input, [checks.integer("steps", self.steps), self.batch, self.features]
            )

    def operand(self, name: str, x: Value | None, *sizes: int) -> Value | None:
        """An operand of this shape for each direction, with an axis for the directions."""
        checks.shaped(name, x, sizes if self.is_cell else (self.directions, *sizes))
        return self.build.reshape(x, (1, *sizes)) if x and self.is_cell else x

    def state(self, name: str, x: Value | None) -> Value | None:
        return self.operand(name, x, self.batch, self.hidden_size)

    def gates(self, name: str, x: Value | None, *columns: int) -> Value:
        """Weights or a bias with a block for each gate, in ONNX's order. One left out is zeros."""
        count = len(self.layout)
        x = self.operand(name, x, count * self.hidden_size, *columns)
        if x is None:
            return Value.constant(np.zeros((self.directions, count * self.hidden_size), self.input.dtype))
        if self.layout == _LAYOUTS[self.op][0]:
            return x
        blocks = dict(zip(self.layout, self.build.node("Split", [x], count, axis=1, num_outputs=count)))
        return self.build("Concat", *(blocks[gate] for gate in _LAYOUTS[self.op][0]), axis=1)

    def run(
        self,
        weights: tuple[Value, Value, Value | None, Value | None],
        others: Sequence[Value | None],
        activations: Sequence[str],
        return_sequence: bool = False,
        **attrs: Any,
    ) -> list[Value]:
        """The last states, and then the hidden state of every step if that is wanted."""
        build, (weight, recurrent_weight, bias, recurrent_bias) = self.build, weights
        states = 1 if self.op == "GRU" else 2
        if len(activations) != states + 1:
            raise ValueError(f"activations is {activations!r}, but must list {states + 1} of them")
        functions = [
            checks.choice("an activation", each, ("relu", "sigmoid", "tanh")) for each in activations
        ]
        inputs = [
            build.reshape(self.input, (1, *shape(self.input))) if self.is_cell else self.input,
            self.gates("weight", weight, self.features),
            self.gates("recurrent_weight", recurrent_weight, self.hidden_size),
            build("Concat", self.gates("bias", bias), self.gates("recurrent_bias", recurrent_bias), axis=1),
            None,
            *others,
        ]
        sequence, *last = build.node(
            self.op,
            inputs,
            1 + states,
            hidden_size=self.hidden_size,
            direction=None if self.is_cell else _DIRECTIONS[str(self.direction)],
            activations=[each.capitalize() for each in functions] * self.directions,
            **attrs,
        )
        if self.is_cell:
            return [build.reshape(state, shape(state)[1:]) for state in last]
        return [*last, sequence] if return_sequence else last


@operator(FLOATS)
def gru(
    build: TracingBuilder,
    input: Value,
    weight: Value,
    recurrent_weight: Value,
    steps: int,
    hidden_size: int,
    *,
    bias: Value | None = None,
    recurrent_bias: Value | None = None,
    initial_hidden_state: Value | None = None,
    reset_after: bool = True,
    return_sequence: bool = False,
    direction: str = "forward",
    layout: str = "zrn",
    activations: Sequence[str] = ("sigmoid", "tanh"),
) -> list[Value]:
    """A list of the last hidden state and, with `return_sequence`, that of every step."""
    direction = checks.choice("direction", direction, _DIRECTIONS)
    layer = _Layer(build, "GRU", input, hidden_size, layout, steps, direction)
    weights = weight, recurrent_weight, bias, recurrent_bias
    state = layer.state("initial_hidden_state", initial_hidden_state)
    return layer.run(weights, [state], activations, return_sequence, linear_before_reset=bool(reset_after))


@operator(FLOATS)
def gru_cell(
    build: TracingBuilder,
    input: Value,
    weight: Value,
    recurrent_weight: Value,
    hidden_state: Value,
    hidden_size: int,
    *,
    bias: Value | None = None,
    recurrent_bias: Value | None = None,
    reset_after: bool = True,
    layout: str = "zrn",
    activations: Sequence[str] = ("sigmoid", "tanh"),
) -> Value:
    layer = _Layer(build, "GRU", input, hidden_size, layout)
    weights = weight, recurrent_weight, bias, recurrent_bias
    state = layer.state("hidden_state", hidden_state)
    return layer.run(weights, [state], activations, linear_before_reset=bool(reset_after))[0]


@operator(FLOATS)
def lstm(
    build: TracingBuilder,
    input: Value,
    weight: Value,
    recurrent_weight: Value,
    steps: int,
    hidden_size: int,
    *,
    bias: Value | None = None,
    recurrent_bias: Value | None = None,
    peephole_weight: Value | None = None,
    initial_hidden_state: Value | None = None,
    initial_cell_state: Value | None = None,
    return_sequence: bool = False,
    direction: str = "forward",
    layout: str = "iofg",
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh"),
) -> list[Value]:
    """A list of the last hidden and cell states and, with `return_sequence`, every step's hidden state."""
    direction = checks.choice("direction", direction, _DIRECTIONS)
    layer = _Layer(build, "LSTM", input, hidden_size, layout, steps, direction)
    others = [
        layer.state("initial_hidden_state", initial_hidden_state),
        layer.state("initial_cell_state", initial_cell_state),
        layer.operand("peephole_weight", peephole_weight, 3 * layer.hidden_size),
    ]
    return layer.run((weight, recurrent_weight, bias, recurrent_bias), others, activations, return_sequence)


@operator(FLOATS)
def lstm_cell(
    build: TracingBuilder,
    input: Value,
    weight: Value,
    recurrent_weight: Value,
    hidden_state: Value,
    cell_state: Value,
    hidden_size: int,
    *,
    bias: Value | None = None,
    recurrent_bias: Value | None = None,
    peephole_weight: Value | None = None,
    layout: str = "iofg",
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh"),
) -> list[Value]:
    """A list of the next hidden and cell states."""
    layer = _Layer(build, "LSTM", input, hidden_size, layout)
    others = [
        layer.state("hidden_state", hidden_state),
        layer.state("cell_state", cell_state),
        layer.operand("peephole_weight", peephole_weight, 3 * layer.hidden_size),
    ]
    return layer.run((weight, recurrent_weight, bias, recurrent_bias), others, activations)
