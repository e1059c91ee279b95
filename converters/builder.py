"""Builds graphs of standard ONNX operators, for the formats that are translated into them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from onnx_exec.ir.cleanup import remove_dead
from onnx_exec.ir.graph import Graph, Model, Node, Value

OPSET = 21
# Slice bounds that lie beyond either end of any axis.
PAST_END, BEFORE_START = 2**63 - 1, -(2**63)


def as_value(x: Any) -> Value:
    """A value as it is, a NumPy array or scalar as a constant, and Python integers as int64 ones."""
    if isinstance(x, Value):
        return x
    return Value.constant(x if isinstance(x, np.ndarray | np.generic) else np.array(x, np.int64))


def permutation(source: str, target: str) -> list[int]:
    """The transposition from one layout to another, each spelled with a letter per axis."""
    return [source.index(letter) for letter in target]


class Builder:
    """`build("Add", x, y)` appends a node and returns its output. Attributes are keywords.

    The methods that rearrange or cast a constant do so at once, so weights stay plain constants.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # Given to the nodes appended from now on, so that errors name the source's operator.
        self.label = ""

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        return self.node(op, inputs, 1, **attrs)[0]

    def node(self, op: str, inputs: Iterable[Any], outputs: int, **attrs: Any) -> list[Value]:
        """Append a node with several outputs. Attributes that are None are left out."""
        results = [Value() for _ in range(outputs)]
        values = [None if x is None else as_value(x) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        attrs = {name: int(a) if isinstance(a, bool) else a for name, a in attrs.items() if a is not None}
        self.append(Node(op, values, [*results], attrs, opset=OPSET, name=self.label))
        return results

    def append(self, node: Node) -> None:
        self.nodes.append(node)

    def subgraph(self, inputs: list[Value], body: Callable[..., list[Value]]) -> Graph:
        """The graph of the nodes that `body(*inputs)` appends."""
        outer, label, self.nodes = self.nodes, self.label, []
        graph = Graph(inputs, [self("Identity", result) for result in body(*inputs)], self.nodes)
        self.nodes, self.label = outer, label
        return graph

    def model(self, inputs: list[Value], outputs: Mapping[Value, Value], name: str) -> Model:
        """A model of the nodes that `outputs`, from declaration to result, depend on."""
        nodes = [replace(node, inputs=[*node.inputs], attrs=dict(node.attrs)) for node in self.nodes]
        graph = Graph([*inputs], [*outputs.values()], nodes, name)
        remove_dead(graph)
        return Model(graph, [*outputs], {"": OPSET}, producer_name="onnx_exec")

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype is not None and x.dtype == dtype:
            return x
        if x.const is not None and np.can_cast(x.const.dtype, dtype):
            return Value.constant(x.const.astype(dtype), x.name)
        return self("Cast", x, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        if list(perm) == list(range(len(perm))):
            return x
        if x.const is not None:
            return Value.constant(x.const.transpose(perm).copy(), x.name)
        return self("Transpose", x, perm=list(perm))

    def reshape(self, x: Value, shape: Any) -> Value:
        """Reshape as NumPy does, where a size of 0 means 0."""
        shape = as_value(shape)
        if x.const is not None and shape.const is not None:
            return Value.constant(x.const.reshape(shape.const), x.name)
        has_no_zero = shape.const is not None and shape.const.all()
        return self("Reshape", x, shape, allowzero=None if has_no_zero else 1)

    def channels_first(self, op: str, x: Value, layout: str, *inputs: Any, **attrs: Any) -> Value:
        """Apply an operator that ONNX defines for NCHW to `x`, whose layout the result keeps."""
        standard = "nc" + layout.replace("n", "").replace("c", "")
        y = self(op, self.transpose(x, permutation(layout, standard)), *inputs, **attrs)
        return self.transpose(y, permutation(standard, layout))

    def flip(self, x: Value, axes: Sequence[int]) -> Value:
        count = len(axes)
        return self("Slice", x, [-1] * count, [BEFORE_START] * count, axes, [-1] * count) if count else x

    def pad_symmetric(self, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
        """Mirror padding that repeats the edge element, for which ONNX's Pad has no mode."""
        for axis, (head, tail) in enumerate(zip(before, after, strict=True)):
            first = [self("Slice", x, [head - 1], [BEFORE_START], [axis], [-1])] if head else []
            last = [self("Slice", x, [-1], [-1 - tail], [axis], [-1])] if tail else []
            if first or last:
                x = self("Concat", *first, x, *last, axis=axis)
        return x
