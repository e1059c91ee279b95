"""Computing on constants ahead of a run, within a limit that is checked before anything is allocated.

Tracing a node gives the size of its results and of its temporaries without computing them. That is
trusted only for the operators listed here, whose array code makes no table that tracing misses.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_exec.errors import Error
from onnx_exec.interpreter.walk import Environment, Interpreter, is_tensor, read
from onnx_exec.ir import families
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.primitives import lift
from onnx_exec.ir.sizes import Untraceable
from onnx_exec.ir.tensor import Tensor, ancestry
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.ops.registry import lookup

# One pass over a graph may fold this many bytes, and this many times its constants.
BASE_BYTES, TIMES_CONSTANTS = 256 << 20, 16
# A longer range in a node that is not folded is computed on the device.
LONGEST_TABLE = 4096
# Tracing sees the elements of constants up to this size, which includes all shapes, axes and scales.
_READ_BYTES = 64 << 10
# Arithmetic on shapes stays below this, and is not worth tracing.
_TRIVIAL_BYTES = 1024
# A product's terms take no memory but time. This many count as a byte.
_TERMS_PER_BYTE = 256
# The primitives that NumPy does without a copy.
_FREE = ("input", "const", "broadcast", "transpose", "slice")

# These may resist tracing, but make at most an int64 for each axis of each element that they are given.
_BOUNDED = families.UNARY | families.names(
    """BitCast CastLike Compress Concat Det Flatten NonZero Reshape Shape Size Slice Squeeze TopK Transpose
    Unique Unsqueeze"""
)
_FORESEEABLE = _BOUNDED.union(
    *(families.VIEWS, families.BROADCASTING, families.REDUCTIONS, families.NORMS),
    families.names(
        """ArgMax ArgMin BitShift Clip ConstantOfShape Conv CumProd CumSum DequantizeLinear Einsum EyeLike
        Gemm LogSoftmax LpNormalization MatMul OneHot Pad PRelu QuantizeLinear Range Resize Scatter
        ScatterElements ScatterND Softmax Trilu Upsample"""
    ),
)


def held_bytes(x: Any) -> int:
    """The memory behind an array or a traced tensor, which is little for a broadcast one."""
    if isinstance(x, np.ndarray):
        return x.itemsize * math.prod(size for size, stride in zip(x.shape, x.strides) if stride)
    return held_bytes(x.args[0]) if x.op in ("broadcast", "transpose") else full_bytes(x)


def full_bytes(x: Any) -> int:
    return x.size * x.dtype.itemsize


class Allowance:
    """What is left of the bytes that folding may create in one pass over a graph."""

    def __init__(self, graph: Graph | None = None) -> None:
        self.left, self._credited = BASE_BYTES, set[Value]()
        for inner in graph.walk() if graph else ():
            for node in inner.nodes:
                self.credit(node)

    def credit(self, node: Node) -> None:
        """Grow with the constants that the node reads."""
        for value in node.inputs:
            if value and value.const is not None and value not in self._credited:
                self._credited.add(value)
                self.left += TIMES_CONSTANTS * held_bytes(value.const)

    def take(self, nbytes: int) -> bool:
        fits = nbytes <= max(self.left, 0)
        self.left -= nbytes * fits
        return fits


@dataclass
class Forecast:
    # The bytes of the largest tensor that computing the node takes.
    cost: int
    # The traced results, if it can be traced.
    results: list[Any]


def forecast(node: Node, arrays: list[Any]) -> Forecast | None:
    """What a node would make of these inputs, or None if only running it would tell."""
    if node.domain or node.op not in _FORESEEABLE:
        return None
    bound = sum(8 * max(x.ndim, 1) * x.size for x in arrays if x is not None)
    if node.op in _BOUNDED and bound <= _TRIVIAL_BYTES:
        return Forecast(0, [])
    inputs = [value and Value() for value in node.inputs]
    try:
        env = {value: _stand_in(x) for value, x in zip(inputs, arrays) if value}
        with xp.ranges_traced_beyond(0):
            Interpreter().evaluate(replace(node, inputs=inputs), env)
    except (Untraceable, Error):
        return Forecast(bound, []) if node.op in _BOUNDED else None
    results = [env[value] for value in node.writes()]
    made = [x for x in ancestry([x for x in results if isinstance(x, Tensor)]) if x.op not in _FREE]
    return Forecast(max(map(_cost, made), default=0), results)


def _stand_in(array: np.ndarray) -> Tensor:
    return lift(array) if held_bytes(array) <= _READ_BYTES else Tensor("input", [], array.dtype, array.shape)


def _cost(x: Tensor) -> int:
    """Broadcast operands count in full, since reading them takes time and often a copy."""
    cost = max(full_bytes(tensor) for tensor in (x, *x.args) if tensor is x or tensor.op != "input")
    if x.op == "matmul":
        return max(cost, x.size * x.args[0].shape[-1] // _TERMS_PER_BYTE)
    if x.op == "conv":
        image, weights = x.args
        padded = [size + sum(pads) for size, pads in zip(image.shape[2:], x.attrs["window"].pads)]
        terms = x.size * math.prod(weights.shape[1:])
        return max(cost, math.prod([*image.shape[:2], *padded]) * x.dtype.itemsize, terms)
    return cost


class Folder(Interpreter):
    """Traces nodes, and computes those whose inputs are all arrays for as long as the allowance lasts.

    Past it, such a node is traced like any other, or raises `Untraceable`. A node without a forecast is
    computed only if the model is `running`, when the host would have to compute it anyway.
    """

    def __init__(self, running: bool) -> None:
        super().__init__()
        self.allowance, self.running = Allowance(), running

    def evaluate(self, node: Node, env: Environment) -> None:
        self.allowance.credit(node)
        inputs = [read(env, value) for value in node.inputs]
        # The nodes of a subgraph, or of the body that defines an operator, come here one by one.
        is_compound = node.subgraphs() or not lookup(node.domain, node.op, node.opset)
        if is_compound or not all(x is None or isinstance(x, np.ndarray) for x in inputs):
            with xp.ranges_traced_beyond(LONGEST_TABLE):
                super().evaluate(node, env)
            return
        expected = forecast(node, inputs)
        if expected and not self.allowance.take(expected.cost):
            # Large constants were traced as mere stand-ins.
            if not expected.results or any(x is not None and held_bytes(x) > _READ_BYTES for x in inputs):
                raise Untraceable("its result is too large to keep")
            env.update(zip(node.writes(), expected.results))
            return
        if not (expected or (self.running and self.allowance.left > 0)):
            raise Untraceable("the size of its result is not known beforehand")
        with xp.ranges_traced_beyond(math.inf):
            super().evaluate(node, env)
        if not expected:
            made = [env[value] for value in node.writes() if is_tensor(env[value])]
            self.allowance.left -= sum(map(held_bytes, made))
