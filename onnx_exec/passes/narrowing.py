"""Mixed precision, written into a graph's types and Casts for other engines to run.

A session computes in float32 and only stores values narrow. In a file, a node's type says how it
computes as well, so a node is narrow only where the policy allows that of all it reads and writes.
"""

from collections import ChainMap
from collections.abc import Sequence, Set

import numpy as np
from onnx import defs, helper

from onnx_exec.interpreter.infer import infer
from onnx_exec.ir import dtypes, families
from onnx_exec.ir.cleanup import remove_dead
from onnx_exec.ir.dtypes import FLOAT16, FLOAT32
from onnx_exec.ir.graph import Graph, Model, Node, Value
from onnx_exec.passes import precision

# Smaller weights do not repay the Cast that they would need.
SMALLEST_STORED_BYTES = 1024

_LOSSLESS = families.VIEWS | {"Relu", "MaxPool"}
# Of the norms, only these promise float32 statistics.
_SAFE_NORMS = ("LayerNormalization", "RMSNormalization")


def narrow(model: Model, dtype: np.dtype, overflowing: Set[Value] = frozenset(), ends: bool = False) -> None:
    """Store the weights as `dtype`, and compute in it too if that is float16.

    The `overflowing` values stay float32. With `ends`, float32 inputs and outputs become `dtype`.
    """
    graph = model.graph
    for value, declared in zip(graph.outputs, model.outputs):
        if value.dtype is None:
            value.dtype, value.containers = declared.dtype, declared.containers
    infer(graph)
    narrower = _Narrower(graph, dtype, overflowing, model.opsets.get("", 13))
    for value in graph.inputs if ends else ():
        if _is_single(value) and value not in graph.defaults:
            narrower.retype(value)
    for declared in model.outputs if ends else ():
        declared.dtype = dtype if _is_single(declared) else declared.dtype
    narrower.visit(graph, ChainMap(), [declared.dtype for declared in model.outputs])
    remove_dead(graph)


def _is_single(value: Value) -> bool:
    return value.dtype is not None and value.dtype == FLOAT32 and not value.containers


class _Narrower:
    def __init__(self, graph: Graph, dtype: np.dtype, overflowing: Set[Value], opset: int) -> None:
        self._dtype, self._opset = dtype, opset
        self._policy = precision.choose(graph, dtype)
        self._too_large = self._policy.oversized | set(overflowing)
        self._producers = {value: node for node in graph.all_nodes() for value in node.writes()}
        # The values that were float32 and are narrow now.
        self._narrowed: set[Value] = set()
        self._narrow_constants: dict[Value, Value] = {}
        # These are stored narrow even for the nodes that compute in float32.
        self._weights = {weight for node in graph.all_nodes() for weight in self._weights_of(node)}

    def retype(self, value: Value) -> None:
        value.dtype = self._dtype
        self._narrowed.add(value)

    def visit(self, graph: Graph, casts: ChainMap[Value, Value], output_types: list[np.dtype | None]) -> None:
        """`casts` has each value's copy in the other type, where there is one in scope."""
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            for subgraph in node.subgraphs():
                self.visit(subgraph, casts.new_child(), [None] * len(subgraph.outputs))
            inputs, outputs = self._narrow_positions(node)
            for position, value in enumerate(node.inputs):
                if value and not (node.op in ("Shape", "Size", "Cast") and value.const is None):
                    node.inputs[position] = self._typed(value, position in inputs, graph, casts)
            for value in outputs:
                self.retype(value)
            graph.nodes.append(node)
        wanted = [dtype is not None and dtype == self._dtype for dtype in output_types]
        graph.outputs = [
            self._typed(v, is_narrow, graph, casts) for v, is_narrow in zip(graph.outputs, wanted)
        ]

    def _weights_of(self, node: Node) -> list[Value]:
        if node in self._policy.weighted:
            matrices = precision.product_operands(node)
        elif node.op in families.RECURRENT:
            matrices = list(filter(None, node.inputs[1:3]))
        else:
            is_lookup = precision.embedding_table(node) is not None
            matrices = list(filter(None, node.inputs[:1])) if is_lookup else []
        weights = []
        for value in (precision.viewed(matrix, self._producers) for matrix in matrices):
            array = value.const
            if array is not None and _is_single(value) and array.nbytes >= SMALLEST_STORED_BYTES:
                weights += [value] if dtypes.fits(array, self._dtype) else []
        return weights

    def _is_narrow(self, value: Value | None) -> bool:
        return value in self._narrowed or value in self._weights

    def _may_be_narrow(self, node: Node) -> bool:
        policy = self._policy
        if node.op in _LOSSLESS and self._is_narrow(node.inputs[0]):
            return True
        if not self._too_large.isdisjoint([*node.inputs, *node.outputs]):
            return False
        if node in policy.products:
            operands = precision.product_operands(node)
            sources = [self._producers[value].op for value in operands if value in self._producers]
            # Attention computes its scores in its inputs' type, and a quantised layer stays recognisable.
            if node.op == "Attention" or "DequantizeLinear" in sources:
                return False
            return node.output in policy.narrow or any(value.const is not None for value in operands)
        if node.op in families.NORMS:
            return node.op in _SAFE_NORMS and self._is_narrow(node.inputs[0]) and node in policy.followers
        if node.op == "ReduceMean":
            return self._is_narrow(node.inputs[0]) and node.output in policy.narrow
        return node in policy.followers

    def _narrow_positions(self, node: Node) -> tuple[set[int], list[Value]]:
        """The inputs and the outputs that have the node's main type, if that is to be narrow."""
        if self._dtype != FLOAT16 or node.domain or not (node.inputs and node.outputs[0]):
            return set(), []
        if not _is_single(node.output) or not self._may_be_narrow(node):
            return set(), []
        schema = defs.get_schema(node.op, node.opset)
        main = schema.outputs[0].type_str
        # RMSNormalization has one type parameter for its data and another for its result.
        data_types = main, schema.inputs[0].type_str
        inputs = {n for n in range(len(node.inputs)) if _formal(schema.inputs, n) in data_types}
        outputs = [v for n, v in enumerate(node.outputs) if v and _formal(schema.outputs, n) == main]
        values = [value for position in inputs if (value := node.inputs[position])]
        allowed = "tensor(float16)" in schema.outputs[0].types and all(map(self._can_narrow, values))
        return (inputs, outputs) if allowed else (set(), [])

    def _can_narrow(self, value: Value) -> bool:
        if value.const is None or value in self._weights:
            return self._is_narrow(value) or _is_single(value)
        return _is_single(value) and bool((abs(value.const) <= np.finfo(FLOAT16).max).all())

    def _typed(self, value: Value, is_narrow: bool, graph: Graph, casts: ChainMap[Value, Value]) -> Value:
        """The value as a narrow reader needs it, or as the others do."""
        if value.const is not None:
            if not (is_narrow and _is_single(value)) and value not in self._weights:
                return value
            if value not in self._narrow_constants:
                self._narrow_constants[value] = Value.constant(value.const.astype(self._dtype), value.name)
                self._narrowed.add(self._narrow_constants[value])
            value = self._narrow_constants[value]
        if is_narrow == (value in self._narrowed) or (is_narrow and not _is_single(value)):
            return value
        if value not in casts:
            dtype = self._dtype if is_narrow else FLOAT32
            casts[value] = Value(f"{value.name}_{dtype.name}", dtype, value.shape)
            to = helper.np_dtype_to_tensor_dtype(dtype)
            graph.nodes.append(Node("Cast", [value], [casts[value]], {"to": to}, opset=self._opset))
        return casts[value]


def _formal(parameters: Sequence[defs.OpSchema.FormalParameter], position: int) -> str:
    """The type parameter at a position. The last parameter may stand for many."""
    return parameters[min(position, len(parameters) - 1)].type_str
