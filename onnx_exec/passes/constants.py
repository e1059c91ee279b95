"""Constant folding, which never makes a model much larger."""

import math
from collections.abc import Iterable

import numpy as np

from onnx_exec.errors import Error
from onnx_exec.interpreter.walk import Environment, Interpreter
from onnx_exec.ir.graph import Node, Value
from onnx_exec.ir.sizes import Untraceable
from onnx_exec.passes.rewriting import Editor, Replacement, constant, rule

# What one rewrite may add to a model.
SPARE_BYTES = 16 * 1024


def held_bytes(array: np.ndarray) -> int:
    """The memory behind an array, which is little for a broadcast one."""
    return array.itemsize * math.prod(size for size, stride in zip(array.shape, array.strides) if stride)


def evaluate(node: Node) -> list[np.ndarray] | None:
    """The node's results, if its inputs are constants and none of them is a large broadcast."""
    arrays = [value.const for value in node.inputs if value and value.const is not None]
    if len(arrays) + node.inputs.count(None) < len(node.inputs) or node.subgraphs():
        return None
    if any(array.nbytes > held_bytes(array) + SPARE_BYTES for array in arrays):
        return None
    env: Environment = {}
    try:
        Interpreter().evaluate(node, env)
    except (Untraceable, Error):
        # A node that fails may lie in a branch that is never taken.
        return None
    results = [env[value] for value in node.writes()]
    return results if all(isinstance(result, np.ndarray) for result in results) else None


def _bytes_of(values: Iterable[Value | None]) -> int:
    return sum(value.const.nbytes for value in set(values) if value and value.const is not None)


@rule()
def fold_in_memory(node: Node, editor: Editor) -> Replacement:
    """For a session, to which broadcasts cost nothing."""
    results = evaluate(node)
    if results is None or sum(map(held_bytes, results)) > _bytes_of(node.inputs) + SPARE_BYTES:
        return None
    return [Value.constant(result) for result in results]


@rule()
def fold_in_file(node: Node, editor: Editor) -> Replacement:
    """For a file, which spells out every element, and keeps the weights that other nodes share."""
    # Other engines recognise a quantised model by its DequantizeLinear nodes.
    if node.op == "DequantizeLinear" or (results := evaluate(node)) is None:
        return None
    freed = _bytes_of(value for value in node.inputs if editor.uses[value] == node.inputs.count(value))
    if sum(result.nbytes for result in results) > freed + SPARE_BYTES:
        return None
    return [Value.constant(result) for result in results]


@rule("If")
def take_known_branch(node: Node, editor: Editor) -> Replacement:
    condition = constant(node, 0)
    if condition is None or condition.size != 1:
        return None
    results = editor.inline(node.attrs["then_branch" if condition.item() else "else_branch"])
    return [result for result, output in zip(results, node.outputs, strict=True) if output]
