"""The table of operators, from which MLGraphBuilder gets its methods."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from onnx_exec.ir.graph import Value

_OPERAND_ANNOTATIONS = (Value, Value | None, list[Value])


@dataclass(frozen=True)
class Operator:
    name: str
    function: Callable[..., Any]
    # Without the first parameter, which is the TracingBuilder.
    signature: inspect.Signature
    # The data types that each operand may have, by parameter name.
    data_types: dict[str, Collection[str]]
    # The operands whose data types must be equal.
    alike: list[str]


OPERATORS: dict[str, Operator] = {}


def operator[Function: Callable[..., Any]](
    data_types: Collection[str], name: str = "", **others: Collection[str]
) -> Callable[[Function], Function]:
    """Register a function as the operator of its own name, or of `name`.

    Parameters annotated with Value are operands. Those named in `others` may have the data types
    given there. The rest must share one of `data_types`.
    """

    def register(function: Function) -> Function:
        _, *parameters = inspect.signature(function).parameters.values()
        operands = [each.name for each in parameters if each.annotation in _OPERAND_ANNOTATIONS]
        allowed = {operand: others.get(operand, data_types) for operand in operands}
        alike = [operand for operand in operands if operand not in others]
        public = name or function.__name__
        OPERATORS[public] = Operator(public, function, inspect.Signature(parameters), allowed, alike)
        return function

    return register
