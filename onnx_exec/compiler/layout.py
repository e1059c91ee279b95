"""Where a tensor's elements lie. Views compose into index expressions and move no data."""

from dataclasses import dataclass

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.graph import Node, Value
from onnx_exec.ir.indexing import Axis, Index, dense_strides, dot, reshape_index
from onnx_exec.ir.shapes import Shape
from onnx_exec.ir.sizes import Size
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer


def shape_of(value: Value) -> Shape:
    return value.shape  # type: ignore[return-value]


def dtype_of(value: Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype


def operands(node: Node) -> list[Value]:
    """A primitive leaves no input out."""
    return node.inputs  # type: ignore[return-value]


@dataclass(frozen=True)
class Home:
    """A tensor's place in a buffer."""

    buffer: Buffer
    strides: Index
    offset: Size = 0

    @staticmethod
    def dense(shape: Shape, dtype: np.dtype, order: list[int] | None = None) -> "Home":
        return Home(Buffer(dtype, sizes.product(shape)), dense_strides(shape, order or range(len(shape))))

    @staticmethod
    def constant(array: np.ndarray, dtype: np.dtype | None = None) -> "Home":
        """Weights keep the order that they have on the host, so a transposed one is not copied."""
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        ordered = array.transpose(order)
        buffer = Buffer.constant(ordered if ordered.flags.c_contiguous else ordered.copy(), dtype)
        return Home(buffer, dense_strides(array.shape, order))

    def is_like(self, other: "Home") -> bool:
        """Whether each element has the same type and address in both."""
        alike = sizes.same_shape((self.offset, *self.strides), (other.offset, *other.strides))
        return alike and self.buffer.dtype == other.buffer.dtype

    def address(self, index: Index) -> Size:
        return self.offset + dot(index, self.strides)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The element of an operand of this shape that an elementwise result at `index` reads."""
    trailing = index[len(index) - len(shape) :]
    # A symbolic extent that is 1 in this call may have been broadcast, so the plan is guarded by that.
    single = (sizes.hint(extent) == 1 and extent == 1 for extent in shape)
    return tuple(0 if once else at for at, once in zip(trailing, single, strict=True))


def source_index(view: Node, index: Index) -> Index:
    """The element of a view's operand that the view shows at `index`."""
    shape = shape_of(operands(view)[0])
    if view.op == "reshape":
        return reshape_index(index, shape_of(view.output), shape)
    if view.op == "transpose":
        return tuple(index[view.attrs["axes"].index(axis)] for axis in range(len(index)))
    if view.op == "slice":
        axes = zip(index, view.attrs["starts"], view.attrs["steps"], strict=True)
        return tuple(start + at * step for at, start, step in axes)
    return broadcast_index(index, shape)


def viewed_index(view: Node, index: Index) -> Index:
    """Where a reshape or a transpose shows its operand's element `index`."""
    if view.op == "reshape":
        return reshape_index(index, shape_of(operands(view)[0]), shape_of(view.output))
    return tuple(index[axis] for axis in view.attrs["axes"])


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def memory_order(address: Size, axes: list[Axis]) -> list[int]:
    """The axes, slowest first, as `address` runs through them. Row-major if it does not show that."""
    spreads = [np.inf if sizes.same(axis.extent, 1) else expr.spread(address, axis) for axis in axes]
    return list(range(len(axes))) if 0 in spreads else sorted(range(len(axes)), key=lambda n: -spreads[n])
