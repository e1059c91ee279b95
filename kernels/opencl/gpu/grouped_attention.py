"""Attention on Hopper's wgmma. A tile is one head, and 64 queries for each warpgroup.

Queries, keys and values are copied to local memory as they are, in swizzled lines.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.expr import Expr
from onnx_exec.kernels.opencl.gpu import warpgroups
from onnx_exec.kernels.opencl.gpu.fragments import Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import output_spots
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, WAIT, GpuPrinter, Spot
from onnx_exec.kernels.opencl.gpu.softmax import Softmax
from onnx_exec.kernels.opencl.steps import Attention, Kernel
from onnx_exec.kernels.opencl.target import Target

# Up to this many keys are copied at once, and their blocks are unrolled. More go through a ring of blocks.
UNROLLED_KEYS, RING = 256, 3


class Tiling(NamedTuple):
    warpgroups: int
    # The keys that are taken at a time.
    keys: int
    resident: int


def _padded(axis: Axis) -> int:
    return int(ceil_div(axis.extent, 32)) * 32


class _Lines(NamedTuple):
    """An operand in local memory: `rows` lines of its first columns, then as many of the next ones."""

    element: Expr
    down: Axis
    across: Axis
    start: int
    rows: int

    @property
    def line(self) -> int:
        """In bytes."""
        return 64 if _padded(self.across) % 64 else 128

    @property
    def end(self) -> int:
        return self.start + 2 * self.rows * _padded(self.across)

    def offset(self, row: Size, column: int) -> Size:
        return (2 * column // self.line * self.rows + row) * self.line + 2 * column % self.line

    def described(self, name: str, row: int, column: int) -> str:
        return f"LINES_AT({name} + {self.offset(row, column) // 16}, {self.line}, {self.rows * self.line})"


def _is_unrolled(step: Attention) -> bool:
    return isinstance(step.key.extent, int) and step.key.extent <= UNROLLED_KEYS


def _held_keys(step: Attention, keys: int) -> int:
    return int(ceil_div(step.key.extent, 16)) * 16 if _is_unrolled(step) else RING * keys


def _operands(step: Attention, groups: int, keys: int) -> tuple[_Lines, _Lines, _Lines]:
    q = _Lines(step.q, step.query, step.depth, 0, groups * warpgroups.ROWS)
    k = _Lines(step.k, step.key, step.depth, q.end, _held_keys(step, keys))
    return q, k, _Lines(step.v, step.key, step.column, k.end, k.rows)


def tilings(step: Attention, dtype: np.dtype, target: Target) -> list[Tiling]:
    """Best first. There are none unless the operands can be copied as they are."""
    code, found = GpuPrinter(target, step.store), []
    for x, axis in ((step.q, step.depth), (step.k, step.depth), (step.v, step.column)):
        with code.vector(axis, code.integer("at", "0") * 8, 8):
            if "wgmma" not in target.features or not code.can_copy(x, dtype):
                return []
    total = estimate(step.key.extent)
    for groups in (2, 1) if estimate(step.query.extent) > warpgroups.ROWS else (1,):
        for most in (128, 64) if _padded(step.column) > 32 else (64, 128):
            keys = 16 * ceil_div(total, 16 * ceil_div(total, most))
            registers = (keys + _padded(step.column)) // 2 + 36
            by_memory = (target.local_bytes + 1024) // (_operands(step, groups, keys)[-1].end + 1024)
            if resident := min(512 // (groups * registers), by_memory):
                found.append(Tiling(groups, keys, resident))
    return list(dict.fromkeys(found))


def generate(step: Attention, dtype: np.dtype, tiling: Tiling, target: Target) -> list[Kernel]:
    return [_Attention(step, dtype, tiling, target).kernel()]


class _Attention:
    def __init__(self, step: Attention, dtype: np.dtype, tiling: Tiling, target: Target) -> None:
        self.step, self.dtype, self.tiling = step, dtype, tiling
        self.code = code = GpuPrinter(
            replace(target, threads=tiling.warpgroups * warpgroups.THREADS), step.store
        )
        self.q, self.k, self.v = _operands(step, tiling.warpgroups, tiling.keys)
        self.warps = Warps(4 * tiling.warpgroups, 1, 1, 1, _padded(step.column) // 8)
        self.grid = [*step.batch, Axis("block", ceil_div(step.query.extent, self.warps.height))]
        self.at = code.decode_tile(self.grid)
        self.top = self.at[self.grid[-1]] * self.warps.height
        self.sums = Fragments(
            code, self.warps, lambda row, n, width: output_spots(code, *self._row(row), step.column, n, width)
        )
        self.softmax = Softmax(step, self.sums, [self._row(row)[0] for row in self.sums.rows()])

    def _row(self, row: Size) -> tuple[dict[Symbol, Size], list[str]]:
        index, tests = self.code.clamp("query", self.top + row, self.step.query.extent)
        return {**self.at, self.step.query: index}, tests

    def kernel(self) -> Kernel:
        code, step, tiling = self.code, self.step, self.tiling
        code.line(WAIT)
        with code.bind(self.at):
            self._copy(self.q, self.top, self.q.rows, 0)
            if _is_unrolled(step):
                self._unrolled()
            else:
                self._ring()
        self.softmax.normalise()
        self._gather_columns()
        self.sums.finish(step.total, step.store)
        label = f"attention {step.label}, grouped {self.warps.height}x{tiling.keys}"
        return code.finished(label, count(self.grid), self.v.end, tiling.resident)

    def _unrolled(self) -> None:
        total, keys = self.k.rows, self.tiling.keys
        blocks = [(first, min(keys, total - first)) for first in range(0, total, keys)]
        for first, length in blocks:
            self._copy_block(first, length, first)
            self.code.line("COMMIT_COPIES;")
        for n, (first, length) in enumerate(blocks):
            with self.code.block():
                self.code.line(f"AWAIT_COPIES({len(blocks) - 1 - n}); {BARRIER}")
                self._take_block(first, length, first)

    def _ring(self) -> None:
        code, keys = self.code, self.tiling.keys
        turns = ceil_div(self.step.key.extent, keys)

        def copy(turn: Size) -> None:
            with code.when([(turn, turns)]):
                self._copy_block(turn * keys, keys, turn % RING * keys)
            code.line("COMMIT_COPIES;")

        for turn in range(RING - 1):
            copy(turn)
        with code.loop("turn", turns, unroll=1) as now:
            code.line(f"AWAIT_COPIES({RING - 2}); {BARRIER}")
            copy(now + RING - 1)
            self._take_block(now * keys, keys, now % RING * keys)

    def _copy_block(self, first: Size, keys: int, slot: Size) -> None:
        self._copy(self.k, first, keys, slot)
        self._copy(self.v, first, keys, slot)

    def _copy(self, x: _Lines, first: Size, rows: int, slot: Size) -> None:
        """Start to copy some rows to the lines from `slot` on. What the operand lacks becomes zeros."""
        code, pieces = self.code, x.line // 16
        line, piece = code.thread // pieces, code.thread % pieces
        to = x.start + x.offset(slot + line, 0) + code.swizzled(code.thread, pieces) * 16
        for done in range(0, rows, code.target.threads // pieces):
            with code.when([(done + line, rows)]):
                row, exists = code.clamp("row", first + done + line, x.down.extent)
                for left in range(0, _padded(x.across), 8 * pieces):
                    column, inside = code.clamp("at", left + 8 * piece, x.across.extent, 8)
                    with code.visit(Spot({x.down: row}, x.across, column, 8)):
                        code.copy(to, int(x.offset(done, left)), x.element, self.dtype, [*exists, *inside])

    def _take_block(self, first: Size, keys: int, slot: Size) -> None:
        code, own = self.code, self.code.thread // warpgroups.THREADS * warpgroups.ROWS
        for name, x, row in (("queries", self.q, own), ("keys", self.k, slot), ("values", self.v, slot)):
            code.line(f"const uint {name} = DESCRIBE(shared + ({code.text(x.start + x.offset(row, 0))}));")
        code.line(f"float scores[{keys // 2}];")
        code.line("BEGIN_PRODUCTS;")
        for k in range(0, int(self.step.depth.extent), warpgroups.DEPTH):
            a, b = self.q.described("queries", 0, k), self.k.described("keys", 0, k)
            warpgroups.multiply(code, self.dtype, keys, "scores", a, b, adds=k > 0)
        code.line(f"COMMIT_PRODUCTS; AWAIT_PRODUCTS(0); PIN(scores, {keys // 2});")
        self.softmax.take(first, keys)
        weights = [self.softmax.weights(n, self.dtype).text for n in range(keys // warpgroups.DEPTH)]
        code.line(f"PIN(sums, {self.sums.count}); BEGIN_PRODUCTS;")
        for n, a in enumerate(weights):
            b = self.v.described("values", n * warpgroups.DEPTH, 0)
            warpgroups.multiply(code, self.dtype, self.warps.width, "sums", a, b, held=True)
        code.line(f"COMMIT_PRODUCTS; AWAIT_PRODUCTS(0); PIN(sums, {self.sums.count});")

    def _gather_columns(self) -> None:
        """Four lanes transpose their pairs in each four fragments, so that each has neighbouring columns."""
        code, half = self.code, self.sums.count // 2
        code.line(f"float given[{half}], taken[{half}];")
        for bit in (1, 2):
            upper = code.let("int", f"{code.text(self.sums.quad)} & {bit}")
            lows = [n for n in range(self.sums.count) if not n // 4 & bit]
            pairs = [(f"sums[{n}]", f"sums[{n + 4 * bit}]") for n in lows]
            for n, (low, high) in enumerate(pairs):
                code.line(f"given[{n}] = {upper} ? {low} : {high};")
            code.line(f"SHUFFLE(taken, given, {half}, {bit});")
            for n, (low, high) in enumerate(pairs):
                code.line(f"{low} = {upper} ? taken[{n}] : {low}; {high} = {upper} ? {high} : taken[{n}];")
