"""What must hold of any graph, before and after each pass."""

from onnx_exec.errors import ModelError
from onnx_exec.ir.graph import Graph, Value


def verify(graph: Graph) -> None:
    """Each value is defined once, before its uses and in their scope, and constants are what they claim."""
    _verify(graph, visible=set(), defined=set())


def _verify(graph: Graph, visible: set[Value], defined: set[Value]) -> None:
    own = []

    def define(value: Value, definer: object) -> None:
        if value in defined or value.const is not None:
            raise ModelError(f"{definer} defines {value.name!r}, which is a constant or is defined already.")
        defined.add(value)
        visible.add(value)
        own.append(value)

    def use(value: Value, user: object) -> None:
        if value.const is None and value not in visible:
            raise ModelError(f"{user} uses {value.name!r}, which is not defined before it.")
        if value.const is not None and (value.dtype, value.shape) != (value.const.dtype, value.const.shape):
            raise ModelError(f"{user} uses the constant {value.name!r}, whose type is not that of its data.")

    where = f"Graph {graph.name!r}"
    for value in graph.inputs:
        define(value, where)
    for value in graph.defaults.keys() - set(graph.inputs):
        raise ModelError(f"{where} has a default for {value.name!r}, which is not one of its inputs.")
    for node in graph.nodes:
        for value in filter(None, node.inputs):
            use(value, node)
        for subgraph in node.subgraphs():
            _verify(subgraph, visible, defined)
        for value in node.writes():
            define(value, node)
    for value in graph.outputs:
        use(value, where)
    visible.difference_update(own)
