"""Finds matmul(softmax(f(matmul(q, k))), v) among primitives, however the model spelled it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx_exec.compiler.layout import dtype_of, operands, shape_of
from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.graph import Node, Value


@dataclass
class AttentionMatch:
    # The product of queries and keys, and the value that the softmax takes.
    product: Node
    score: Value
    # The nodes from the product to the second product's operand, which never reach memory.
    inner: set[Node]
    # The views that lead from the softmax to the second product, the last first.
    views: list[Node]
    zero_masked: bool


def _is(node: Node | None, op: str, function: str) -> bool:
    return node is not None and node.op == op and node.attrs["function"] == function


def _keeps_matrices(node: Node) -> bool:
    """Whether a node is a float cast, or reshapes only the batch axes."""
    source, result = operands(node)[0], node.output
    if node.op == "reshape":
        return sizes.same_shape(shape_of(source)[-2:], shape_of(result)[-2:])
    return _is(node, "elementwise", "cast") and all(dtypes.is_float(dtype_of(v)) for v in (source, result))


def match_attention(
    second: Node, producers: Mapping[Value, Node], readers: Mapping[Value, Sequence[Node | None]]
) -> AttentionMatch | None:
    inner: set[Node] = set()
    views: list[Node] = []

    def origin(value: Value) -> Node | None:
        node = producers.get(value)
        while node and node.inputs and _keeps_matrices(node):
            inner.add(node)
            views.extend([node] if node.op == "reshape" else [])
            node = producers.get(operands(node)[0])
        return node

    def take(node: Node | None, op: str, function: str) -> list[Value]:
        """The operands of a node of the expected kind."""
        if node is None or not _is(node, op, function):
            raise LookupError
        if op == "reduce" and node.attrs["axes"] != (len(shape_of(node.output)) - 1,):
            raise LookupError
        inner.add(node)
        return operands(node)

    try:
        node = origin(operands(second)[0])
        if zero_masked := _is(node, "elementwise", "where"):
            test, zero, weights = take(node, "elementwise", "where")
            if take(producers.get(test), "elementwise", "isnan") != [weights] or not _is_zero(
                zero, producers
            ):
                return None
            node = origin(weights)
        powers, total = take(node, "elementwise", "divide")
        (shifted,) = take(producers.get(powers), "elementwise", "exp")
        score, greatest = take(producers.get(shifted), "elementwise", "subtract")
        summed = take(producers.get(total), "reduce", "add")
        if summed != [powers] or take(producers.get(greatest), "reduce", "maximum") != [score]:
            return None
    except LookupError:
        return None
    path = _path_to_product(score, producers, {})
    if (
        path is None
        or sizes.same(shape_of(score)[-1], 0)
        or dtypes.widened(dtype_of(score)) != dtypes.FLOAT32
    ):
        return None
    inner.update(path)
    escapes = any(
        reader not in inner and reader is not second for node in inner for reader in readers[node.output]
    )
    if (
        escapes
        or producers.get(operands(second)[1]) in inner
        or sum(node.op == "matmul" for node in path) > 1
    ):
        return None
    return AttentionMatch(path[0], score, inner, views, zero_masked)


def _is_zero(value: Value, producers: Mapping[Value, Node]) -> bool:
    if value in producers and producers[value].op == "broadcast":
        value = operands(producers[value])[0]
    return value.const is not None and not value.const.any()


def _path_to_product(
    value: Value, producers: Mapping[Value, Node], known: dict[Value, list[Node] | None], depth: int = 0
) -> list[Node] | None:
    """A product, then the elementwise nodes and batch reshapes by which `value` comes from it."""
    node = producers.get(value)
    if node is None or depth > 16 or node.op not in ("matmul", "elementwise", "reshape"):
        return None
    if node.op == "matmul":
        return [node]
    if value not in known and (node.op == "elementwise" or _keeps_matrices(node)):
        whole = [
            x
            for x in operands(node)
            if node.op == "reshape" or sizes.same_shape(shape_of(x), shape_of(value))
        ]
        paths = [path for x in whole if (path := _path_to_product(x, producers, known, depth + 1))]
        known[value] = [*dict.fromkeys(step for path in paths for step in path), node] if paths else None
    return known.get(value)
