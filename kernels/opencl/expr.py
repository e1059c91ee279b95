"""Expressions for one element of a tensor, in terms of loop axes. Fusion is their composition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, estimate, flatten, index_of, recombine, stride
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.ir.source import Source
from onnx_exec.kernels.opencl.buffers import Buffer

# Holds where 0 <= index < extent.
Condition = tuple[Size, Size]


class Expr:
    """`args` are the expressions and `indices` the integer polynomials that this one is made of."""

    __slots__ = ("args", "axes", "dtype", "indices")

    def __init__(self, dtype: np.dtype, args: Sequence[Expr] = (), indices: Sequence[Size] = ()) -> None:
        self.dtype, self.args, self.indices = dtype, tuple(args), tuple(indices)
        # The loop axes that the value varies with.
        self.axes: frozenset[Symbol] = frozenset().union(*(arg.axes for arg in args), *map(axes_in, indices))

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return self


class Indirect(Symbol):
    """An index read from memory. If negative it counts from the end. A bad one is clamped and flagged."""

    __slots__ = ("extent", "source")

    def __init__(self, name: str, source: Expr, extent: Size) -> None:
        super().__init__(name, 0, extent)
        self.source, self.extent = source, extent


def axes_in(size: Size) -> frozenset[Symbol]:
    found = (s.source.axes if isinstance(s, Indirect) else [s] for s in sizes.symbols(size) if s.hint is None)
    return frozenset().union(*found)


def indirects(size: Size) -> list[Indirect]:
    return sorted((s for s in sizes.symbols(size) if isinstance(s, Indirect)), key=lambda s: s.name)


class Const(Expr):
    __slots__ = ("value",)

    def __init__(self, value: Any, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.value = value


class Position(Expr):
    """An index or a size, as a number."""

    __slots__ = ()

    def __init__(self, size: Size, dtype: np.dtype = dtypes.INT32) -> None:
        super().__init__(dtype, indices=[size])

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return Position(indices[0], self.dtype)


class Load(Expr):
    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, address: Size) -> None:
        super().__init__(dtypes.widened(buffer.dtype), indices=[address])
        self.buffer = buffer

    @property
    def address(self) -> Size:
        return self.indices[0]

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return Load(self.buffer, indices[0])


class Call(Expr):
    """An elementwise function. Narrow floats are held as float32; "float16" and "bfloat16" round to them."""

    __slots__ = ("function",)

    def __init__(self, function: str, args: Sequence[Expr], dtype: np.dtype | None = None) -> None:
        super().__init__(dtype or args[-1].dtype, args)
        self.function = function

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return Call(self.function, args, self.dtype)


class UserCall(Expr):
    """A user's function of scalars and of `Dense` tensors."""

    __slots__ = ("source",)

    def __init__(self, source: Source, args: Sequence[Expr], dtype: np.dtype) -> None:
        super().__init__(dtype, args)
        self.source = source

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return UserCall(self.source, args, self.dtype)


class Dense(Expr):
    """A whole row-major tensor, which a user's function gets as a pointer and a shape."""

    __slots__ = ("buffer", "shape")

    def __init__(self, buffer: Buffer, shape: Sequence[Size]) -> None:
        super().__init__(buffer.dtype)
        self.buffer, self.shape = buffer, shape


def cast(x: Expr, dtype: np.dtype) -> Expr:
    return x if x.dtype == dtype else Call("cast", [x], dtype)


class Guarded(Expr):
    """`inside` where all the conditions hold, else `outside`. Only the chosen one is evaluated."""

    __slots__ = ("extents",)

    def __init__(self, conditions: Sequence[Condition], inside: Expr, outside: Expr) -> None:
        super().__init__(inside.dtype, [inside, outside], [index for index, _ in conditions])
        self.extents = [extent for _, extent in conditions]

    @property
    def conditions(self) -> list[Condition]:
        return list(zip(self.indices, self.extents, strict=True))

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return guarded(list(zip(indices, self.extents, strict=True)), *args)


def guarded(conditions: Sequence[Condition], inside: Expr, outside: Expr) -> Expr:
    needed = [condition for condition in conditions if not sizes.within(*condition)]
    return Guarded(needed, inside, outside) if needed else inside


def unguarded(x: Expr) -> tuple[list[Condition], Expr]:
    return (x.conditions, x.args[0]) if isinstance(x, Guarded) else ([], x)


class Slot(Expr):
    """A value that the template supplies, such as the sum that an epilogue starts from."""

    __slots__ = ()

    def __init__(self, dtype: np.dtype, axes: Sequence[Axis]) -> None:
        super().__init__(dtype)
        self.axes = frozenset(axes)


class Reduce(Expr):
    """The terms `body` along the axes `over`, combined by add, multiply, maximum or minimum."""

    __slots__ = ("function", "over")

    def __init__(self, function: str, body: Expr, over: Sequence[Axis]) -> None:
        super().__init__(body.dtype, [body])
        self.function, self.over = function, list(over)
        self.axes -= set(over)

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return Reduce(self.function, args[0], self.over)


def identity(function: str, dtype: np.dtype) -> Const:
    neutral = {"add": 0, "multiply": 1}.get(function)
    return Const(dtypes.extreme(dtype, function == "minimum") if neutral is None else neutral, dtype)


class Store(Expr):
    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, address: Size, value: Expr) -> None:
        super().__init__(value.dtype, [value], [address])
        self.buffer = buffer

    @property
    def address(self) -> Size:
        return self.indices[0]

    @property
    def value(self) -> Expr:
        return self.args[0]

    def remade(self, args: Sequence[Expr], indices: Sequence[Size]) -> Expr:
        return Store(self.buffer, indices[0], args[0])


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every expression under the roots once, operands first."""
    return _unseen(roots, set())


def _unseen(roots: Iterable[Expr], seen: set[Expr]) -> Iterator[Expr]:
    for x in roots:
        if x not in seen:
            seen.add(x)
            sources = (symbol.source for index in x.indices for symbol in indirects(index))
            yield from _unseen((*x.args, *sources), seen)
            yield x


def rewriter(
    values: Mapping[Any, Size] | None = None, replacements: Mapping[Expr, Expr] | None = None
) -> Callable[[Any], Any]:
    """A function that replaces axes by `values`, and whole subexpressions, and keeps sharing."""
    return _Rewriter(dict(values or {}), dict(replacements or {})).rewrite


class _Rewriter:
    def __init__(self, bound: dict[Any, Size], done: dict[Expr, Expr]) -> None:
        self._bound, self._done = bound, done

    def _index(self, size: Size) -> Size:
        for symbol in indirects(size):
            if symbol not in self._bound:
                self._bound[symbol] = Indirect(symbol.name, self.rewrite(symbol.source), symbol.extent).size
        return recombine(sizes.substitute(size, self._bound))

    def rewrite(self, x: Any) -> Any:
        if x not in self._done:
            args, indices = [self.rewrite(arg) for arg in x.args], [self._index(size) for size in x.indices]
            unchanged = all(a is b for a, b in zip((*args, *indices), (*x.args, *x.indices), strict=True))
            self._done[x] = x if unchanged else x.remade(args, indices)
        return self._done[x]


def step_along(size: Size, axis: Symbol) -> Size | None:
    """The steady stride of an address along an axis, if it has one."""
    return None if any(axis in symbol.source.axes for symbol in indirects(size)) else stride(size, axis)


def spread(address: Size, axis: Axis) -> float:
    """How far an address moves per step of an axis on average, which orders axes as memory does."""

    def at(last: int) -> int:
        values: dict[Symbol, Size] = {s: 0 for s in sizes.symbols(address) if s.hint is None}
        for symbol in indirects(address):
            values[symbol] = estimate(symbol.extent) - 1 if last and axis in symbol.source.axes else 0
        return estimate(sizes.substitute(address, {**values, axis: last}))

    step = step_along(address, axis)
    last = max(estimate(axis.extent) - 1, 1)
    return abs(at(last) - at(0)) / last if step is None else abs(estimate(step))


def merge_axes(axes: Sequence[Axis], *roots: Expr) -> tuple[list[Axis], dict[Symbol, Size]]:
    """Join neighbouring axes that every index runs through as one, and drop those of extent 1.

    Returns the new axes, and the values of the old ones for `rewriter`.
    """
    indices = [index for x in walk(*roots) for index in x.indices]

    def adjoin(outer: Axis, inner: Axis) -> bool:
        for index in indices:
            big, small = step_along(index, outer), step_along(index, inner)
            if big is None or small is None or not sizes.same(big, small * inner.extent):
                return False
        return True

    runs: list[list[Axis]] = []
    for axis in axes:
        if sizes.same(axis.extent, 1):
            continue
        if runs and adjoin(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged, values = [], dict[Symbol, Size]()
    for run in runs:
        merged.append(Axis(run[-1].name, sizes.product(a.extent for a in run)) if len(run) > 1 else run[0])
        if len(run) > 1:
            values.update({**dict.fromkeys(run, 0), run[-1]: merged[-1].size})
    return merged, values


def constant_view(x: Expr, axes: Sequence[Axis]) -> np.ndarray | None:
    """The array with one axis per `axes` that `x` reads, if it is a plain view of weights."""
    if not isinstance(x, Load) or x.buffer.contents is None or x.buffer.contents.pack or x.axes - set(axes):
        return None
    steps = [step_along(x.address, axis) for axis in axes]
    start = sizes.substitute(x.address, dict.fromkeys(axes, 0))
    shape: list[Any] = [axis.extent for axis in axes]
    if not all(isinstance(number, int) for number in (*steps, *shape, start)):
        return None
    flat = x.buffer.contents.source.reshape(-1)[int(start) :]
    strides = [int(step or 0) * flat.strides[0] for step in steps]
    return np.lib.stride_tricks.as_strided(flat.view(f"u{flat.itemsize}"), shape, strides).view(flat.dtype)


def repacked(x: Expr, axes: Sequence[Axis]) -> Expr:
    """If `x` reads weights, the same read from a copy that is laid out along `axes`."""
    view = constant_view(x, axes)
    return x if view is None else Load(Buffer.constant(view), flatten(index_of(axes), view.shape))


def heaviest_load(x: Expr) -> Load | None:
    loads = [part for part in walk(x) if isinstance(part, Load)]
    return max(loads, key=lambda load: (len(load.axes), load.buffer.contents is None), default=None)
