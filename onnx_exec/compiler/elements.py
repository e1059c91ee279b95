"""The expression for one element of a value, through all the primitives that are not stored."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnx_exec.compiler.layout import Home, broadcast_index, dtype_of, operands, shape_of, source_index
from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.graph import Node, Value
from onnx_exec.ir.indexing import Axis, Index, flatten, magnitude
from onnx_exec.ir.primitives import VIEWS
from onnx_exec.ir.sizes import Size
from onnx_exec.ir.source import Source
from onnx_exec.kernels.opencl.expr import (
    Call,
    Const,
    Expr,
    Indirect,
    Load,
    Position,
    Reduce,
    UserCall,
    cast,
    guarded,
    indirects,
    walk,
)

_ON_POSITIONS: dict[str, Callable[[Any, Any], Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}
_INDEX_TYPES = (dtypes.INT32, dtypes.INT64)


class Elements:
    """Builds the expressions of one step, and notes the ONNX nodes that they come from."""

    def __init__(self, producers: Mapping[Value, Node], home: Callable[[Value], Home | None]) -> None:
        self.producers, self.home = producers, home
        # Values that the step's template computes itself.
        self.supplied: dict[Value, Callable[[Index], Expr]] = {}
        self.nodes: dict[Node, None] = {}
        self._known: dict[tuple[Value, Index], Expr] = {}
        self._names = 0

    def at(self, value: Value, index: Index) -> Expr:
        key = value, index
        if key not in self._known:
            self._known[key] = self._read(value, index)
        return self._known[key]

    def broadcast_at(self, value: Value, index: Index) -> Expr:
        return self.at(value, broadcast_index(index, shape_of(value)))

    def _read(self, value: Value, index: Index) -> Expr:
        if value in self.supplied:
            return self.supplied[value](index)
        if value.const is not None and (plain := _plain_constant(value.const, index)):
            return plain
        if home := self.home(value):
            return Load(home.buffer, home.address(index))
        return self.compute(self.producers[value], index)

    def compute(self, node: Node, index: Index) -> Expr:
        """The element that a node produces, whether or not its result is stored."""
        if node.op in VIEWS:
            return self.at(operands(node)[0], source_index(node, index))
        result = getattr(self, f"_{node.op}")(node, index)
        self.nodes[node] = None
        return result

    def _name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def _iota(self, node: Node, index: Index) -> Expr:
        return Position(index[0], dtypes.INT64)

    def _sizes(self, node: Node, index: Index) -> Expr:
        dtype, flat = dtypes.widened(dtype_of(node.output)), flatten(index, shape_of(node.output))
        elements = [_position(size, dtype) or Const(int(size), dtype) for size in node.attrs["array"].flat]
        if isinstance(flat, int):
            return elements[min(max(flat, 0), len(elements) - 1)]
        result: Expr = elements[-1]
        for n, element in reversed(list(enumerate(elements[:-1]))):
            result = guarded([(flat - n, 1)], element, result)
        return result

    def _elementwise(self, node: Node, index: Index) -> Expr:
        function, declared = node.attrs["function"], dtype_of(node.output)
        args, dtype = [self.broadcast_at(x, index) for x in operands(node)], dtypes.widened(declared)
        if isinstance(function, Source):
            return UserCall(function, args, dtype)
        if function in ("erf", "tanh", "sigmoid"):
            args = [by_reciprocal(args[0])]
        if function == "divide" and _is_gated(args[0]):
            return by_reciprocal(Call(function, args, dtype))
        if function != "cast":
            return _on_positions(function, args, dtype) or Call(function, args, dtype)
        (x,) = args
        if dtype == dtypes.FLOAT32 and (steps := _before_quantising(x)):
            x = steps
        if isinstance(x, Position) and x.dtype in _INDEX_TYPES:
            x = Position(x.indices[0], dtype) if dtype != dtypes.BOOL else x
        # Narrow floats stay float32 in registers, except where the model itself asks for the rounding.
        rounds = declared != dtype and node.origin is not None and node.origin.op in ("Cast", "CastLike")
        return Call(declared.name, [cast(x, dtype)]) if rounds else cast(x, dtype)

    def _pad(self, node: Node, index: Index) -> Expr:
        x, fill = operands(node)
        inner = tuple(at - start for at, start in zip(index, node.attrs["starts"], strict=True))
        axes = zip(inner, shape_of(x), shape_of(node.output), strict=True)
        conditions = [(at, extent) for at, extent, padded in axes if not sizes.same(extent, padded)]
        return guarded(conditions, self.at(x, inner), self.at(fill, ()))

    def _concat(self, node: Node, index: Index) -> Expr:
        axis = node.attrs["axis"]
        end, result = shape_of(node.output)[axis], None
        for part in reversed(operands(node)):
            extent = shape_of(part)[axis]
            at, end = index[axis] - (end - extent), end - extent
            element = self.at(part, (*index[:axis], at, *index[axis + 1 :]))
            result = element if result is None else guarded([(at, extent)], element, result)
        assert result is not None
        return result

    def picked(self, indices: list[Value], index: Index, extents: tuple[Size, ...]) -> Index:
        """The positions that index tensors hold at `index`."""
        found = []
        for tensor, extent in zip(indices, extents, strict=False):
            source = self.broadcast_at(tensor, index)
            known = _as_size(source)
            safe = known is not None and sizes.within(known, extent)
            found.append(
                known if safe and known is not None else Indirect(self._name("picked"), source, extent).size
            )
        return tuple(found)

    def _gather(self, node: Node, index: Index) -> Expr:
        x, *indices = operands(node)
        axis, shape = node.attrs["axis"], shape_of(x)
        end = len(index) - (len(shape) - axis - len(indices))
        picked = self.picked(indices, index[axis:end], shape[axis:])
        element = self.at(x, (*index[:axis], *picked, *index[end:]))
        # An index is checked even where the element does not depend on it, as in a table of one row.
        used = {symbol for part in walk(element) for at in part.indices for symbol in indirects(at)}
        for at in picked:
            if not used.issuperset(indirects(at)):
                element = Call("second", [Position(at), element])
        return element

    def _reduce(self, node: Node, index: Index) -> Expr:
        (x,) = operands(node)
        over = {axis: Axis(self._name("r"), shape_of(x)[axis]) for axis in node.attrs["axes"]}
        body = self.at(x, tuple(over[n].index if n in over else at for n, at in enumerate(index)))
        return Reduce(node.attrs["function"], body, list(over.values()))


def by_reciprocal(x: Expr) -> Expr:
    """A division by a constant as a multiplication, for where the last bit cannot matter."""
    if isinstance(x, Call) and x.function == "add":
        args = [by_reciprocal(x.args[0]), x.args[1]]
        return x if args[0] is x.args[0] else x.remade(args, ())
    if isinstance(x, Call) and x.function == "divide" and x.dtype == dtypes.FLOAT32:
        divisor = x.args[1]
        if isinstance(divisor, Const) and 1e-30 < abs(divisor.value) < 1e30:
            return Call("multiply", [x.args[0], Const(1 / divisor.value, x.dtype)])
    return x


def _is_gated(x: Expr) -> bool:
    """Whether it is a product with a clamped factor, as a spelled-out hard swish is before it divides."""
    if not (isinstance(x, Call) and x.function == "multiply"):
        return False
    return any(isinstance(factor, Call) and factor.function == "minimum" for factor in x.args)


def _before_quantising(x: Expr) -> Expr | None:
    """If `x` is a cast of a float that was rounded, shifted and clamped to fit it, that float."""
    if not (isinstance(x, Call) and x.function == "cast" and x.dtype.kind in "iu" and x.dtype.itemsize <= 2):
        return None
    part, bounds = x.args[0], {}
    while isinstance(part, Call) and part.function in ("minimum", "maximum", "add"):
        number = part.args[1]
        if (
            not isinstance(number, Const)
            or number.value % 1 != 0
            or part.function in bounds
            or "add" in bounds
        ):
            return None
        bounds[part.function], part = number.value, part.args[0]
    limits = np.iinfo(x.dtype)
    fits = all(limits.min <= bounds.get(name, np.inf) <= limits.max for name in ("minimum", "maximum"))
    return x.args[0] if fits and isinstance(part, Call) and part.function == "rint" else None


def _plain_constant(array: np.ndarray, index: Index) -> Expr | None:
    """A constant that needs no buffer: one number, or evenly spaced integers."""
    dtype = dtypes.widened(array.dtype)
    if array.size <= 1:
        return Const(array.astype(dtype).item() if array.size else 0, dtype)
    if dtype in _INDEX_TYPES and array.size == max(array.shape) and 0 <= array.min() <= array.max() < 2**30:
        first, second = map(int, array.flat[:2])
        if np.array_equal(array.ravel(), first + (second - first) * np.arange(array.size)):
            return Position(first + (second - first) * flatten(index, array.shape), dtype)
    return None


def _as_size(x: Expr) -> Size | None:
    if x.dtype not in _INDEX_TYPES:
        return None
    if isinstance(x, Const):
        return x.value if abs(x.value) < 2**20 else None
    return x.indices[0] if isinstance(x, Position) else None


def _on_positions(function: str, args: list[Expr], dtype: np.dtype) -> Expr | None:
    """Keep arithmetic on indices as a polynomial, where that cannot overflow 32 bits."""
    known = [_as_size(arg) for arg in args]
    if function not in _ON_POSITIONS or any(size is None for size in known):
        return None
    left, right = known
    if function in ("floor_divide", "remainder") and not (isinstance(right, int) and right > 0):
        return None
    return _position(_ON_POSITIONS[function](left, right), dtype)


def _position(size: Size, dtype: np.dtype) -> Expr | None:
    """Kernels work out a position in 32 bits, so the plan is guarded by its fitting in them."""
    return Position(size, dtype) if magnitude(size) < 2**31 else None
