"""Constant folding, which never makes a model much larger."""

from collections.abc import Callable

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
    return array.itemsize * int(
        np.prod([n for n, step in zip(array.shape, array.strides, strict=True) if step])
    )


def _fold(node: Node, size: Callable[[np.ndarray], int], budget: int) -> Replacement:
    env: Environment = {}
    try:
        Interpreter().evaluate(node, env)
    except (Untraceable, Error):
        # A node that fails may lie in a branch that is never taken.
        return None
    results = [env[value] for value in node.writes()]
    if not all(isinstance(result, np.ndarray) for result in results):
        return None
    if node.inputs and sum(map(size, results)) > budget + SPARE_BYTES:
        return None
    return [Value.constant(result) for result in results]


def _constant_inputs(node: Node) -> dict[Value, np.ndarray] | None:
    """The node's inputs, if it is cheap to run now: all are constants, and none is a large broadcast."""
    arrays = {}
    for value in filter(None, node.inputs):
        if value.const is None:
            return None
        arrays[value] = value.const
    if node.subgraphs() or any(a.nbytes > SPARE_BYTES and a.nbytes > held_bytes(a) for a in arrays.values()):
        return None
    return arrays


@rule()
def fold_in_memory(node: Node, editor: Editor) -> Replacement:
    """For a session, to which views and broadcasts cost nothing."""
    arrays = _constant_inputs(node)
    return None if arrays is None else _fold(node, held_bytes, sum(a.nbytes for a in arrays.values()))


@rule()
def fold_in_file(node: Node, editor: Editor) -> Replacement:
    """For a file, which spells out every element, and keeps the weights that other nodes share."""
    arrays = _constant_inputs(node)
    # Other engines recognise a quantised model by its DequantizeLinear nodes.
    if arrays is None or node.op == "DequantizeLinear":
        return None
    freed = sum(a.nbytes for value, a in arrays.items() if editor.uses[value] == node.inputs.count(value))
    return _fold(node, lambda array: array.nbytes, freed)


@rule("If")
def take_known_branch(node: Node, editor: Editor) -> Replacement:
    condition = constant(node, 0)
    if condition is None or condition.size != 1:
        return None
    results = editor.inline(node.attrs["then_branch" if condition.item() else "else_branch"])
    return [result for result, output in zip(results, node.outputs, strict=True) if output]
