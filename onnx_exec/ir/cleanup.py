"""Dead code and common subexpressions, for graphs of ONNX operators and of primitives alike."""

from collections import ChainMap
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from onnx_exec.ir.graph import Graph, Node, Value

# Two of these with the same inputs may still give different results.
RANDOM_OPERATORS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial", "Dropout"}
)
# Larger arrays count as equal only where they are the same memory, so weights are never read.
COMPARED_BYTES = 512


def remove_dead(graph: Graph) -> None:
    """Drop the nodes that no output depends on, here and in subgraphs."""
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            for subgraph in node.subgraphs():
                remove_dead(subgraph)
            live.update(node.reads())
            kept.append(node)
    graph.nodes = kept[::-1]


def merge_duplicates(graph: Graph, mergeable: Callable[[Node], bool] = lambda node: True) -> None:
    """Keep one of each small constant, and of each `mergeable` node that repeats an earlier one."""
    constants: dict[Hashable, Value] = {}
    merged: dict[Value, Value] = {}

    def resolve(value: Value) -> Value:
        if value.const is not None and value not in merged:
            merged[value] = constants.setdefault((_key(value.const), value.storage), value)
        return merged.get(value, value)

    _merge(graph, ChainMap(), merged, resolve, mergeable)


def _merge(
    graph: Graph,
    seen: ChainMap[Hashable, Node],
    merged: dict[Value, Value],
    resolve: Callable[[Value], Value],
    mergeable: Callable[[Node], bool],
) -> None:
    kept = []
    for node in graph.nodes:
        node.inputs = [value and resolve(value) for value in node.inputs]
        subgraphs = node.subgraphs()
        for subgraph in subgraphs:
            _merge(subgraph, seen.new_child(), merged, resolve, mergeable)
        unique = subgraphs or node.op in RANDOM_OPERATORS or not mergeable(node)
        first = node if unique else seen.setdefault(_signature(node), node)
        if first is node:
            kept.append(node)
        else:
            merged.update(zip(node.writes(), first.writes(), strict=True))
    graph.nodes = kept
    graph.outputs = [resolve(value) for value in graph.outputs]


def _signature(node: Node) -> Hashable:
    attrs = tuple((name, _key(attr)) for name, attr in sorted(node.attrs.items()))
    # A primitive has no opset, and its output's type says what it casts or reshapes to.
    outputs = tuple(
        value and (value.storage, node.opset or (value.dtype, repr(value.shape))) for value in node.outputs
    )
    return node.op, node.domain, tuple(node.inputs), attrs, outputs


def _key(item: Any) -> Hashable:
    """Text rather than the item, since comparing symbolic sizes would record a guard."""
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    if not isinstance(item, np.ndarray):
        return repr(item)
    if item.nbytes > COMPARED_BYTES:
        return item.dtype, item.shape, item.strides, item.ctypes.data
    return item.dtype, item.shape, repr(item.tolist()) if item.dtype == object else item.tobytes()
