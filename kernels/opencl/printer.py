"""Prints expressions as OpenCL C, on scalars or on vectors.

A template binds each axis to an integer polynomial of its own loop variables. For vectors, that
polynomial includes a lane symbol: what does not vary with the lane stays scalar, an address that
moves by one with it is a vector access, and anything else is done lane by lane.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, recombine, stride
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.kernels.opencl import functions
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.code import Code
from onnx_exec.kernels.opencl.cpu.instructions import include_macros
from onnx_exec.kernels.opencl.expr import (
    Call,
    Condition,
    Const,
    Expr,
    Guarded,
    Indirect,
    Load,
    Position,
    Store,
    UserCall,
    indirects,
)
from onnx_exec.kernels.opencl.functions import c_type, memory_type, suffix
from onnx_exec.kernels.opencl.gelu import gelu_argument
from onnx_exec.kernels.opencl.target import Target
from onnx_exec.kernels.opencl.user_calls import print_user_call


class Printed(NamedTuple):
    text: str
    width: int = 1


class Printer(Code):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.width = 1
        self._bound: dict[Symbol, Size] = {}
        self._lanes = {width: Symbol("lane", 0, width) for width in (1, 2, 4, 8, 16)}
        self._numbers: dict[float, Buffer] = {}

    @contextmanager
    def bind(self, values: Mapping[Symbol, Size], width: int | None = None) -> Iterator[None]:
        saved = self._bound, self.width
        self._bound, self.width = {**self._bound, **values}, width or self.width
        yield
        self._bound, self.width = saved

    def vector(self, axis: Symbol, start: Size, width: int) -> AbstractContextManager[None]:
        """Bind an axis to `width` consecutive indices."""
        return self.bind({axis: start + self._lanes[width].size if width > 1 else start}, width)

    @contextmanager
    def loops(self, axes: Sequence[Axis], hot: bool = False, unroll: int = 0) -> Iterator[None]:
        """Nested loops over whole axes."""
        with ExitStack() as stack:
            for axis in axes:
                at = stack.enter_context(
                    self.loop(axis.name, axis.extent, unroll=unroll or int(hot), hot=hot)
                )
                stack.enter_context(self.bind({axis: at}))
            yield

    def sweep(self, axis: Axis, width: int, start: Size = 0, length: Size | None = None) -> Iterator[Size]:
        """Cover part of an axis with vectors, then any rest with narrower ones or scalars.

        Yields inside each loop, with the axis bound, the first lane's distance from `start`.
        """
        length = axis.extent if length is None else length
        done: Size = 0
        while not sizes.same(done, length):
            steps = (length - done) // width
            if not sizes.same(steps, 0):
                with self.loop(axis.name, steps) as at, self.vector(axis, start + done + at * width, width):
                    yield done + at * width
            done += steps * width
            width = width // 2 if isinstance(length, int) else 1

    def sweep_part(self, axis: Axis, start: Size, length: int, width: int = 0) -> Iterator[Size]:
        """Sweep one of the parts of `length` that an axis is cut into. The last may be shorter."""
        width, rest = width or self.target.width, axis.extent % length
        if sizes.same(rest, 0) or sizes.same(rest, axis.extent):
            yield from self.sweep(axis, width, start, length if sizes.same(rest, 0) else rest)
            return
        with self.block(f"if ({self.text(start + length)} <= {self.text(axis.extent)})"):
            yield from self.sweep(axis, width, start, length)
        with self.block("else"):
            yield from self.sweep(axis, width, start, rest)

    def index(self, size: Size) -> Size:
        """An index in terms of the C variables now bound."""
        read: dict[Symbol, Size] = {symbol: self._indirect(symbol) for symbol in indirects(size)}
        return recombine(sizes.substitute(size, {**self._bound, **read} if read else self._bound))

    def _indirect(self, symbol: Indirect) -> Size:
        key = (symbol, self._key(symbol.source))
        if self.recall(key) is None:
            given, extent = self.value(symbol.source).text, self.text(symbol.extent)
            at = self.let("long", f"(long){given} < 0 ? (long){given} + {extent} : (long){given}")
            self.line(f"if (at_fault({at}, {extent})) *fault = 1;")
            self.helpers["at_fault"] = "#define at_fault(index, extent) ((ulong)(index) >= (ulong)(extent))"
            self.remember(key, self.integer("at", f"clamp({at}, 0L, (long)({extent}) - 1)", symbol.extent))
        return self.recall(key)

    def _key(self, x: Expr) -> tuple[Expr, tuple[Size, ...]]:
        return x, tuple(self._bound.get(axis, 0) for axis in x.axes)

    def varies(self, x: Expr) -> bool:
        """Whether the value differs between lanes."""
        lane = self._lanes[self.width]
        return self.width > 1 and any(lane in sizes.symbols(self._bound.get(axis, 0)) for axis in x.axes)

    def define(self, x: Expr, value: Printed) -> None:
        """Give a slot or a reduction its value at the present indices."""
        self.remember(self._key(x), value)

    def value(self, x: Expr) -> Printed:
        key = self._key(x)
        printed = self.recall(key)
        if printed is None:
            printed = self._print(x)
            self.remember(key, printed)
        return printed

    def spread(self, x: Expr, width: int | None = None) -> str:
        """The value as a full vector, even if all lanes are alike."""
        return self.widen(self.value(x), x.dtype, width or self.width)

    def widen(self, value: Printed, dtype: np.dtype, width: int) -> str:
        return value.text if value.width == width else f"({c_type(dtype, width)})({value.text})"

    def _print(self, x: Expr) -> Printed:
        if isinstance(x, Const):
            return self._constant(x)
        if isinstance(x, Call):
            return self._call(x)
        if isinstance(x, UserCall):
            return Printed(*print_user_call(self, x))
        if isinstance(x, Guarded):
            return self._guarded(x)
        assert isinstance(x, Load | Position), "the template defines slots and reductions"
        start, step = self._lane_range(x.indices[0])
        if isinstance(x, Load) and step in (0, 1):
            return self.load(x.buffer, start, self.width if step else 1)
        if isinstance(x, Position) and step is not None:
            width = self.width if step else 1
            ramp = f" + (int{width})({', '.join(str(n * step) for n in range(width))})" if step else ""
            return self.apply("cast", [Printed(f"({self.text(start)}{ramp})", width)], dtypes.INT32, x.dtype)
        return self._lane_by_lane(x)

    def _constant(self, x: Const) -> Printed:
        # Read from memory, a learnt scale does not make one layer's code differ from the next one's.
        learnt = (
            x.dtype == dtypes.FLOAT32 and np.float32(x.value).view(np.uint32) % 4096 and np.isfinite(x.value)
        )
        if learnt and self.target.is_cpu:
            return self._from_memory(x)
        return Printed(functions.literal(x.value, x.dtype))

    def _from_memory(self, x: Expr) -> Printed:
        assert isinstance(x, Const)
        return self.load(
            self._numbers.setdefault(x.value, Buffer.constant(np.array([x.value], np.float32))), 0, 1
        )

    def _lane_range(self, size: Size) -> tuple[Size, int | None]:
        """The first lane's index and the step between lanes, which is None unless it is a constant."""
        if any(self.varies(symbol.source) for symbol in indirects(size)):
            return 0, None
        index, lane = self.index(size), self._lanes[self.width]
        step = stride(index, lane)
        return sizes.substitute(index, {lane: 0}), step if isinstance(step, int) else None

    @contextmanager
    def _each_lane(self) -> Iterator[str]:
        lane = self._lanes[self.width]
        with self.loop("lane", self.width, unroll=self.width) as at:
            scalar = {axis: sizes.substitute(index, {lane: at}) for axis, index in self._bound.items()}
            with self.bind(scalar, 1):
                yield self.text(at)

    def _lane_by_lane(self, x: Expr) -> Printed:
        lanes = self.name("lanes")
        self.line(f"{c_type(x.dtype)} {lanes}[{self.width}];")
        with self._each_lane() as lane:
            self.line(f"{lanes}[{lane}] = {self.value(x).text};")
        return Printed(self.let(c_type(x.dtype, self.width), f"vload{self.width}(0, {lanes})"), self.width)

    def _call(self, x: Call) -> Printed:
        function, args = x.function, x.args
        if function == "multiply" and self.target.is_cpu and (argument := gelu_argument(x)):
            function, args = "gelu", (argument,)
        if function in ("maximum", "minimum") and dtypes.is_float(x.dtype):
            for value, bound in (args, args[::-1]):
                if isinstance(bound, Const) and not np.isnan(bound.value):
                    function, args = "at_least" if x.function == "maximum" else "at_most", (value, bound)
        values = [self.value(arg) for arg in args]
        if function == "at_most" and x.dtype == dtypes.FLOAT32 and self.target.is_cpu:
            # Knowing both bounds of a clamp, LLVM turns its two instructions into four.
            values[1] = self._from_memory(args[1])
        if function == "where" and max(value.width for value in values) > 1:
            values[0] = Printed(self.widen(values[0], dtypes.BOOL, self.width), self.width)
        return self.apply(function, values, args[-1].dtype, x.dtype)

    def formula(
        self, function: str, values: Sequence[Printed], operand: np.dtype, result: np.dtype
    ) -> Printed:
        width = max(value.width for value in values)
        template = functions.template(function, operand, result, width, self.target.is_cpu)
        texts = [self.widen(value, operand, width) for value in values]
        return Printed(functions.fill_in(template, texts, result, width, self.helpers), width)

    def apply(self, function: str, values: Sequence[Printed], operand: np.dtype, result: np.dtype) -> Printed:
        text, width = self.formula(function, values, operand, result)
        return Printed(self.let(c_type(result, width), text), width)

    def accumulate(self, total: Printed, function: str, term: Expr) -> None:
        """Combine a term into the variable `total`."""
        if function == "add" and isinstance(term, Call) and term.function == "multiply":
            function, values = "multiply_add", [*map(self.value, term.args), total]
        else:
            values = [total, self.value(term)]
        self.line(f"{total.text} = {self.formula(function, values, term.dtype, term.dtype).text};")

    def lane_tests(self, conditions: Sequence[Condition]) -> tuple[list[str] | None, bool]:
        """The tests that all lanes meet the conditions, and whether the lanes always agree."""
        ends, uniform, lane = [], True, self._lanes[self.width]
        for size, extent in conditions:
            start, step = self._lane_range(size)
            if step is None:
                return None, False
            index = start + step * lane.size
            if step and any(lane in sizes.symbols(edge // self.width) for edge in (index, index - extent)):
                uniform = uniform and sizes.within(index, extent)
                ends.append((start + step * (self.width - 1), extent))
            ends.append((start, extent))
        return self.tests(ends), uniform

    def _guarded(self, x: Guarded) -> Printed:
        inside, outside = x.args
        tests, uniform = self.lane_tests(x.conditions)
        if tests is None:
            return self.value(outside) if uniform else self._lane_by_lane(x)
        if not tests:
            return self.value(inside)
        result = Printed(self.name("v"), self.width if self.varies(x) else 1)
        self.line(f"{c_type(x.dtype, result.width)} {result.text};")
        with self.block(f"if ({' && '.join(tests)})"):
            self.line(f"{result.text} = {self.spread(inside, result.width)};")
        with self.block("else"):
            other = self.spread(outside, result.width) if uniform else self._lane_by_lane(x).text
            self.line(f"{result.text} = {other};")
        return result

    def vector_at(self, element: str, pointer: str, width: int, aligned: bool = False) -> str:
        """The vector at a global pointer, as something to read or to assign to."""
        name = f"{element}{suffix(width)}"
        if not aligned:
            # Narrower numbers are read as words, which C's rule on aliasing would let pass their stores.
            attribute = f"__attribute__((may_alias, aligned(sizeof({element}))))"
            self.helpers[f"packed_{name}"] = f"typedef {name} {attribute} packed_{name};"
            name = f"packed_{name}"
        return f"*(global {name} *)({pointer})"

    def _access(self, buffer: Buffer, address: Size, width: int, written: bool) -> tuple[str, str, bool]:
        """The pointer to an element, the vector there, and whether it is aligned."""
        _, relative = self.pointer(buffer, address, written)
        pointer = self.at(buffer, address)
        if width == 1:
            return pointer, f"*({pointer})", False
        # A CPU's kernels read the caller's arrays in place, however they are aligned.
        aligned = not self.target.is_cpu and sizes.same(relative % width, 0)
        element = "ushort" if buffer.dtype == dtypes.FLOAT16 else memory_type(buffer.dtype)
        return pointer, self.vector_at(element, pointer, width, aligned), aligned

    def load(self, buffer: Buffer, address: Size, width: int) -> Printed:
        pointer, text, aligned = self._access(buffer, address, width, written=False)
        w = suffix(width)
        if buffer.dtype == dtypes.FLOAT16 and width > 1 and self.target.is_cpu:
            text = functions.fill_in("from_half_{T}({0})", [text], dtypes.FLOAT32, width, self.helpers)
        elif buffer.dtype == dtypes.FLOAT16:
            text = f"vload{'a' * aligned}_half{w}(0, {pointer})"
        elif buffer.dtype == dtypes.BFLOAT16:
            text = f"as_float{w}(convert_uint{w}({text}) << 16)"
        elif buffer.dtype == dtypes.BOOL:
            text = f"-convert_int{w}(min({text}, (uchar{w})1))"
        return Printed(self.let(c_type(buffer.dtype, width), text, reuse=buffer not in self._cursors), width)

    def narrowed(self, value: Printed, buffer: Buffer) -> str:
        """The bits of floats that are rounded to a buffer's narrow type."""
        text, width = value
        if buffer.dtype == dtypes.FLOAT16:
            return functions.fill_in("to_half_{T}({0})", [text], dtypes.FLOAT32, width, self.helpers)
        exact = functions.fill_in("to_bfloat_{T}({0})", [text], dtypes.FLOAT32, width, self.helpers)
        if buffer.inexact and width == 16 and "avx512_bf16" in self.target.features:
            include_macros(self)
            return f"TO_BFLOATS({text})"
        return exact

    def write(self, buffer: Buffer, address: Size, value: Printed) -> None:
        text, width = value
        pointer, place, aligned = self._access(buffer, address, width, written=True)
        if buffer.dtype == dtypes.FLOAT16 and (width == 1 or not self.target.is_cpu):
            self.line(f"vstore{'a' * aligned}_half{suffix(width)}({text}, 0, {pointer});")
            return
        if buffer.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
            text = self.narrowed(value, buffer)
        elif buffer.dtype == dtypes.BOOL:
            text = f"convert_uchar{suffix(width)}(-{text})"
        self.line(f"{place} = {text};")

    def store(self, store: Store) -> None:
        value = Printed(self.spread(store.value), self.width)
        start, step = self._lane_range(store.address)
        if self.width == 1 or step == 1:
            self.write(store.buffer, start, value)
            return
        lanes = self.name("lanes")
        self.line(f"{c_type(store.dtype)} {lanes}[{self.width}];")
        self.line(f"vstore{self.width}({value.text}, 0, {lanes});")
        with self._each_lane() as lane:
            self.write(store.buffer, self.index(store.address), Printed(f"{lanes}[{lane}]"))

    def hoist(self, x: Expr, known: set[Symbol]) -> None:
        """Compute now the parts of `x` that vary only with the `known` axes."""
        pending, seen = [x], {x}
        while pending:
            part = pending.pop()
            if part.axes <= known and isinstance(part, Call | Load):
                self.value(part)
            elif isinstance(part, Call | Store):
                pending += [arg for arg in part.args if arg not in seen]
                seen.update(part.args)
