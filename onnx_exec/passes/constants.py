"""Constant folding, which never makes a model much larger."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnx_exec.errors import Error
from onnx_exec.interpreter.folding import Allowance, forecast, full_bytes, held_bytes
from onnx_exec.interpreter.walk import Environment, Interpreter
from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.rewriting import Editor, Replacement, constant, rule

# What one rewrite may add to a model.
SPARE_BYTES = 16 * 1024


def evaluate(
    node: Node, allowance: Allowance, room: int, measure: Callable[[Any], int] = full_bytes
) -> list[np.ndarray] | None:
    """The results of a node over constants, if by `measure` they fit in `room` bytes."""
    if any(value and value.const is None for value in node.inputs):
        return None
    expected = forecast(node, [value and value.const for value in node.inputs])
    if expected is None or sum(map(measure, expected.results)) > room or not allowance.take(expected.cost):
        return None
    env: Environment = {}
    try:
        Interpreter().evaluate(node, env)
    except Error:
        # A node that fails may lie in a branch that is never taken.
        return None
    results = [env[value] for value in node.writes()]
    return results if sum(map(measure, results)) <= room else None


def _bytes_of(values: Iterable[Value | None], measure: Callable[[Any], int]) -> int:
    return sum(measure(value.const) for value in set(values) if value and value.const is not None)


@rule()
def fold_in_memory(node: Node, editor: Editor) -> Replacement:
    """For a session, to which broadcasts cost nothing."""
    results = evaluate(node, editor.allowance, _bytes_of(node.inputs, held_bytes) + SPARE_BYTES, held_bytes)
    return [Value.constant(result) for result in results] if results else None


@rule()
def fold_in_file(node: Node, editor: Editor) -> Replacement:
    """For a file, which spells out every element, and keeps the weights that other nodes share."""
    # Other engines recognise a quantised model by its DequantizeLinear nodes.
    if node.op == "DequantizeLinear":
        return None
    freed = (value for value in node.inputs if editor.uses[value] == node.inputs.count(value))
    results = evaluate(node, editor.allowance, _bytes_of(freed, full_bytes) + SPARE_BYTES)
    return [Value.constant(result) for result in results] if results else None


@rule("If")
def take_known_branch(node: Node, editor: Editor) -> Replacement:
    condition = constant(node, 0)
    if condition is None or condition.size != 1:
        return None
    results = editor.inline(node.attrs["then_branch" if condition.item() else "else_branch"])
    return [result for result, output in zip(results, node.outputs, strict=True) if output]
