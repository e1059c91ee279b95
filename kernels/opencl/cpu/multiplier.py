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
from onnx_exec.kernels.opencl.cpu.registers import (
    Ahead,
    Block,
    block_height,
    block_vectors,
    most_rows,
    prefetcher,
    spilled,
)
from onnx_exec.kernels.opencl.cpu.rows import Blocks, Overlapping, Span, Uneven
from onnx_exec.kernels.opencl.expr import Const, Load, Store
from onnx_exec.kernels.opencl.printer import Printer
from onnx_exec.kernels.opencl.steps import Product

# Blocks of two heights are worth their code if the depth is long, and equal ones would waste more than this.
LEAST_UNEVEN_STEPS, MOST_WASTE = 64, 0.025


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
        """With `pieces`, it works on a band of an image at a time, of which there are so many."""
        dot = choose_dot(step, code.target)
        assert dot is not None
        if dot.operand == dtypes.UINT8:
            step = replace(step, a=as_bytes(step.a) or step.a)
        if load := expr.heaviest_load(step.a):
            step = replace(step, depth=sorted(step.depth, key=lambda axis: -expr.spread(load.address, axis)))
        self.code, self.dot, self.rows = code, dot, count(step.rows)
        self.steps = lines_for(count(step.depth), dot)
        self.vectors = block_vectors(self.rows, step.column.extent, self.steps, dot, code.target, pieces)
        self.width = self.vectors * code.target.width
        self.panels = ceil_div(step.column.extent, self.width)
        stored = (dot.pack == 1 and step.narrow) or dot.operand
        # `before` packs the second operand, unless that is constant.
        self.before, self._packed = panels(
            step.b, step.batch, step.depth, step.column, self.width, stored, dot
        )
        self.step = step.merged()
        self.blocks = self._cut_rows(in_bands=pieces > 0)
        self.height = self.blocks.height
        self._zeros = Buffer.constant(np.zeros(estimate(self.step.depth[-1].extent), dot.operand))
        self._staged: Buffer | None = None
        self._first_staged: Size = 0
        # Staged rows are padded so that they do not all fall in the same cache sets.
        self._pitch = (ceil_div(self.steps, 32) * 32 + 16) * dot.pack
        registers.prepare(code, dot)

    def _cut_rows(self, in_bands: bool) -> Blocks:
        rows, steps = self.rows, estimate(self.steps)
        height_for = partial(block_height, vectors=self.vectors, dot=self.dot, target=self.code.target)
        height = height_for(rows)
        if self.dot.on_matrices:
            return Blocks(rows, height)
        # Blocks that stay within one line of an image are simpler to address, if little is wasted by that.
        if len(self.step.rows) > 1 and isinstance(line := self.step.rows[-1].extent, int):
            lower = height_for(line)
            if lower >= height - 1 and -line % lower / line <= min(0.02 + 2 / steps, 0.08):
                return Overlapping(rows, lower, line)
        may_differ = not in_bands and steps >= LEAST_UNEVEN_STEPS
        if not isinstance(rows, int):
            return Uneven(rows, height) if may_differ else Blocks(rows, height)
        if may_differ and -rows % height > MOST_WASTE * rows:
            tallest = most_rows(self.vectors, self.dot, self.code.target)
            return Uneven(rows, ceil_div(rows, ceil_div(rows, tallest)))
        return Overlapping(rows, height, rows)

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
        self._first_staged = first = self.blocks.span(code, start)[0]
        with (
            code.on_new_run(run),
            code.loop("row", self.blocks.span(code, stop - 1)[1] + 1, first, limit=self.rows) as row,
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
            at = code.moved_inside("at", piece * length, length, inner.extent)
            with code.bind({inner: at}):
                to = code.at(store.buffer, code.index(store.address))
            code.line(f"__builtin_memcpy({to}, {code.at(source, at)}, {length * size});")

    def block(self, block: Size, panel: Size, group: int, turn: Size = 0, turns: int = 0) -> None:
        """One block of rows times `group` panels.

        With `turns`, so many blocks take turns at the same panels, and fetch the next ones between them.
        """
        code, span = self.code, self.blocks.span(self.code, block)
        size, matrix = self.steps * self.dot.pack * self.width, code.index(position(self.step.batch))
        with code.loop("panel", sizes.minimum(panel + group, self.panels), panel, limit=self.panels) as at:
            start = code.at(self._packed, (matrix * self.panels + at) * size)
            columns, ahead = code.cursor("b", self._packed.dtype, start), None
            if turns:
                ahead = prefetcher(
                    code, columns, group * size, self.steps, self.width * self.dot.pack, turn, turns
                )
                self._prefetch_epilogue(span, at * self.width)
            sums, heights = (
                registers.array_of_sums(code, self.dot, self.height, self.vectors),
                self.blocks.heights,
            )
            branches = (
                [f"if ({code.text(span[1] - span[0] + 1)} == {self.height})", "else"] if heights[1:] else [""]
            )
            for branch, height in zip(branches, heights, strict=True):
                with code.block(branch):
                    self._multiply(span, height, columns, ahead).spill(sums)
            self._finish(sums, span, at * self.width)

    def _multiply(self, span: Span, height: int, columns: Buffer, ahead: Ahead) -> Block:
        code, (first, last), pack = self.code, span, self.dot.pack
        block = registers.new_block(code, self.dot, height, self.vectors)
        if self.dot.on_matrices:
            # The rows that a short block lacks are stale, but their sums are not used.
            start = self._staged_row(first)
            block.run([(start, n * self._pitch) for n in range(height)], pack, columns, self.steps, ahead)
            return block
        rows = [first + n for n in range(height)]
        if self.blocks.shortest < min(self.blocks.heights):
            rows = [code.integer("row", sizes.minimum(row, last), self.rows) for row in rows]
        if self._staged:
            block.run([(self._staged_row(row), 0) for row in rows], pack, columns, self.steps, ahead)
        else:
            self._multiply_in_place(block, [code.decode(row, self.step.rows) for row in rows], columns, ahead)
        return block

    def _staged_row(self, row: Size) -> Buffer:
        assert self._staged is not None
        start = self.code.at(self._staged, (row - self._first_staged) * self._pitch)
        return self.code.cursor("a", self._staged.dtype, start)

    def _prefetch_epilogue(self, span: Span, first_column: Size) -> None:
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

    def _finish(self, array: str, span: Span, first_column: Size) -> None:
        code, step = self.code, self.step
        width = _epilogue_width(step) or code.target.width
        with self._each_row(*span) as r:
            for at in code.sweep_part(step.column, first_column, self.width, width):
                code.define(step.total, spilled(code, array, step.total.dtype, r * self.width + at))
                code.store(step.store)
