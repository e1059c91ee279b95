"""MLGraphBuilder: checks operands, and hands each call to its operator's function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_exec.ir.graph import Value

# Importing the operators fills their table.
from onnx_exec.webnn import checks, elementwise, images, layers, movement, recurrent  # noqa: F401
from onnx_exec.webnn.registry import OPERATORS, Operator
from onnx_exec.webnn.resources import MLGraph, MLTensor, conform
from onnx_exec.webnn.tracing import TracingBuilder

if TYPE_CHECKING:
    from onnx_exec.webnn.context import MLContext


@dataclass(frozen=True, eq=False)
class MLOperand:
    """A tensor in a graph that is being built."""

    _builder: MLGraphBuilder
    _value: Value
    _is_computed: bool

    @property
    def data_type(self) -> str:
        return checks.dtype(self._value).name

    @property
    def shape(self) -> list[int]:
        return list(checks.shape(self._value))

    def __repr__(self) -> str:
        return f"<MLOperand {self.data_type}{self.shape}>"


class MLGraphBuilder:
    """Builds one graph. Each of the specification's operators is a method, in snake case.

    Options are keywords, and every operator takes a `label` that errors and saved nodes carry.
    """

    def __init__(self, context: MLContext) -> None:
        self.context = context
        self._nodes = TracingBuilder()
        self._inputs: dict[str, Value] = {}
        self._has_built = False

    if TYPE_CHECKING:

        def __getattr__(self, operator: str) -> Callable[..., Any]: ...

    def input(self, name: str, shape: Sequence[int], data_type: Any = "float32") -> MLOperand:
        with checks.reported_as("input"):
            self._check_open()
            _check_name(name)
            if name in self._inputs:
                raise ValueError(f"an input already has the name {name!r}. Choose another")
            value = Value(
                name, checks.data_type("data_type", data_type), (*checks.dimensions("shape", shape),)
            )
        self._inputs[name] = value
        return MLOperand(self, value, False)

    def constant(self, value: Any, shape: Sequence[int] | None = None, data_type: Any = None) -> MLOperand:
        """A copy of an array, a number, a nested list or a constant MLTensor.

        Without `data_type`, an array keeps its type, but float64 is float32 and Python's int is int32.
        """
        with checks.reported_as("constant"):
            self._check_open()
            if isinstance(value, MLTensor):
                value = value.constant_data(self.context)
            array = np.asarray(value)
            if data_type is None:
                defaults = {"float64": "float32", "int64": "int64" if hasattr(value, "dtype") else "int32"}
                data_type = defaults.get(array.dtype.name, array.dtype)
            sizes = checks.dimensions("shape", array.shape if shape is None else shape)
            array = conform("value", array, sizes, checks.data_type("data_type", data_type))
        return MLOperand(self, Value.constant(array.copy()), False)

    def build(self, outputs: Mapping[str, MLOperand]) -> MLGraph:
        """The graph that computes the named operands. Its inputs are those that they depend on."""
        with checks.reported_as("build"):
            self._check_open()
            if not isinstance(outputs, Mapping) or not outputs:
                raise ValueError("outputs must be a dict from names to operands, with at least one entry")
            results = {}
            for name, operand in outputs.items():
                _check_name(name)
                value = self._unwrap(f"output {name!r}", operand)
                if not operand._is_computed:
                    raise ValueError(f"output {name!r} is an input or a constant. Pass it through identity()")
                results[Value(name, value.dtype, value.shape)] = value
        model = self._nodes.model([], results, "webnn")
        used = set(model.graph.captures())
        inputs = [value for value in self._inputs.values() if value in used]
        graph = MLGraph(self.context, lambda: self._nodes.model(inputs, results, "webnn"))
        self._has_built = True
        return graph

    def _check_open(self) -> None:
        self.context.check_alive()
        if self._has_built:
            raise ValueError("this builder has built its graph. Make another with create_graph_builder()")

    def _unwrap(self, name: str, operand: Any) -> Value:
        if not isinstance(operand, MLOperand):
            kind = type(operand).__name__
            raise ValueError(f"{name} must be an MLOperand, not {kind}. Make one with input() or constant()")
        if operand._builder is not self:
            raise ValueError(f"{name} belongs to another builder")
        return operand._value

    def _arguments(self, operator: Operator, given: dict[str, Any]) -> dict[str, Any]:
        """The call's arguments, with operands checked and replaced by their values."""
        arguments = dict(given)
        shared: dict[str, str] = {}
        for name, allowed in operator.data_types.items():
            parameter = operator.signature.parameters[name]
            if given.get(name) is None and parameter.default is None:
                continue
            is_list = parameter.annotation == list[Value]
            if is_list and not (isinstance(given[name], Sequence) and given[name]):
                raise ValueError(f"{name} must be a list of operands, with at least one entry")
            values = [self._unwrap(name, each) for each in (given[name] if is_list else [given[name]])]
            for value in values:
                kind = checks.choice(f"the data type of {name}", checks.dtype(value).name, allowed)
                if name in operator.alike:
                    shared.setdefault(kind, name)
            arguments[name] = values if is_list else values[0]
        if len(shared) > 1:
            found = " and ".join(f"{name} is {kind}" for kind, name in shared.items())
            raise ValueError(f"{found}, but they must have one data type. Use cast()")
        return arguments

    def _apply(self, operator: Operator, label: str, args: Any, options: Any) -> Any:
        with checks.reported_as(f"{operator.name} {label!r}" if label else operator.name):
            self._check_open()
            arguments = self._arguments(operator, operator.signature.bind(*args, **options).arguments)
            self._nodes.label = str(label)
            result = operator.function(self._nodes, **arguments)
            values = result if isinstance(result, list) else [result]
            for value in values:
                checks.dimensions("the output's shape", value.shape)
        operands = [MLOperand(self, value, True) for value in values]
        return operands if isinstance(result, list) else operands[0]


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"the name is {name!r}, but must be a string that is not empty")


def _method(operator: Operator) -> Callable[..., Any]:
    def method(self: MLGraphBuilder, *args: Any, label: str = "", **options: Any) -> Any:
        return self._apply(operator, label, args, options)

    # What help() and editors show.
    itself, _, label, _ = inspect.signature(method).parameters.values()
    parameters = [itself, *operator.signature.parameters.values(), label]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    vars(method)["__signature__"] = signature
    method.__name__, method.__doc__ = operator.name, operator.function.__doc__
    return method


for _operator in OPERATORS.values():
    setattr(MLGraphBuilder, _operator.name, _method(_operator))
