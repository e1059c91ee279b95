"""Gradient names values of the graph around it. Here it gets its own copy of that part of the graph."""

from dataclasses import replace

from onnx_exec.errors import ModelError
from onnx_exec.ir.graph import Graph, Node, Value


def attach_forward_graphs(graph: Graph) -> None:
    """Give each Gradient node a `forward` attribute, from its `xs` and `zs` to `y` and all values between."""
    for node in graph.nodes:
        if (node.domain, node.op) == ("ai.onnx.preview.training", "Gradient"):
            node.attrs["forward"] = _forward(graph, node)


def _forward(graph: Graph, gradient: Node) -> Graph:
    named = {value.name: value for node in graph.nodes for value in [*node.reads(), *node.writes()]}
    names = [*gradient.attrs["xs"], *gradient.attrs.get("zs", ()), gradient.attrs["y"]]
    if unknown := [name for name in names if name not in named]:
        raise ModelError(f"{gradient} names {unknown}, which its graph does not have.")
    *sources, target = (named[name] for name in names)
    copies = {value: Value(value.name, value.dtype) for value in sources}
    needed, path = {target}, []
    for node in reversed(graph.nodes):
        if any(value in needed and value not in copies for value in node.writes()):
            needed.update(node.reads())
            path.append(node)
    made = [value for node in path for value in node.writes()]
    copies.update({value: Value(value.name) for value in made})
    if loose := sorted(value.name for value in needed if value not in copies and value.const is None):
        raise ModelError(f"{gradient} also depends on {loose}. List them in its `zs`.")

    def copied(values: list[Value | None]) -> list[Value | None]:
        return [value and copies.get(value, value) for value in values]

    nodes = [
        replace(node, inputs=copied(node.inputs), outputs=copied(node.outputs)) for node in reversed(path)
    ]
    outputs = [copies.get(value, value) for value in dict.fromkeys([target, *made])]
    return Graph([copies[value] for value in sources], outputs, nodes, "forward")
