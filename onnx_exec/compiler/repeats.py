"""Finds the primitives that a loop repeats: those between a "previous" node and its "recur" node."""

from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.primitives import Repeat


def gather_loops(graph: Graph) -> dict[Node, Repeat]:
    """The loop of each node that varies with a turn. Each loop's nodes are moved together."""
    loops: dict[Node, Repeat] = {}
    varying: dict[Value | None, Repeat] = {}
    waiting: dict[Repeat, list[Node]] = {}
    ordered = []
    for node in graph.nodes:
        loop = node.attrs.get("loop") or next((varying[x] for x in node.inputs if x in varying), None)
        if loop is None:
            ordered.append(node)
        elif node.op == "previous":
            # Its step stores the first state, before the loop starts.
            ordered.append(node)
            varying[node.output] = loop
        elif node.op == "recur":
            ordered += [*waiting.pop(loop), node]
        else:
            waiting.setdefault(loop, []).append(node)
            loops[node] = varying[node.output] = loop
    graph.nodes = ordered
    return loops
