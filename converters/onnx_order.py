"""Puts the nodes of a file in an order that they can run in."""

from collections.abc import Iterator, Sequence

import onnx

from onnx_exec.errors import ModelError


def describe(node: onnx.NodeProto | str) -> str:
    """A node as a message names it. A string is such a name already."""
    if isinstance(node, str):
        return node
    label = node.name or next(filter(None, node.output), "")
    return f"{node.op_type} node {label!r}" if label else f"{node.op_type} node"


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(sparse.values.name for sparse in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in _reads(inner)), *(o.name for o in graph.output)]
        yield from (name for name in used if name not in own)


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """A depth-first sort that keeps an order that is already right. It does not recurse over chains."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(
                    f"{describe(node)} defines {name!r}, which {describe(nodes[producers[name]])} "
                    "defines too. Give each value its own name."
                )
            producers[name] = index

    placed: dict[int, onnx.NodeProto] = {}
    for root in range(len(nodes)):
        waiting = {} if root in placed else {root: _reads(nodes[root])}
        stack = list(waiting)
        while stack:
            index = stack[-1]
            name = next((n for n in waiting[index] if n in producers and producers[n] not in placed), None)
            if name is None:
                placed[stack.pop()] = nodes[index]
                del waiting[index]
            elif producers[name] in waiting:
                raise ModelError(
                    f"{describe(nodes[index])} is part of a cycle: it reads {name!r}, which is computed "
                    "from its own output. Export the model again."
                )
            else:
                stack.append(producers[name])
                waiting[stack[-1]] = _reads(nodes[stack[-1]])
    return list(placed.values())
