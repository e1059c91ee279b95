"""Makes one product of those that multiply the same tensor by weights, as queries, keys and values do."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_exec.compiler.layout import dtype_of, operands, shape_of
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Node, Value

# The arithmetic that moves into the joint product, in order, and the operand with which each does nothing.
_NEUTRAL = {"add": -0.0, "multiply": 1.0}
# A plan keeps its joint weights on the host. Larger products fill a device by themselves.
MAX_BYTES = 1 << 24


class _Sibling(NamedTuple):
    product: Node
    # By function: the node that applies a constant to the product's columns, and that constant.
    tail: dict[str, tuple[Node, np.ndarray]]
    storage: np.dtype | None

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(operands(self.product)[1].const)


def join_siblings(graph: Graph) -> None:
    readers, families = graph.consumers(), defaultdict[Hashable, list[_Sibling]](list)
    for node in graph.nodes:
        if sibling := _as_sibling(node, readers, graph.outputs):
            families[node.inputs[0], sibling.weights.dtype, sibling.storage].append(sibling)
    inserted, skipped = dict[Node, list[Node]](), dict[Value, Value]()
    for family in (family for family in families.values() if len(family) > 1 and _is_modest(family)):
        inserted[family[0].product] = nodes = _joint_product(family)
        start = 0
        for product, tail, storage in family:
            rank = len(shape_of(product.output))
            product.op, product.inputs, product.output.storage = "slice", [nodes[-1].output], storage
            product.attrs = {"starts": (*[0] * (rank - 1), start), "steps": (1,) * rank}
            start += int(shape_of(product.output)[-1])
            for node, _ in tail.values():
                skipped[node.output] = next(x for x in operands(node) if x.const is None)
                skipped[node.output].storage = storage
    graph.nodes = [made for node in graph.nodes for made in (*inserted.get(node, ()), node)]
    graph.substitute(skipped)


def _is_modest(family: Sequence[_Sibling]) -> bool:
    return sum(sibling.weights.nbytes for sibling in family) <= MAX_BYTES


def _as_sibling(
    product: Node, readers: Mapping[Value, Sequence[Node]], outputs: Sequence[Value]
) -> _Sibling | None:
    """None if the product would lose an epilogue, or has to be stored in a place of its own."""
    if product.op != "matmul" or not dtypes.is_float(dtype_of(product.output)):
        return None
    x, weights = operands(product)
    if x.const is not None or weights.const is None or weights.const.ndim != 2:
        return None
    value, functions, tail, viewed = product.output, list(_NEUTRAL), {}, False
    while value not in outputs and len(readers[value]) == 1:
        (node,) = readers[value]
        function = node.attrs.get("function")
        if node.op in ("reshape", "transpose"):
            viewed = True
        elif node.op == "elementwise" and function in functions:
            constant = next((x.const for x in operands(node) if x.const is not None), None)
            fitting = ((), (1,), *[weights.const.shape[1:]] * (not viewed))
            if constant is None or constant.shape not in fitting:
                return None
            tail[function], functions = (node, constant), functions[functions.index(function) + 1 :]
        elif node.op in ("elementwise", "concat"):
            return None
        else:
            break
        value = node.output
    # Columns that start on a multiple of 8 can still be read in vectors.
    suits = value not in outputs and weights.const.shape[1] % 8 == 0
    return _Sibling(product, tail, value.storage) if suits else None


def _joint_product(family: Sequence[_Sibling]) -> list[Node]:
    first = family[0].product
    weights, dtype = np.concatenate([sibling.weights for sibling in family], 1), dtype_of(first.output)
    shape = (*shape_of(first.output)[:-1], weights.shape[1])

    def node(op: str, x: Value, constant: np.ndarray, origin: Node | None, **attrs: str) -> Node:
        result = Value("", dtype, shape, storage=family[0].storage)
        return Node(
            op, [x, Value("", constant.dtype, constant.shape, constant)], [result], attrs, origin=origin
        )

    nodes = [node("matmul", operands(first)[0], weights, first.origin)]
    for function, neutral in _NEUTRAL.items():
        if having := [sibling.tail[function][0] for sibling in family if function in sibling.tail]:
            parts = (
                np.full(sibling.weights.shape[1], sibling.tail.get(function, (None, neutral))[1], dtype)
                for sibling in family
            )
            constant = np.concatenate([*parts])
            nodes.append(node("elementwise", nodes[-1].output, constant, having[0].origin, function=function))
    return nodes
