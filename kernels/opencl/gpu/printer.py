"""What the GPU templates add to the printer: packed narrow floats, early loads and guarded stores.

A GPU hides latency only among loads that no branch separates. So indices are clamped rather than
tested wherever that is possible, and only the store is guarded.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, estimate
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Call, Const, Expr, Guarded, Load, Reduce, Slot, Store
from onnx_exec.kernels.opencl.functions import c_type, suffix
from onnx_exec.kernels.opencl.gpu import approximate, epilogues
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target

NARROW = {dtypes.FLOAT16: "f16", dtypes.BFLOAT16: "bf16"}
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
# Where a tile starts to need the results of earlier steps. Only weights may be read before it.
WAIT = "// The inputs are ready from here on."


@dataclass
class Spot:
    """A vector that a work-item computes: `width` indices of `axis` from `start`, where the `tests` hold."""

    values: Mapping[Symbol, Size]
    axis: Symbol
    start: Size
    width: int
    tests: Sequence[str] = ()


def lane(value: Printed, n: int) -> str:
    return value.text if value.width == 1 else f"{value.text}.s{n:x}"


def vector(kind: str, parts: Sequence[str], width: int | None = None) -> str:
    return f"({kind}{suffix(width or len(parts))})({', '.join(parts)})"


def widest_access(root: Expr, target: Target) -> int:
    """The elements in a work-item's vector: 16 bytes of the narrowest tensor."""
    accesses = (x for x in expr.walk(root) if isinstance(x, Load | Store) and x.buffer.contents is None)
    return 2 * target.width if any(x.buffer.dtype.itemsize < 4 for x in accesses) else target.width


class GpuPrinter(Printer):
    """If the `results` are stored narrow, exponentials and quotients may be off in their last bits."""

    def __init__(self, target: Target, *results: Store) -> None:
        super().__init__(target)
        self.has_ptx = "mma" in target.features
        self.quick = (
            self.has_ptx
            and all(result.buffer.dtype in NARROW for result in results)
            and all(x.function in approximate.SMOOTH for x in expr.walk(*results) if isinstance(x, Call))
        )
        self.thread = self.integer("thread", "get_local_id(0)", target.threads)

    def finished(
        self, label: str, tiles: Size, local_bytes: int = 0, resident: int = 0, small: bool = True
    ) -> Kernel:
        chained = small and "chains" in self.target.features and estimate(tiles) <= 2 * self.target.units
        kernel = self.kernel(label, tiles, local_bytes)
        return replace(kernel, chained=chained, resident=resident, threads=self.target.threads)

    def in_direction(self, item: Size, items: Size) -> Size:
        """For a group that works through many tiles: see `backwards` in the program."""
        ahead, back = self.text(item), self.text(items - 1 - item)
        return self.integer("item", f"backwards ? {back} : {ahead}", items)

    def local_buffer(self, name: str, dtype: np.dtype, start: int = 0) -> Buffer:
        """Local memory from a byte on, as a buffer of narrow floats to access in aligned vectors."""
        buffer = Buffer(dtype, 0)
        self._cursors[buffer] = name
        self.line(f"local ushort *{name} = (local ushort *)(shared + {start});")
        return buffer

    def _space(self, buffer: Buffer) -> str:
        return "local" if self.is_cursor(buffer) else "global"

    def clamp(self, stem: str, index: Size, extent: Size, width: int = 1) -> tuple[Size, list[str]]:
        """A vector's start, moved to the last vector if it is past the end, and the test that it is not."""
        tests = self.tests([(index, extent)])
        if tests == []:
            return index, []
        key = "clamp", index, extent, width
        if self.recall(key) is None:
            last = extent // width - 1
            position = f"min({self.text(index // width)}, {self.text(last)})"
            self.remember(key, self.integer(stem, position, last + 1) * width)
        return self.recall(key), tests or ["0"]

    def locate(self, stem: str, flat: Size, axes: Sequence[Axis]) -> tuple[dict[Symbol, Size], list[str]]:
        """The indices of a row-major position, which is clamped, and the test that it was not."""
        key = "locate", flat, *axes
        if self.recall(key) is None:
            inside, tests = self.clamp(stem, flat, sizes.product(axis.extent for axis in axes))
            self.remember(key, (self.decode(inside, axes), tests))
        return self.recall(key)

    def spot(self, stem: str, flat: Size, axes: Sequence[Axis], along: Axis, width: int) -> Spot:
        """Vector number `flat` in the row-major order of `axes`."""
        key = "pieces", along, width
        if self.recall(key) is None:
            self.remember(key, Axis(along.name, along.extent // width))
        piece = self.recall(key)
        values, tests = self.locate(stem, flat, [piece if axis is along else axis for axis in axes])
        return Spot(values, along, values.get(piece, 0) * width, width, tests)

    def first_lane(self, axis: Symbol) -> Size:
        return self._lane_range(axis.size)[0]

    @contextmanager
    def visit(self, spot: Spot) -> Iterator[None]:
        with self.bind(spot.values), self.vector(spot.axis, spot.start, spot.width):
            yield

    def preload(self, root: Expr, spots: Sequence[Spot], weights: bool) -> None:
        """Start the loads under `root` that need no test: those of weights, or the others."""
        loads = [x for x in _plain_loads(root) if (x.buffer.contents is not None) == weights]
        for spot in spots:
            with self.visit(spot):
                for x in loads:
                    if all(axis in self._bound for axis in x.axes) and self._raw(x, x.buffer.dtype) is None:
                        self.value(x)

    def prefetch(self, root: Expr, spots: Sequence[Spot]) -> None:
        """Have the cache fetch the inputs under `root`, where registers cannot be spared for them."""
        for x in (x for x in _plain_loads(root) if x.buffer.contents is None):
            for spot in spots:
                with self.bind({**spot.values, spot.axis: spot.start}):
                    self.line(f"PREFETCH({self.at(x.buffer, self.index(x.address))});")

    def store_if(self, tests: Sequence[str], store: Store) -> None:
        """Only the store itself is guarded."""
        guard, dtype = f"if ({' && '.join(tests)})" if tests else "", store.buffer.dtype
        start, step = self._lane_range(store.address)
        if step != 1 or not self._is_packed(store.buffer, start, self.width):
            self.value(store.value)
            with self.block(guard):
                self.store(store)
            return
        inner, bounds = epilogues.without_bounds(store.value, dtype)
        value = self.value(inner)
        words = self.pack([lane(value, n) for n in range(self.width)], dtype, bounds=bounds)
        kind = f"{self._space(store.buffer)} uint{suffix(words.width)}"
        self.line(f"{guard} *({kind} *)({self.at(store.buffer, start, True)}) = {words.text};".lstrip())

    def store_total(self, tests: Sequence[str], slot: Slot, total: Printed, store: Store) -> None:
        """Run an epilogue on a vector of totals."""
        with self.block():
            self.define(slot, Printed(self.let(c_type(slot.dtype, total.width), total.text), total.width))
            self.store_if(tests, store)

    def source(self, x: Expr, dtype: np.dtype) -> tuple[str, list[str], float] | None:
        """If `x` is an aligned vector of `dtype` in memory: where, on which tests, and what else it is."""
        conditions, load = expr.unguarded(x)
        fill = x.args[1] if conditions else Const(0, x.dtype)
        if not (isinstance(load, Load) and load.buffer.dtype == dtype and isinstance(fill, Const)):
            return None
        # Printing the address would read its index outside the guard.
        if conditions and expr.indirects(load.address):
            return None
        (start, step), (tests, uniform) = self._lane_range(load.address), self.lane_tests(conditions)
        if step != 1 or not uniform or not sizes.same(start % self.width, 0):
            return None
        return self.at(load.buffer, start), ["0"] if tests is None else tests, fill.value

    def swizzled(self, thread: Size, pieces: int) -> Size:
        """Where a work-item's 16 bytes go in their line, if consecutive ones fill lines of so many pieces."""
        return self.integer(
            "piece", f"{self.text(thread % pieces)} ^ {self.text(thread // 8 % pieces)}", pieces
        )

    def can_copy(self, x: Expr, dtype: np.dtype) -> bool:
        source = self.source(x, dtype)
        return source is not None and source[2] == 0

    def copy(self, start: Size, offset: int, x: Expr, dtype: np.dtype, tests: Sequence[str]) -> None:
        """Start to copy the vector to a byte of local memory, or zeros unless the `tests` hold."""
        source = self.source(x, dtype)
        assert source is not None
        inside = " && ".join([*tests, *source[1]]) or 1
        self.line(f"COPY(shared + ({self.text(start)}), {offset}, {source[0]}, {inside});")

    def _raw(self, x: Expr, dtype: np.dtype, tests: Sequence[str] = ()) -> Printed | None:
        found = self.source(x, dtype) if self.has_ptx and dtype in NARROW else None
        if found is None or not (found[2] == 0 or np.isinf(found[2])):
            return None
        pointer, own_tests, fill = found
        load, bits = expr.unguarded(x)[1], int(np.array(fill, dtype).view(np.uint16))
        assert isinstance(load, Load)
        return self._words(load.buffer, pointer, self.width, [*tests, *own_tests], bits)

    def _words(
        self, buffer: Buffer, pointer: str, width: int, tests: Sequence[str] = (), fill: int = 0
    ) -> Printed:
        kind = f"uint{suffix(width // 2)}"
        text = f"*({self._space(buffer)} const {kind} *)({pointer})"
        if tests:
            text = f"{' && '.join(tests)} ? {text} : ({kind}){fill * 0x10001:#x}u"
        return Printed(self.let(kind, text, "bits"), width // 2)

    def bits(self, x: Expr, dtype: np.dtype, tests: Sequence[str] = ()) -> Printed:
        """The vector rounded to `dtype`, two elements to a word, or zeros unless the `tests` hold."""
        zero_outside = not isinstance(x, Guarded) or getattr(x.args[1], "value", None) == 0
        if zero_outside and (raw := self._raw(x, dtype, tests)):
            return raw
        value = self.value(x)
        return self.pack([lane(value, n) for n in range(self.width)], dtype, tests)

    def pack(
        self,
        floats: Sequence[str],
        dtype: np.dtype,
        tests: Sequence[str] = (),
        bounds: Sequence[tuple[str, int]] = (),
    ) -> Printed:
        rectifies, narrow = ("max", 0) in bounds[:1], NARROW[dtype]
        rounding = f"{'rectify' if rectifies else 'pack'}_{narrow}"
        words = [f"{rounding}({low}, {high})" for low, high in zip(floats[::2], floats[1::2])]
        for function, bits in bounds[rectifies:]:
            words = [f"{function}_{narrow}({word}, {bits * 0x10001:#x}u)" for word in words]
        kind, text = f"uint{suffix(len(words))}", vector("uint", words)
        text = f"{' && '.join(tests)} ? {text} : ({kind})0" if tests else text
        return Printed(self.let(kind, text, "bits"), len(words))

    def unpack(self, words: Printed, dtype: np.dtype) -> Printed:
        pairs = [f"unpack_{NARROW[dtype]}({lane(words, n)})" for n in range(words.width)]
        width = 2 * words.width
        return Printed(self.let(f"float{width}", vector("float", pairs, width)), width)

    def _is_packed(self, buffer: Buffer, address: Size, width: int) -> bool:
        return self.has_ptx and buffer.dtype in NARROW and width > 1 and sizes.same(address % width, 0)

    def load(self, buffer: Buffer, address: Size, width: int) -> Printed:
        if self._is_packed(buffer, address, width):
            return self.unpack(self._words(buffer, self.at(buffer, address), width), buffer.dtype)
        return super().load(buffer, address, width)

    def _guarded(self, x: Guarded) -> Printed:
        load = x.args[0]
        if isinstance(load, Load) and (words := self._raw(x, load.buffer.dtype)):
            return self.unpack(words, load.buffer.dtype)
        if not isinstance(load, Load) or not isinstance(x.args[1], Const):
            return super()._guarded(x)
        # Equal addresses share one load, as they do outside a guard.
        if expr.indirects(load.address) or any(map(expr.indirects, x.indices)):
            return super()._guarded(x)
        key = (
            load.buffer,
            self.width,
            x.args[1].value,
            *map(self.index, (load.address, *x.indices)),
            *x.extents,
        )
        if self.recall(key) is None:
            self.remember(key, super()._guarded(x))
        return self.recall(key)

    def formula(
        self, function: str, values: Sequence[Printed], operand: np.dtype, result: np.dtype
    ) -> Printed:
        if not self.quick or result != dtypes.FLOAT32 or function not in approximate.FORMULAS:
            return super().formula(function, values, operand, result)
        if function in approximate.HELPERS:
            self.helpers[f"quick_{function}"] = approximate.HELPERS[function]
        width = max(value.width for value in values)
        lanes = [
            approximate.FORMULAS[function].format(*(lane(value, n) for value in values)) for n in range(width)
        ]
        return Printed(vector("float", lanes), width)

    def _call(self, x: Call) -> Printed:
        return super()._call(approximate.simplified(x) if self.quick else x)


def _plain_loads(root: Expr) -> list[Load]:
    """The loads that `root` always makes, at addresses that no other load decides."""
    loads, pending, seen = [], [root], {root}
    while pending:
        x = pending.pop()
        if isinstance(x, Load) and not expr.indirects(x.address):
            loads.append(x)
        elif isinstance(x, Call | Store | Reduce):
            pending += [arg for arg in x.args if arg not in seen]
            seen.update(x.args)
    return loads
