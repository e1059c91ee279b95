"""A graph as text, whether of ONNX operators or of primitives."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.names import UniqueNames

# Constants and lists up to this size are shown by their elements.
MAX_SHOWN = 8
INDENT = "  "


def format_graph(graph: Graph) -> str:
    return "\n".join(_Printer().graph(graph))


def format_shape(shape: Iterable[Any]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def format_type(value: Value) -> str:
    """Such as "float32[batch, 3]", or "" if nothing is known."""
    text = "" if value.dtype is None else "string" if value.dtype.kind == "O" else value.dtype.name
    text += "" if value.shape is None else format_shape(value.shape)
    for container in reversed(value.containers):
        text = f"{container}<{text}>"
    return text


def _literal(item: Any) -> str:
    if isinstance(item, np.ndarray):
        elements = f" {item.tolist()}" if item.size <= MAX_SHOWN else ""
        return f"<{format_type(Value.constant(item))}{elements}>"
    if isinstance(item, list | tuple):
        rest = [f"... {len(item)} in all"] if len(item) > MAX_SHOWN else []
        return f"[{', '.join([*map(_literal, item[:MAX_SHOWN]), *rest])}]"
    if isinstance(item, Value):
        return format_type(item)
    return repr(item) if isinstance(item, str) else str(item)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._unique = UniqueNames()

    def graph(self, graph: Graph) -> Iterator[str]:
        yield f"{graph.name or 'graph'}({', '.join(map(self._definition, graph.inputs))}):"
        for node in graph.nodes:
            yield from (INDENT + line for line in self._node(node))
        yield f"{INDENT}return {', '.join(map(self._use, graph.outputs))}"

    def _node(self, node: Node) -> Iterator[str]:
        graphs = {name: attr for name, attr in node.attrs.items() if isinstance(attr, Graph)}
        arguments = [self._use(value) for value in node.inputs]
        arguments += [f"{name}={_literal(attr)}" for name, attr in node.attrs.items() if name not in graphs]
        op = f"{node.domain}.{node.op}" if node.domain else node.op
        yield f"{', '.join(map(self._definition, node.outputs))} = {op}({', '.join(arguments)})"
        for name, graph in graphs.items():
            header, *body = self.graph(graph)
            yield from (INDENT + line for line in (f"{name} = {header}", *body))

    def _use(self, value: Value | None) -> str:
        if value is None:
            return "_"
        if value.const is not None:
            return value.name + _literal(value.const)
        if value not in self._names:
            self._names[value] = self._unique(value.name)
        return self._names[value]

    def _definition(self, value: Value | None) -> str:
        known = format_type(value) if value else ""
        return f"{self._use(value)}: {known}" if known else self._use(value)
