"""Computes before broadcasting. Exporters spread an attention mask over all queries, and then work on it."""

from dataclasses import replace

from onnx_exec.compiler.layout import operands, shape_of
from onnx_exec.ir import sizes
from onnx_exec.ir.graph import Graph, Node, Value


def delay_broadcasts(graph: Graph) -> None:
    # What each value repeats.
    cores: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if node.op == "elementwise":
            inputs = [cores.get(x) or cores.setdefault(x, _compact(x)) for x in operands(node)]
            result, shape = node.output, shape_of(node.output)
            spans = [(*[1] * (len(shape) - len(shape_of(x))), *shape_of(x)) for x in inputs]
            least = tuple(
                1 if all(sizes.same(span[axis], 1) for span in spans) else extent
                for axis, extent in enumerate(shape)
            )
            node.inputs = [*inputs]
            if not sizes.same_shape(least, shape):
                node.outputs = [replace(result, shape=least)]
                nodes.append(node)
                node = Node("broadcast", [node.output], [result], origin=node.origin)
        if node.op == "broadcast":
            cores[node.output] = cores.get(operands(node)[0], operands(node)[0])
        nodes.append(node)
    graph.nodes = nodes


def _compact(x: Value) -> Value:
    """A mask that holds one number all over, as that number. Vectors stay, so that layers share code."""
    if x.const is None or x.const.ndim < 2 or x.const.size < 2:
        return x
    first = x.const.flat[0]
    return Value.constant(first) if x.const.tobytes() == first.tobytes() * x.const.size else x
