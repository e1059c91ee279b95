"""Prints one block of a product: a few rows times one panel of columns, and its epilogue.

Rows are read where they lie, through one pointer per row and tap, unless they need converting or
computing: then they are first staged in scratch memory.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import count, divisions, estimate, position, stride
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.cpu import registers
from onnx_exec.kernels.opencl.cpu.dots import as_bytes, choose_dot
from onnx_exec.kernels.opencl.cpu.panels import lines_for, panels
from onnx_exec.kernels.opencl.cpu.registers import Ahead, Block, block_shape, prefetcher, spilled
from onnx_exec.kernels.opencl.expr import Const, Load, Store
from onnx_exec.kernels.opencl.printer import Printer
from onnx_exec.kernels.opencl.steps import Product


def _epilogue_width(step: Product) -> int | None:
    """Two vectors at a time share their constants, but a vector must not straddle a divided index."""
    indices = [index for x in expr.walk(step.store) for index in x.indices]
    if any(step.column in symbol.source.axes for index in indices for symbol in expr.indirects(index)):
        return None
    terms = (term for index in indices for term in divisions(index))
    divisors = (term.right for term in terms if sizes.same(stride(term.left, step.column), 1))
    width = math.gcd(16, *(n if isinstance(n, int) else 1 for n in divisors))
    return width if width >= 4 else None


class Multiplier:
    def __init__(self, code: Printer, step: Product, pieces: int = 0) -> None:
        dot = choose_dot(step, code.target)
        assert dot is not None
        if dot.operand == dtypes.UINT8:
            step = replace(step, a=as_bytes(step.a) or step.a)
        if load := expr.heaviest_load(step.a):
            step = replace(step, depth=sorted(step.depth, key=lambda axis: -expr.spread(load.address, axis)))
        self.code, self.dot, self.rows = code, dot, count(step.rows)
        self.steps = lines_for(count(step.depth), dot)
        shape_for = partial(
            block_shape,
            columns=step.column.extent,
            lines=self.steps,
            dot=dot,
            target=code.target,
            pieces=pieces,
        )
        self.height, self.vectors = shape_for(self.rows)
        self.width = self.vectors * code.target.width
        self.panels = ceil_div(step.column.extent, self.width)
        stored = (dot.pack == 1 and step.narrow) or dot.operand
        # `before` packs the second operand, unless that is constant.
        self.before, self._packed = panels(
            step.b, step.batch, step.depth, step.column, self.width, stored, dot
        )
        self.step = step.merged()
        # Blocks that stay within one line of an image are simpler to address, if little is wasted by that.
        self._line = self.rows
        lined = len(self.step.rows) > 1 and not dot.on_matrices
        if lined and isinstance(line := self.step.rows[-1].extent, int):
            height, _ = shape_for(line)
            waste = -line % height / line
            if height >= self.height - 1 and waste <= min(0.02 + 2 / estimate(self.steps), 0.08):
                self._line, self.height = line, height
        self._per_line = ceil_div(self._line, self.height)
        self.blocks = (
            self.rows // self._line * self._per_line if self._line is not self.rows else self._per_line
        )
        self._zeros = Buffer.constant(np.zeros(estimate(self.step.depth[-1].extent), dot.operand))
        self._staged: Buffer | None = None
        self._first_staged: Size = 0
        # Staged rows are padded so that they do not all fall in the same cache sets.
        self._pitch = (ceil_div(self.steps, 32) * 32 + 16) * dot.pack
        registers.prepare(code, dot)

    def _stride_in_memory(self) -> Size | None:
        """The stride along the last axis of the depth, if rows lie in memory just as they are multiplied."""
        a, inner = self.step.a, self.step.depth[-1]
        conditions, load = expr.unguarded(a)
        if (
            not isinstance(load, Load)
            or load.buffer.dtype != self.dot.operand
            or expr.indirects(load.address)
        ):
            return None
        along = expr.step_along(load.address, inner)
        if not conditions:
            return along
        zero = isinstance(a.args[1], Const) and a.args[1].value == 0
        by_tap = all(inner not in expr.axes_in(index) for index, _ in conditions)
        return 1 if zero and by_tap and sizes.same(along, 1) and isinstance(inner.extent, int) else None

    def _reads_in_place(self) -> bool:
        along, pack = self._stride_in_memory(), self.dot.pack
        if along is None or self.dot.on_matrices:
            return False
        return pack == 1 or (sizes.same(along, 1) and sizes.same(self.step.depth[-1].extent % pack, 0))

    def _pointer(self) -> tuple[Buffer, str]:
        """To the row and tap now bound, or to zeros where that is padding, and the test that it is not."""
        code, inner = self.code, self.step.depth[-1]
        conditions, load = expr.unguarded(self.step.a)
        assert isinstance(load, Load)
        with code.bind({inner: 0}):
            pointer, inside = code.at(load.buffer, code.index(load.address)), "1"
            tests = code.tests([(code.index(index), extent) for index, extent in conditions])
        if tests != []:
            inside = code.let("int", " && ".join(tests or ["0"]), "inside")
            pointer = f"{inside} ? {pointer} : {code.at(self._zeros, 0)}"
        return code.cursor("a", self.dot.operand, pointer), inside

    def blocks_over(self, first_row: Size, stop_row: Size) -> tuple[Size, Size]:
        """The range of blocks that covers a range of whole lines."""
        if self._line is self.rows:
            return first_row // self.height, ceil_div(stop_row, self.height)
        return first_row // self._line * self._per_line, stop_row // self._line * self._per_line

    def _span(self, block: Size) -> tuple[Size, Size]:
        """A block's first and last row. A line's last block overlaps the one before, or is short."""
        code, line, height = self.code, self._line, self.height
        outer, inner = (0, block) if line is self.rows else (block // self._per_line, block % self._per_line)
        outer = code.integer("line", outer, self.rows // line)
        if sizes.below(height - 1, line) and not self.dot.on_matrices:
            first = code.integer("row", sizes.minimum(inner * height, line - height), line - height + 1)
            return outer * line + first, outer * line + first + height - 1
        first, last = (
            code.integer("row", sizes.minimum(inner * height + n, line - 1), line) for n in (0, height - 1)
        )
        return first, last

    def _rows_in(self, first: Size, last: Size) -> list[Size]:
        """A short block repeats its last row."""
        if sizes.same(last - first + 1, self.height):
            return [first + n for n in range(self.height)]
        return [
            self.code.integer("row", sizes.minimum(first + n, last), self.rows) for n in range(self.height)
        ]

    @contextmanager
    def _each_row(self, first: Size, last: Size) -> Iterator[Size]:
        with (
            self.code.loop("r", last - first + 1, limit=self.height) as r,
            self.code.bind(self.code.decode(first + r, self.step.rows)),
        ):
            yield r

    def stage(self, start: Size, stop: Size, most: Size, run: Size) -> None:
        """Get the rows of up to `most` blocks ready, if they need that, for `run` consecutive tiles."""
        code, step, depth = self.code, self.step, count(self.step.depth)
        if self._reads_in_place():
            return
        self._staged = code.scratch("staged", self.dot.operand, most * self.height * self._pitch)
        self._first_staged = first = self._span(start)[0]
        with (
            code.on_new_run(run),
            code.loop("row", self._span(stop - 1)[1] + 1, first, limit=self.rows) as row,
        ):
            start = (row - first) * self._pitch
            with code.bind(code.decode(row, step.rows)), code.loops(step.depth[:-1]):
                self._stage_tap(Store(self._staged, start + position(step.depth), step.a))
            if not sizes.same(self.steps * self.dot.pack, depth):
                with code.loop("k", self.steps * self.dot.pack, depth) as k:
                    code.line(f"*({code.at(self._staged, start + k)}) = 0;")

    def _stage_tap(self, store: Store) -> None:
        code, inner, size = self.code, self.step.depth[-1], self.dot.operand.itemsize
        if not (sizes.same(self._stride_in_memory(), 1) and isinstance(inner.extent, int)):
            for _ in code.sweep(inner, 16 if self.dot.pack > 1 else code.target.width):
                code.store(store)
            return
        # Copies of a fixed, small size become a few moves. The last overlaps the one before.
        (source, _), length = self._pointer(), min(inner.extent, 64 // size)
        with code.loop("piece", ceil_div(inner.extent, length)) as piece:
            at = (
                piece * length
                if inner.extent % length == 0
                else sizes.minimum(piece * length, inner.extent - length)
            )
            with code.bind({inner: at}):
                to = code.at(store.buffer, code.index(store.address))
            code.line(f"__builtin_memcpy({to}, {code.at(source, at)}, {length * size});")

    def block(self, block: Size, panel: Size, group: int, turn: Size = 0, turns: int = 0) -> None:
        """One block of rows times `group` panels.

        With `turns`, so many blocks take turns at the same panels, and fetch the next ones between them.
        """
        code, step, pack, span = self.code, self.step, self.dot.pack, self._span(block)
        rows = [] if self.dot.on_matrices else self._rows_in(*span)
        places = [] if self._staged else [code.decode(at, step.rows) for at in rows]
        size, matrix = self.steps * pack * self.width, code.index(position(step.batch))
        with code.loop("panel", sizes.minimum(panel + group, self.panels), panel, limit=self.panels) as at:
            columns = code.cursor(
                "b", self._packed.dtype, code.at(self._packed, (matrix * self.panels + at) * size)
            )
            ahead = None
            if turns:
                ahead = prefetcher(code, columns, group * size, self.steps, self.width * pack, turn, turns)
                self._prefetch_epilogue(span, at * self.width)
            sums = registers.new_block(code, self.dot, self.height, self.vectors)
            if self._staged and self.dot.on_matrices:
                # The rows that a short block lacks are stale, but their sums are not used.
                start = self._staged_row(span[0])
                sums.run(
                    [(start, n * self._pitch) for n in range(self.height)], pack, columns, self.steps, ahead
                )
            elif self._staged:
                sums.run([(self._staged_row(row), 0) for row in rows], pack, columns, self.steps, ahead)
            else:
                self._multiply_in_place(sums, places, columns, ahead)
            self._finish(sums, span, at * self.width)

    def _staged_row(self, row: Size) -> Buffer:
        assert self._staged is not None
        start = self.code.at(self._staged, (row - self._first_staged) * self._pitch)
        return self.code.cursor("a", self._staged.dtype, start)

    def _prefetch_epilogue(self, span: tuple[Size, Size], first_column: Size) -> None:
        """A block's lines of the result and of a residual lie far apart, which the CPU does not foresee."""
        code, step = self.code, self.step
        with self._each_row(*span), code.bind({step.column: first_column}):
            for x in expr.walk(step.store):
                if not isinstance(x, Load | Store) or code.is_cursor(x.buffer) or expr.indirects(x.address):
                    continue
                if sizes.same(expr.step_along(x.address, step.column), 1) and x.axes & set(step.rows):
                    start = code.at(x.buffer, code.index(x.address))
                    lines = range(0, self.width * x.buffer.dtype.itemsize, 64)
                    code.line(" ".join(f"PREFETCH((ulong)({start}) + {n});" for n in lines))

    def _multiply_in_place(
        self, block: Block, places: list[dict[Symbol, Size]], columns: Buffer, ahead: Ahead
    ) -> None:
        code, (*outer, inner) = self.code, self.step.depth
        along = self._stride_in_memory()
        assert along is not None
        with code.loops(outer, hot=True):
            pointers, lines = [], inner.extent // self.dot.pack
            for place in places:
                with code.bind(place):
                    pointers.append(self._pointer())
            tests = dict.fromkeys(inside for _, inside in pointers)
            # A tap may fall in the padding for all the rows, as most of a wide dilation's do.
            with code.block("" if "1" in tests else f"if (__builtin_expect({' | '.join(tests)}, 1))"):
                block.run([(start, 0) for start, _ in pointers], along * self.dot.pack, columns, lines, ahead)
            if "1" not in tests:
                with code.block("else"):
                    code.advance(columns, inner.extent * self.width)

    def _finish(self, block: Block, span: tuple[Size, Size], first_column: Size) -> None:
        code, step = self.code, self.step
        width = _epilogue_width(step) or code.target.width
        array = block.spill()
        with self._each_row(*span) as r:
            for at in code.sweep_part(step.column, first_column, self.width, width):
                code.define(step.total, spilled(code, array, step.total.dtype, r * self.width + at))
                code.store(step.store)
