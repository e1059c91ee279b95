"""The mixed-precision policy: which values may be kept in a narrow float type.

It reads only the graph's structure and constants, so it needs no types or shapes:

1. What convolutions and matrix products read is narrow, unless it is made of sizes and positions.
2. What they write is narrow, and so is what follows from narrow values by a step that cannot blow
   up: views, pools, activations, whole norms, and arithmetic with modest constants. Reductions,
   squares, quotients, masks and epsilons are no such steps, so statistics stay wide.
3. The second rule stops short of what magnifies rounding: scores, angles, exponents and outputs.
4. Nothing is narrow on its way to a dynamic quantiser or a length, where a last digit moves whole steps.
"""

from dataclasses import dataclass

import numpy as np

from onnx_exec.ir import dtypes, families
from onnx_exec.ir.families import names
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.passes.rewriting import constant, operand, required

# The constants that narrow values may meet: beyond these lie masks and epsilons.
SMALLEST_CONSTANT, LARGEST_CONSTANT = 2.0**-10, 2.0**10

_COUNTING = names("Shape Size Range NonZero ArgMax ArgMin") | families.COMPARISONS
_SOFTMAXES = names("Softmax LogSoftmax")
_STEPPED = names("DynamicQuantizeLinear DynamicQuantizeMatMul Range ConstantOfShape")
_ANGLES = names("Sin Cos Tan")
_SENSITIVE = _ANGLES | names("Exp Log Floor Ceil Round Mod CumSum TopK ArgMax ArgMin NonMaxSuppression")
_FOLLOWING = families.VIEWS | families.POOLS | families.ACTIVATIONS | names("Resize Upsample Clip")
_STEPS = _FOLLOWING | families.ARITHMETIC | names("Where Cast Concat")


@dataclass(frozen=True)
class Policy:
    # The values that may be narrow. Some may not be floats at all, which the caller sorts out.
    narrow: set[Value]
    # The products whose operands may be narrow, weights included.
    products: set[Node]
    # Those, and the products that only the fourth rule keeps wide. A file stores the weights of both narrow.
    weighted: set[Node]
    # The other nodes whose results are narrow by the second rule.
    followers: set[Node]
    # The values that the model's own statistics say will not fit.
    oversized: set[Value]


def mark_storage(graph: Graph, dtype: np.dtype) -> None:
    """Set `storage` on the values, constants aside, that may be kept as `dtype`."""
    for value in choose(graph, dtype).narrow:
        value.storage = dtype


def choose(graph: Graph, dtype: np.dtype) -> Policy:
    nodes = list(graph.all_nodes())
    producers = {value: node for node in nodes for value in node.writes()}
    signals = _signals(graph, nodes)
    angles = _feeding([required(node) for node in nodes if node.op in _ANGLES], producers)
    weighted = {
        node
        for node in nodes
        if not signals.isdisjoint(operands := product_operands(node))
        and not (node.op == "MatMul" and node.output in angles)
        and all(_fits(value.const, dtype) for value in operands if value.const is not None)
    }
    exact = _deciding_steps(nodes)
    products = weighted - exact
    norms = [node for node in nodes if node.op == "BatchNormalization" and not _statistics_fit(node, dtype)]
    oversized = _feeding([required(node) for node in norms], producers)
    wide = oversized | _sensitive(graph, nodes, producers)
    narrow = {value for node in products for value in product_operands(node) if value.const is None}
    followers = set()
    for node in (node for node in nodes if node not in exact):
        table = embedding_table(node)
        if table is not None and _fits(table, dtype):
            narrow.add(node.output)
            followers.add(node)
        elif node in products or _stays_modest(node, narrow, producers):
            results = node.writes() if node.op == "Split" else node.writes()[:1]
            narrow.update(value for value in results if value not in wide)
            if node not in products and narrow.issuperset(results):
                followers.add(node)
    return Policy(narrow, products, weighted, followers, oversized)


def product_operands(node: Node) -> list[Value]:
    """The matrices that the node multiplies, if it is a product."""
    if node.domain or not (node.op in families.PRODUCTS or node.op == "Attention"):
        return []
    return [value for value in node.inputs[: 3 if node.op == "Attention" else 2] if value]


def viewed(value: Value, producers: dict[Value, Node]) -> Value:
    """The value whose elements a chain of views rearranges."""
    while (view := producers.get(value)) and view.op in families.VIEWS and view.inputs[0]:
        value = view.inputs[0]
    return value


def _fits(weights: np.ndarray, dtype: np.dtype) -> bool:
    return dtypes.is_float(weights.dtype) and dtypes.fits(weights, dtype)


def embedding_table(node: Node) -> np.ndarray | None:
    table = constant(node, 0) if node.op == "Gather" else None
    return table if table is not None and table.ndim >= 2 and dtypes.is_float(table.dtype) else None


def _signals(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The values that carry measurements or embeddings, unlike sizes, positions and masks."""
    counts = (dtypes.INT32, dtypes.INT64, dtypes.BOOL)
    signals = {v for inner in graph.walk() for v in inner.inputs if v.dtype is None or v.dtype not in counts}
    for node in nodes:
        source = embedding_table(node) is not None or node.op == "DequantizeLinear" or node.subgraphs()
        if source or (node.op not in _COUNTING and not signals.isdisjoint(node.inputs)):
            signals.update(node.writes())
    return signals


def _deciding_steps(nodes: list[Node]) -> set[Node]:
    """The nodes whose values, and not just their shapes, reach a dynamic quantiser or a length."""
    reaching: set[Value] = set()
    found = set()
    for node in reversed(nodes):
        passes_values_on = node.op not in ("Shape", "Size") and not reaching.isdisjoint(node.writes())
        if passes_values_on or node.op in _STEPPED:
            reaching.update(node.reads())
            found.add(node)
    return found


def _variables(node: Node) -> list[Value]:
    inputs = node.inputs[:1] if node.op in _FOLLOWING else node.inputs
    return [value for value in inputs if value and value.const is None]


def _feeding(ends: list[Value], producers: dict[Value, Node], across_joins: bool = False) -> set[Value]:
    """The ends, and what reaches them by cheap steps. Stopping at joins spares residual streams."""
    found: set[Value] = set()
    pending = list(ends)
    while pending:
        value = pending.pop()
        node = None if value in found else producers.get(value)
        found.add(value)
        if node and node.op in _STEPS and node.op not in families.POOLS:
            variables = _variables(node)
            if across_joins or len(variables) == 1 or node.op == "Concat":
                pending += variables
    return found


def _sensitive(graph: Graph, nodes: list[Node], producers: dict[Value, Node]) -> set[Value]:
    ends = [value for inner in graph.walk() for value in inner.outputs]
    for node in nodes:
        if node.op in _SENSITIVE:
            ends += _variables(node)
        elif node.op == "GridSample":
            ends.append(required(node, 1))
    scores = [required(node) for node in nodes if node.op in _SOFTMAXES]
    return _feeding(ends, producers) | _feeding(scores, producers, across_joins=True)


def _statistics_fit(norm: Node, dtype: np.dtype) -> bool:
    """Whether the input of a BatchNorm fits, going by the mean and variance that it recorded."""
    mean, variance = constant(norm, 3), constant(norm, 4)
    if mean is None or variance is None:
        return True
    return _fits(mean, dtype) and _fits(64 * abs(variance) ** 0.5, dtype)


def _is_modest(numbers: np.ndarray | None) -> bool:
    if numbers is None or not dtypes.is_float(numbers.dtype):
        return False
    largest = float(abs(numbers).max(initial=0))
    return largest == 0 or SMALLEST_CONSTANT <= largest <= LARGEST_CONSTANT


def _stays_modest(node: Node, narrow: set[Value], producers: dict[Value, Node]) -> bool:
    """Whether the node's result is as safe to narrow as its narrow inputs are."""
    if node.domain:
        return False
    if node.op in families.NORMS:
        return True
    if narrow.isdisjoint(node.inputs):
        return False
    if node.op in ("Clip", "Pad"):
        numbers = node.inputs[1:] if node.op == "Clip" else [operand(node, 2)]
        spelled = [np.array(node.attrs[name]) for name in ("min", "max", "value") if name in node.attrs]
        arrays = [*spelled, *(value.const for value in numbers if value)]
        return node.inputs[0] in narrow and all(map(_is_modest, arrays))
    if node.op in _FOLLOWING:
        return node.inputs[0] in narrow
    if node.op == "Mul" and node.inputs[0] is node.inputs[1]:
        return False
    if node.op == "Div":
        divisor = constant(node, 1)
        return bool(
            divisor is not None and _is_modest(divisor) and abs(divisor).min(initial=1) >= SMALLEST_CONSTANT
        )
    if node.op not in families.ARITHMETIC and node.op != "Concat":
        return False
    others = (viewed(value, producers).const for value in node.inputs if value and value not in narrow)
    return all(map(_is_modest, others))
