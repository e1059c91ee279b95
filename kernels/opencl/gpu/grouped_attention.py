"""Attention on Hopper's wgmma. A tile is one head, and 64 queries for each warpgroup.

Queries, keys and values are copied to local memory as they are, in 8x8 blocks.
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


def _is_unrolled(step: Attention) -> bool:
    return isinstance(step.key.extent, int) and step.key.extent <= UNROLLED_KEYS


def _held_keys(step: Attention, keys: int) -> int:
    return int(ceil_div(step.key.extent, 16)) * 16 if _is_unrolled(step) else RING * keys


def _local_bytes(step: Attention, groups: int, keys: int) -> int:
    depth, columns = _padded(step.depth), _padded(step.column)
    return 2 * (groups * warpgroups.ROWS * depth + _held_keys(step, keys) * (depth + columns))


def tilings(step: Attention, dtype: np.dtype, target: Target) -> list[Tiling]:
    """Best first. There are none unless the operands can be copied as they are."""
    code, found = GpuPrinter(target, step.store), []
    for x, axis in ((step.q, step.depth), (step.k, step.depth), (step.v, step.column)):
        with code.vector(axis, code.integer("at", "0") * 8, 8):
            if "wgmma" not in target.features or not code.can_copy(x, dtype):
                return []
    total = estimate(step.key.extent)
    for groups in (2, 1) if estimate(step.query.extent) > warpgroups.ROWS else (1,):
        for most in (64, 128, 32):
            keys = 16 * ceil_div(total, 16 * ceil_div(total, most))
            registers = (keys + _padded(step.column)) // 2 + 36
            by_memory = (target.local_bytes + 1024) // (_local_bytes(step, groups, keys) + 1024)
            if resident := min(512 // (groups * registers), by_memory):
                found.append(Tiling(groups, keys, resident))
    return list(dict.fromkeys(found))


def generate(step: Attention, dtype: np.dtype, tiling: Tiling, target: Target) -> list[Kernel]:
    kernel = _Attention(step, dtype, tiling, target).kernel()
    return [replace(kernel, chained=kernel.chained and kernel.threads == target.threads)]


class _Attention:
    def __init__(self, step: Attention, dtype: np.dtype, tiling: Tiling, target: Target) -> None:
        self.step, self.dtype, self.tiling = step, dtype, tiling
        self.code = code = GpuPrinter(
            replace(target, threads=tiling.warpgroups * warpgroups.THREADS), step.store
        )
        self.depth, self.columns = _padded(step.depth), _padded(step.column)
        self.warps = Warps(4 * tiling.warpgroups, 1, 1, 1, self.columns // 8)
        self.grid = [*step.batch, Axis("block", ceil_div(step.query.extent, self.warps.height))]
        self.at = code.decode_tile(self.grid)
        self.top = self.at[self.grid[-1]] * self.warps.height
        self.keys_at = 2 * self.warps.height * self.depth
        self.values_at = self.keys_at + 2 * _held_keys(step, tiling.keys) * self.depth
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
            self._copy(step.q, step.query, step.depth, self.top, self.warps.height, 0)
            if _is_unrolled(step):
                self._unrolled()
            else:
                self._ring()
        self.softmax.normalise()
        self._gather_columns()
        self.sums.finish(step.total, step.store)
        label = f"attention {step.label}, grouped {self.warps.height}x{tiling.keys}"
        memory = _local_bytes(step, tiling.warpgroups, tiling.keys)
        return code.finished(label, count(self.grid), memory, tiling.resident)

    def _unrolled(self) -> None:
        total, keys = _held_keys(self.step, self.tiling.keys), self.tiling.keys
        blocks = [(first, min(keys, total - first)) for first in range(0, total, keys)]
        for first, length in blocks:
            self._copy_block(first, length, first)
            self.code.line("COMMIT_COPIES;")
        for n, (first, length) in enumerate(blocks):
            with self.code.block():
                self.code.line(f"AWAIT_COPIES({len(blocks) - 1 - n}); PUBLISH_COPIES; {BARRIER}")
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
            code.line(f"AWAIT_COPIES({RING - 2}); PUBLISH_COPIES; {BARRIER}")
            copy(now + RING - 1)
            self._take_block(now * keys, keys, now % RING * keys)

    def _copy_block(self, first: Size, keys: int, slot: Size) -> None:
        step = self.step
        self._copy(step.k, step.key, step.depth, first, keys, self.keys_at + 2 * slot * self.depth)
        self._copy(step.v, step.key, step.column, first, keys, self.values_at + 2 * slot * self.columns)

    def _copy(self, x: Expr, down: Axis, across: Axis, first: Size, rows: int, start: Size) -> None:
        """Eight neighbouring work-items fill an 8x8 block. What lies outside the operand becomes zeros."""
        code, pieces = self.code, _padded(across) // 8
        for done in range(0, rows * pieces, code.target.threads):
            item = done + code.thread
            with code.when([(item, rows * pieces)]):
                row, exists = code.clamp("row", first + item // (8 * pieces) * 8 + item % 8, down.extent)
                column, inside = code.clamp("at", item // 8 % pieces * 8, across.extent, 8)
                with code.visit(Spot({down: row}, across, column, 8)):
                    code.copy(start + code.thread * 16, done * 16, x, self.dtype, [*exists, *inside])

    def _take_block(self, first: Size, keys: int, slot: Size) -> None:
        code, depth, columns = self.code, self.depth, self.columns
        starts = {
            "queries": code.thread // warpgroups.THREADS * warpgroups.ROWS * 2 * depth,
            "keys": self.keys_at + 2 * slot * depth,
            "values": self.values_at + 2 * slot * columns,
        }
        for name, start in starts.items():
            code.line(f"const uint {name} = DESCRIBE(shared + ({code.text(start)}));")
        code.line(f"float scores[{keys // 2}];")
        code.line("BEGIN_PRODUCTS;")
        for k in range(0, int(self.step.depth.extent), warpgroups.DEPTH):
            a, b = (f"BLOCKS_AT({name} + {k}, 128, {16 * depth})" for name in ("queries", "keys"))
            warpgroups.multiply(code, self.dtype, keys, "scores", a, b, adds=k > 0)
        code.line(f"COMMIT_PRODUCTS; AWAIT_PRODUCTS(0); PIN(scores, {keys // 2});")
        self.softmax.take(first, keys)
        weights = [self.softmax.weights(n, self.dtype).text for n in range(keys // warpgroups.DEPTH)]
        code.line(f"PIN(sums, {self.sums.count}); BEGIN_PRODUCTS;")
        for n, a in enumerate(weights):
            b = f"BLOCKS_AT(values + {2 * n * columns}, {16 * columns}, 128)"
            warpgroups.multiply(code, self.dtype, columns, "sums", a, b, held=True)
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
