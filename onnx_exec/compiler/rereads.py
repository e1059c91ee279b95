"""Finds what a reduction reads again and again, so that it is stored rather than computed each time."""

from onnx_exec.compiler.layout import operands, shape_of
from onnx_exec.ir import sizes
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.primitives import VIEWS

MANY = 64


def _is_reread(value: Value, reduction: Node) -> bool:
    """Whether it is like an operand of a spelled-out product: many terms, which many results share."""
    whole, axes = shape_of(operands(reduction)[0]), reduction.attrs["axes"]
    shape = (1,) * (len(whole) - len(shape_of(value))) + shape_of(value)
    shared = (whole[n] for n, extent in enumerate(shape) if n not in axes and sizes.same(extent, 1))
    return min(estimate(sizes.product(shape[n] for n in axes)), estimate(sizes.product(shared))) >= MANY


def reread_values(graph: Graph) -> set[Value]:
    """Those for which `_is_reread` holds, and what they are views of."""
    reductions: dict[Value, Node] = {}
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op == "reduce":
            reductions[operands(node)[0]] = node
        elif node.output in found:
            found.update(operands(node) if node.op in VIEWS and not is_strided(node) else ())
        elif node.op == "elementwise" and (reduction := reductions.get(node.output)):
            reductions.update(dict.fromkeys(operands(node), reduction))
            found.update(x for x in operands(node) if _is_reread(x, reduction))
    return found


def is_strided(node: Node) -> bool:
    return node.op == "slice" and max(node.attrs["steps"], default=1) > 1
