"""Types, shapes and the elements of shape tensors, found by tracing each node on symbolic sizes.

The symbols have no present value, so whatever tracing concludes holds for every call. Where it
cannot decide, the result gets new symbols, and inference goes on from those. Two things are assumed:
that the model runs at all, and that a computed size in a Reshape's target means itself when it is 0.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import numpy as np

from onnx_exec.errors import Error
from onnx_exec.interpreter.folding import Folder
from onnx_exec.interpreter.outlines import Outline, output_dtypes, output_outlines
from onnx_exec.interpreter.walk import is_tensor
from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.families import BROADCASTING, RECURRENT, REDUCTIONS, UNARY
from onnx_exec.ir.graph import Dim, Graph, Node, Value
from onnx_exec.ir.primitives import MAX_SIZES, from_sizes
from onnx_exec.ir.shapes import Shape, as_shape, reshaped
from onnx_exec.ir.sizes import Size, Sym, Symbol, Untraceable, same
from onnx_exec.ir.tensor import Tensor

# For each value of known rank: an array where its elements are known, a "sizes" tensor where they
# are symbolic, and otherwise an "input" tensor of its type and symbolic shape.
type Facts = dict[Value, Any]

# A longer expression gives way to a new symbol, which keeps the arithmetic quick.
_LONGEST_SIZE = 100


def infer(graph: Graph) -> Facts:
    """Set `dtype` and `shape` on the values that nodes write, and return the symbolic detail.

    In `shape`, a size that is not a number or one of the inputs' named sizes is None.
    """
    inference = _Inference()
    for value in graph.inputs:
        if not value.containers:
            outline = None if value.shape is None else [inference.named(dim) for dim in value.shape]
            inference.assume(value, value.dtype, outline)
    inference.walk(graph)
    return inference.facts


def known_elements(fact: Any) -> list[Size] | None:
    """The elements of a small tensor of sizes, in a flat list."""
    if isinstance(fact, Tensor):
        return list(fact.attrs["array"].flat) if fact.op == "sizes" else None
    return None if fact is None or fact.dtype.kind != "i" else fact.ravel().tolist()


class _Inference:
    def __init__(self) -> None:
        self.facts: Facts = {}
        self._dtypes: dict[Value | None, np.dtype] = {}
        self._interpreter = Folder(running=False)
        self._numbers = count()
        self._symbols: dict[Hashable, Sym] = {}
        self._names: dict[str, str] = {}
        # The sizes that each symbol for a broadcast stands for.
        self._joined: dict[str, frozenset[str]] = {}

    def named(self, dim: Dim) -> Size | None:
        if not isinstance(dim, str):
            return dim
        symbol = self._symbol(("named", dim))
        self._names[repr(symbol)] = dim
        return symbol

    def assume(self, value: Value, dtype: np.dtype | None, outline: Outline) -> None:
        if dtype is not None:
            self._dtypes[value] = dtype
        if dtype is None or outline is None:
            return
        fact = self.facts[value] = Tensor("input", [], dtype, [self._extent(size) for size in outline])
        if dtype == dtypes.INT64 and fact.ndim <= 1 and _is_small(fact):
            # It may become part of a shape, whose other parts should stay known.
            unknowns = [self._symbol(low=-np.inf) for _ in range(int(fact.size))]
            self.facts[value] = from_sizes(np.array(unknowns, object).reshape(list(map(int, fact.shape))))

    def walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.subgraphs():
                self._control_flow(node)
            elif not self._trace(node):
                types = output_dtypes(node, [self._dtype(value) for value in node.inputs])
                outlines = output_outlines(node, [self._fact(value) for value in node.inputs])
                for value, dtype, outline in zip(node.outputs, types, outlines):
                    if value:
                        self.assume(value, dtype, outline)
            for value in node.writes():
                self._annotate(value)

    def _symbol(self, key: Hashable = None, low: float = 0) -> Sym:
        """A new symbol, or the one that `key` was given before."""
        if key is None or key not in self._symbols:
            self._symbols[key] = Symbol(f"s{next(self._numbers)}", low).size
        return self._symbols[key]

    def _extent(self, size: Size | None) -> Size:
        """The size of an axis, in a form that is short and plainly not negative."""
        if size is None:
            return self._symbol()
        if isinstance(size, Sym) and not sizes.sole_atom(size) and len(repr(size)) > _LONGEST_SIZE:
            return self._symbol(repr(size))
        return self._symbol(repr(size)) if sizes.bounds(size)[0] < 0 else size

    def _fact(self, value: Value | None) -> Any:
        if value is None or value.const is None:
            return value and self.facts.get(value)
        # Weights are never read.
        return value.const if value.const.size <= MAX_SIZES else _opaque(value.const)

    def _dtype(self, value: Value | None) -> np.dtype | None:
        return value.dtype if value and value.const is not None else self._dtypes.get(value)

    def _annotate(self, value: Value) -> None:
        value.dtype = self._dtypes.get(value, value.dtype)
        if value in self.facts:
            shape = self.facts[value].shape
            value.shape = tuple(self._names.get(repr(n)) if isinstance(n, Sym) else n for n in shape)

    def _trace(self, node: Node) -> bool:
        inputs = [self._fact(value) for value in node.inputs]
        # Tracing a recurrent operator would take a step for each element of the sequence.
        if node.op in RECURRENT or any(value and x is None for value, x in zip(node.inputs, inputs)):
            return False
        try:
            results = self._results(node, inputs)
        except (Untraceable, Error, ValueError, ZeroDivisionError):
            return False
        for value, result in zip(node.writes(), results, strict=True):
            if is_tensor(result):
                self._record(value, result)
        return True

    def _results(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.op in BROADCASTING or node.op in UNARY or node.op in REDUCTIONS:
            # Integers from the data may overflow or round, which arithmetic on symbols would miss.
            inputs = [_opaque(x) if _holds_data(x) else x for x in inputs]
        if not node.domain and len(inputs) > 1:
            x, target = inputs[0], known_elements(inputs[1])
            if node.op == "Reshape" and target is not None:
                return [self._reshape(x, target, node.attrs.get("allowzero", 0))]
            if node.op == "Expand" and target is not None and not isinstance(inputs[1], np.ndarray):
                return [Tensor("input", [], x.dtype, self._broadcast([x.shape, as_shape(target)]))]
            if node.op in (*BROADCASTING, "MatMul") and not node.attrs.get("broadcast"):
                inputs = self._aligned(inputs, spared=2 if node.op == "MatMul" else 0)
        stand_ins = [value and Value() for value in node.inputs]
        env = {value: x for value, x in zip(stand_ins, inputs) if value}
        call = Node(node.op, stand_ins, node.outputs, node.attrs, node.domain, node.opset, body=node.body)
        self._interpreter.evaluate(call, env)
        return [env[value] for value in node.writes()]

    def _record(self, value: Value, result: Any) -> None:
        result = result.attrs["array"] if isinstance(result, Tensor) and result.op == "const" else result
        self.assume(value, result.dtype, result.shape)
        if _is_small(result) and (isinstance(result, np.ndarray) or result.op == "sizes"):
            self.facts[value] = result

    def _reshape(self, x: Any, target: list[Size], allow_zero: int) -> Any:
        if not allow_zero:
            target = [x.shape[n] if n < x.ndim and same(size, 0) else size for n, size in enumerate(target)]
        # A computed size that may be negative may be the -1.
        target = [self._symbol() if isinstance(n, Sym) and sizes.bounds(n)[0] < 0 else n for n in target]
        shape = reshaped(x.shape, tuple(target))
        if known_elements(x) is not None and not any(isinstance(size, Sym) for size in shape):
            return x.reshape(shape)
        return Tensor("input", [], x.dtype, shape)

    def _broadcast(self, shapes: Sequence[Shape]) -> Shape:
        result = []
        for axis in range(-max(map(len, shapes)), 0):
            given = {repr(s[axis]): s[axis] for s in shapes if len(s) >= -axis and not same(s[axis], 1)}
            numbers = [size for size in given.values() if isinstance(size, int)]
            if numbers or len(given) <= 1:
                result.append([*numbers, *given.values(), 1][0])
            else:
                parts = frozenset().union(*(self._joined.get(name, [name]) for name in given))
                result.append(self._symbol(parts))
                self._joined[repr(result[-1])] = parts
        return tuple(result)

    def _aligned(self, inputs: list[Any], spared: int) -> list[Any]:
        """The inputs, broadcast along all but the last `spared` axes, which tracing cannot do unaided."""
        heads = [x.shape[: max(x.ndim - spared, 0)] for x in inputs]
        joint = self._broadcast(heads)
        return [
            Tensor("input", [], x.dtype, (*joint, *x.shape[len(head) :]))
            if any(isinstance(size, Sym) for size in head)
            else x
            for x, head in zip(inputs, heads)
        ]

    def _control_flow(self, node: Node) -> None:
        for graph in node.subgraphs():
            for value in graph.inputs:
                # A carried value may change shape from step to step, whatever the file declares.
                self.assume(value, None if value.containers else value.dtype, None)
            self.walk(graph)
        if node.op not in ("If", "Loop", "Scan"):
            return
        results = zip(*(graph.outputs[-len(node.outputs) :] for graph in node.subgraphs()))
        if node.op != "If" and len(node.attrs["body"].outputs) != len(node.outputs) + (node.op == "Loop"):
            return
        for output, choices in zip(node.outputs, results):
            if output and not choices[0].containers:
                outline = _either([self._fact(choice) for choice in choices]) if node.op == "If" else None
                self.assume(output, self._dtype(choices[0]), outline)


def _is_small(x: Any) -> bool:
    return all(isinstance(size, int) for size in x.shape) and x.size <= MAX_SIZES


def _holds_data(fact: Any) -> bool:
    return any(symbol.low < 0 for size in known_elements(fact) or () for symbol in sizes.symbols(size))


def _opaque(array: Any) -> Tensor:
    return Tensor("input", [], array.dtype, array.shape)


def _either(facts: list[Any]) -> Outline:
    """What the results of two branches have in common."""
    first, second = facts
    if first is None or second is None or first.ndim != second.ndim:
        return None
    return [a if same(a, b) else None for a, b in zip(first.shape, second.shape)]
