"""Matrix products and convolutions on a CPU, as one implicit GEMM.

Weights are packed into panels. Rows are read where they lie, through one pointer per row and tap,
unless they need converting or computing: then a tile first stages them in its scratch memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.indexing import Axis, count, estimate, flatten, index_of
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr, loops
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.cpu import winograd
from onnx_exec.kernels.opencl.cpu.panels import panels
from onnx_exec.kernels.opencl.cpu.registers import Block, Dot, block_shape, choose_dot, prefetcher, spilled
from onnx_exec.kernels.opencl.expr import Call, Const, Guarded, Load, Store
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Product
from onnx_exec.kernels.opencl.target import Target

# Multiply-add vectors in a tile: enough to hide the cost of drawing it.
TILE_WORK = 1 << 13
# After a short product, a light epilogue is unrolled to take the sums straight from their registers.
UNROLLED_DEPTH = 128
UNROLLED_WORK = 16


def applies(step: Product, target: Target) -> bool:
    """Not for so few columns that a plain reduction wastes less."""
    narrow = isinstance(step.column.extent, int) and 4 * step.column.extent <= target.width
    return not narrow and choose_dot(step.a.dtype, step.total.dtype, step.narrow, target) is not None


@dataclass(frozen=True)
class Tiling:
    """A tile is `blocks` blocks of `height` rows, by `group` panels. `parts` split the columns among workers."""

    height: int
    vectors: int
    blocks: int
    group: int
    parts: int
    streams: bool


def _tiling(step: Product, dot: Dot, target: Target) -> Tiling:
    rows, columns = count(step.rows), step.column.extent
    height, vectors = block_shape(rows, columns, dot, target)
    depth, batch = ceil_div(estimate(count(step.depth)), dot.pack), estimate(count(step.batch))
    all_panels = ceil_div(estimate(columns), vectors * target.width)
    all_blocks = ceil_div(estimate(rows), height)
    block_work = depth * height * vectors
    resident = 4 * depth * estimate(columns) <= target.cache_bytes // 2
    if resident and batch * all_blocks >= 8 * target.units:
        # The weights stay in the cache, so each block of rows goes through all of them at once.
        blocks = min(
            ceil_div(TILE_WORK, block_work * all_panels), ceil_div(batch * all_blocks, 8 * target.units)
        )
        return Tiling(height, vectors, blocks, all_panels, 1, streams=False)
    # Otherwise a chunk of rows stays in the cache while panels stream past it.
    blocks = max(target.cache_bytes // 2 // (4 * estimate(step.depth[-1].extent) * height), 8)
    parts = target.units if batch < target.units and estimate(columns) > estimate(rows) // 2 else 1
    parts = parts if all_panels >= 4 * parts else 1
    if isinstance(rows, int):
        chunks = max(
            ceil_div(all_blocks, blocks), min(ceil_div(8 * target.units, batch * all_panels), all_blocks)
        )
        blocks = ceil_div(all_blocks, chunks)
    group = min(ceil_div(TILE_WORK, block_work * blocks), ceil_div(all_panels, 8 * target.units))
    return Tiling(height, vectors, blocks, group, parts, streams=True)


def generate(step: Product, target: Target) -> list[Kernel]:
    dot = choose_dot(step.a.dtype, step.total.dtype, step.narrow, target)
    assert dot is not None
    if transform := winograd.choose(step, target, dot.pack):
        return winograd.generate(step, transform, target)
    if load := expr.heaviest_load(step.a):
        step = replace(step, depth=sorted(step.depth, key=lambda axis: -expr.spread(load.address, axis)))
    weights = step.b, step.batch, step.depth, step.column
    step = step.merged()
    tiling = _tiling(step, dot, target)
    stored = (dot.pack == 1 and step.narrow) or dot.operand
    before, packed = panels(*weights, tiling.vectors * target.width, stored, dot.pack)
    kernels = [kernel for stage in before for kernel in loops.generate(stage, target)]
    return [*kernels, _Gemm(step, dot, tiling, packed, target).kernel()]


class _Gemm:
    def __init__(self, step: Product, dot: Dot, tiling: Tiling, packed: Buffer, target: Target) -> None:
        self.step, self.dot, self.tiling, self.packed = step, dot, tiling, packed
        self.code = Printer(target)
        self.rows, self.depth = count(step.rows), ceil_div(count(step.depth), dot.pack) * dot.pack
        self.panel_width = tiling.vectors * target.width
        self.panels = ceil_div(step.column.extent, self.panel_width)
        self.staged = (
            None
            if self._reads_in_place()
            else self.code.scratch("staged", dot.operand, self._chunk * self._pitch)
        )

    @property
    def _chunk(self) -> int:
        return self.tiling.blocks * self.tiling.height

    @property
    def _pitch(self) -> Size:
        """Staged rows are padded so that they do not all fall in the same cache sets."""
        return ceil_div(self.depth, 32) * 32 + 16

    def _reads_in_place(self) -> bool:
        a, inner = self.step.a, self.step.depth[-1]
        conditions, load = expr.unguarded(a)
        if (
            not isinstance(load, Load)
            or load.buffer.dtype != self.dot.operand
            or expr.indirects(load.address)
        ):
            return False
        along = expr.step_along(load.address, inner)
        dense = along is not None and sizes.same(along, 1) and sizes.same(inner.extent % self.dot.pack, 0)
        if not isinstance(a, Guarded):
            return dense or (along is not None and self.dot.pack == 1)
        zero = isinstance(a.args[1], Const) and a.args[1].value == 0
        return (
            zero
            and dense
            and isinstance(inner.extent, int)
            and all(inner not in expr.axes_in(i) for i, _ in conditions)
        )

    def kernel(self) -> Kernel:
        code, step, tiling = self.code, self.step, self.tiling
        part, chunk = Axis("part", tiling.parts), Axis("chunk", ceil_div(self.rows, self._chunk))
        group = Axis("group", ceil_div(self.panels, tiling.group * tiling.parts))
        grid = [*step.batch, part, chunk, group]
        at = code.decode(Symbol("tile", 0, count(grid)).size, grid)
        first_row, first_panel = at[chunk] * self._chunk, (at[part] * group.extent + at[group]) * tiling.group
        with code.bind(at):
            if self.staged:
                with code.on_new_run(group.extent):
                    self._stage(self.staged, first_row)
            blocks = ceil_div(self.rows, tiling.height)
            start = at[chunk] * tiling.blocks
            with code.loop(
                "block", sizes.minimum(start + tiling.blocks, blocks), start, limit=blocks
            ) as block:
                stop = sizes.minimum(first_panel + tiling.group, self.panels)
                self._block(block * tiling.height, first_row, first_panel, stop, block - start)
        label = " x ".join(str(estimate(size)) for size in (self.rows, step.column.extent, count(step.depth)))
        batch = f"{estimate(count(step.batch))} of " if step.batch else ""
        return code.kernel(f"gemm {batch}{label}", count(grid))

    def _stage(self, staged: Buffer, first_row: Size) -> None:
        code, step = self.code, self.step
        stop = sizes.minimum(first_row + self._chunk, self.rows)
        with (
            code.loop("row", stop, first_row, limit=self.rows) as row,
            code.bind(code.decode(row, step.rows)),
        ):
            start = (row - first_row) * self._pitch
            copy = Store(
                staged, start + flatten(index_of(step.depth), [axis.extent for axis in step.depth]), step.a
            )
            with code.loops(step.depth[:-1]):
                for _ in code.sweep(step.depth[-1], code.target.width):
                    code.store(copy)
            if not sizes.same(self.depth, count(step.depth)):
                with code.loop("k", self.depth, count(step.depth)) as k:
                    code.line(f"*({code.at(staged, start + k)}) = 0;")

    def _block(self, row: Size, first_row: Size, first_panel: Size, stop_panel: Size, turn: Size) -> None:
        code, step, tiling = self.code, self.step, self.tiling
        # Rows past the end repeat the last one, and are not stored.
        rows = [
            code.integer("row", sizes.minimum(row + n, self.rows - 1), self.rows)
            for n in range(tiling.height)
        ]
        places = [] if self.staged else [code.decode(at, step.rows) for at in rows]
        with code.loop("panel", stop_panel, first_panel, limit=self.panels) as panel:
            matrix = code.index(flatten(index_of(step.batch), [axis.extent for axis in step.batch]))
            size = self.depth * self.panel_width
            columns = code.cursor(
                "b", self.packed.dtype, code.at(self.packed, (matrix * self.panels + panel) * size)
            )
            ahead = None
            if tiling.streams:
                turns = min(tiling.blocks, ceil_div(estimate(self.rows), tiling.height))
                steps, line = self.depth // self.dot.pack, self.panel_width * self.dot.pack
                ahead = prefetcher(code, columns, tiling.group * size, steps, line, turn, turns)
            block = Block(code, self.dot, tiling.height, tiling.vectors)
            if self.staged:
                starts = [
                    code.cursor("a", self.dot.operand, code.at(self.staged, (at - first_row) * self._pitch))
                    for at in rows
                ]
                block.run(
                    [(start, 0) for start in starts],
                    self.dot.pack,
                    columns,
                    self.depth // self.dot.pack,
                    ahead,
                )
            else:
                self._multiply_in_place(block, places, columns, ahead)
            self._epilogue(block, row, panel * self.panel_width)

    def _multiply_in_place(
        self,
        block: Block,
        places: list[dict[Symbol, Size]],
        columns: Buffer,
        ahead: Callable[[int], str] | None,
    ) -> None:
        code, (*outer, inner) = self.code, self.step.depth
        conditions, load = expr.unguarded(self.step.a)
        assert isinstance(load, Load)
        along = expr.step_along(load.address, inner)
        assert along is not None
        zeros = Buffer.constant(np.zeros(estimate(inner.extent), self.dot.operand)) if conditions else None
        with code.loops(outer):
            starts = []
            for place in places:
                with code.bind({**place, inner: 0}):
                    pointer = code.at(load.buffer, code.index(load.address))
                    tests = code.tests([(code.index(index), extent) for index, extent in conditions])
                if zeros and tests != []:
                    pointer = f"{' && '.join(tests or ['0'])} ? {pointer} : {code.at(zeros, 0)}"
                starts.append((code.cursor("a", self.dot.operand, pointer), 0))
            block.run(starts, along * self.dot.pack, columns, inner.extent // self.dot.pack, ahead)

    def _epilogue(self, block: Block, first_row: Size, first_column: Size) -> None:
        code, step, width = self.code, self.step, self.code.target.width

        @contextmanager
        def row(r: Size) -> Iterator[None]:
            with code.when([(first_row + r, self.rows)]):
                with code.bind(code.decode(code.integer("row", first_row + r, self.rows), step.rows)):
                    yield

        work = sum(isinstance(x, Call | Load) for x in expr.walk(step.store))
        whole = sizes.same(step.column.extent % self.panel_width, 0) and self.tiling.height > 1
        if whole and work <= UNROLLED_WORK and estimate(self.depth) <= UNROLLED_DEPTH:
            for r, sums in enumerate(block.sums):
                with row(r):
                    for n, name in enumerate(sums):
                        with code.vector(step.column, first_column + n * width, width):
                            code.define(step.total, Printed(name, width))
                            code.store(step.store)
            return
        array = block.spill()
        with code.loop("r", self.tiling.height) as r, row(r):
            for at in code.sweep_part(step.column, first_column, self.panel_width):
                code.define(step.total, spilled(code, array, step.total.dtype, r * self.panel_width + at))
                code.store(step.store)
