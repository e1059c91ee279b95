"""Tensor-core products whose operands are copied to local memory a few stages ahead of their use.

A stage holds 64 depths. Rows of `a` are swizzled, and `b` is packed in 8x8 blocks, so that both
ldmatrix and Hopper's wgmma read them without bank conflicts.
"""

from typing import NamedTuple

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.indexing import count, estimate
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.gpu.direct import multiply_fragments
from onnx_exec.kernels.opencl.gpu.fragments import BATCH, Fragments
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, NARROW, WAIT, GpuPrinter, Spot
from onnx_exec.kernels.opencl.gpu.tiling import STAGE, Staged
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target

ROW_BYTES = 2 * STAGE


def can_copy(matrices: Matrices, dtype: np.dtype, target: Target) -> bool:
    """Whether `a` lies in memory as the tensor cores take it."""
    if not matrices.has_vectors(8):
        return False
    step, code = matrices.step, GpuPrinter(target, matrices.step.store)
    with code.visit(matrices.depth_spot(code, code.integer("k", "0") * 8, 8)):
        source = code.source(step.a, dtype)
    return source is not None and source[2] == 0


def _wgmma(kind: str, width: int) -> str:
    """A macro for one product of 64 rows, `width` columns and a depth of 16."""
    registers = width // 2
    return (
        f"#define WGMMA_{kind}_{width}(sums, a, b) \\\n"
        f'    __asm__ volatile(HOPPER "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} " \\\n'
        f'        "{{{", ".join(f"%{n}" for n in range(registers))}}}, %{registers}, %{registers + 1}, '
        '1, 1, 1, 0, 0;" \\\n'
        f"""        : {", ".join(f'"+f"(sums[{n}])' for n in range(registers))} \\\n"""
        '        : "l"(ROWS_AT(a)), "l"(COLUMNS_AT(b)) : "memory")'
    )


def generate(matrices: Matrices, dtype: np.dtype, tiling: Staged, target: Target) -> list[Kernel]:
    return _Staged(matrices, dtype, tiling, target).kernels()


class _Place(NamedTuple):
    """Where a tile lies."""

    at: dict[Symbol, Size]
    top: Size
    left: Size
    first_turn: Size
    weights: Size
    # The rows that this work-item copies, and the tests that they exist.
    rows: list[tuple[dict[Symbol, Size], list[str]]]


class _Staged:
    def __init__(self, matrices: Matrices, dtype: np.dtype, tiling: Staged, target: Target) -> None:
        self.matrices, self.dtype, self.tiling, self.warps = matrices, dtype, tiling, tiling.warps
        self.code = GpuPrinter(target, matrices.step.store)
        self.grid, self.block, self.panel = matrices.grid(self.warps.height, self.warps.width)
        self.turns = ceil_div(matrices.depth, STAGE * tiling.parts)
        fragment, column = self.warps.column_digits()
        outer = [("n", self.panel.extent, self.warps.width), ("k", self.turns * tiling.parts, STAGE)]
        self.packed, self.matrix = matrices.pack(
            [*outer, *fragment, ("k", 8, 8), *column, ("k", 8, 1)], dtype
        )
        self.asynchronous = "wgmma" in target.features
        self.refills = not (isinstance(self.turns, int) and self.turns <= tiling.stages)
        self.ahead = tiling.stages - 1 - tiling.overlapped if self.refills else int(self.turns)

    def kernels(self) -> list[Kernel]:
        code, tiling, tiles = self.code, self.tiling, count(self.grid)
        step, groups = self.matrices.step, code.target.units * tiling.resident
        tile = Symbol("tile", 0, tiles).size
        if tiling.small or estimate(tiles) < 3 * groups:
            self._only_tile(self._place(tile))
        else:
            # A group works through many tiles, and starts the copies of each before the last one's epilogue.
            if not isinstance(tiles, int):
                code.line(f"if (tile >= {code.text(tiles)}) return;")
            with code.block():
                self._fill(self._place(tile))
            with code.loop("item", tiles, tile, groups, unroll=1) as item:
                place = self._place(item)
                with code.bind(place.at):
                    sums = self._sums(place)
                    self._accumulate(place, sums)
                    with code.when([(item + groups, tiles)]):
                        code.line(BARRIER)
                        self._fill(self._place(code.integer("next", item + groups, tiles)))
                    sums.finish(step.total, step.store)
            tiles = groups
        label = self.matrices.label(f"staged {self.warps.height}x{self.warps.width}*{tiling.stages}")
        main = code.finished(label, tiles, tiling.local_bytes, tiling.resident, tiling.small)
        return self.matrices.kernels(code, main)

    def _place(self, tile: Size) -> _Place:
        code, matrices, warps = self.code, self.matrices, self.warps
        at = code.decode(tile, self.grid)
        top, left = at[self.block] * warps.height, at[self.panel] * warps.width
        weights = sizes.substitute(self.matrix, at) + left * self.turns * self.tiling.parts * STAGE
        rows = [
            code.locate("row", top + first + code.thread // 8, matrices.step.rows)
            for first in range(0, warps.height, code.target.threads // 8)
        ]
        return _Place(at, top, left, at[matrices.part] * self.turns, weights, rows)

    def _sums(self, place: _Place) -> Fragments:
        def spots(row: Size, column: Size, width: int) -> list[Spot]:
            return self.matrices.outputs(self.code, place.top + row, place.left + column, width)

        return Fragments(self.code, self.warps, spots)

    def _only_tile(self, place: _Place) -> None:
        code, step, sums = self.code, self.matrices.step, self._sums(place)
        early = self.packed.contents is not None and self.tiling.small
        with code.bind(place.at):
            for turn in range(self.ahead if early else 0):
                with code.when([(turn, self.turns)]):
                    self._copy_weights(place, turn, turn)
            code.preload(step.store, sums.spots()[:BATCH] if early else [], weights=True)
            code.line(WAIT)
            self._fill(place, weights=not early)
            self._accumulate(place, sums)
            sums.finish(step.total, step.store)

    def _fill(self, place: _Place, weights: bool = True) -> None:
        """Start the copies of the first stages."""
        for turn in range(self.ahead):
            with self.code.when([(turn, self.turns)]):
                self._copy_rows(place, turn, turn)
                if weights:
                    self._copy_weights(place, turn, turn)
            self.code.line("COMMIT_COPIES;")

    def _accumulate(self, place: _Place, sums: Fragments) -> None:
        code, tiling, store = self.code, self.tiling, self.matrices.step.store
        if sums.count <= 64 // tiling.resident:
            code.preload(store, sums.spots()[:BATCH], weights=False)
        else:
            code.prefetch(store, sums.spots())
        with code.loop("turn", self.turns, unroll=1) as now:
            code.line(f"AWAIT_COPIES({self.ahead - 1});")
            code.line(f"{'PUBLISH_COPIES; ' * self.asynchronous}{BARRIER}")
            code.line(f"local char *stage = {self._stage(now % tiling.stages)};")
            if self.asynchronous:
                self._start_products()
            if self.refills:
                with code.when([(now + self.ahead, self.turns)]):
                    slot = code.integer("slot", (now + self.ahead) % tiling.stages, tiling.stages)
                    self._copy_rows(place, now + self.ahead, slot)
                    self._copy_weights(place, now + self.ahead, slot)
            code.line("COMMIT_COPIES;")
            if self.asynchronous:
                code.line(f"AWAIT_PRODUCTS({int(tiling.overlapped)});")
            else:
                self._multiply(sums)
        if self.asynchronous:
            code.line(f"AWAIT_PRODUCTS(0); PIN(sums, {sums.count});")

    def _stage(self, slot: Size, offset: Size = 0) -> str:
        size = (self.warps.height + self.warps.width) * ROW_BYTES
        return f"shared + ({self.code.text(slot * size + offset)})"

    def _copy_rows(self, place: _Place, turn: Size, slot: Size) -> None:
        code, piece, line = self.code, self.code.thread % 8, self.code.thread // 8
        spot = self.matrices.depth_spot(code, (place.first_turn + turn) * STAGE + piece * 8, 8)
        swizzled = code.integer("piece", f"{code.text(piece)} ^ {code.text(line % 8)}", 8)
        to = self._stage(slot, line * ROW_BYTES + swizzled * 16)
        for n, (row, exists) in enumerate(place.rows):
            with code.bind({**place.at, **row}), code.visit(spot):
                source = code.source(self.matrices.step.a, self.dtype)
            assert source is not None
            # Copies of one clamped row would all queue at the same cache line.
            inside = " && ".join([*exists, *spot.tests, *source[1]]) or 1
            code.line(f"COPY({to}, {n * code.target.threads * 16}, {source[0]}, {inside});")

    def _copy_weights(self, place: _Place, turn: Size, slot: Size) -> None:
        code, pieces = self.code, self.warps.width * 8
        start = place.weights + (place.first_turn + turn) * pieces * 8
        to = self._stage(slot, self.warps.height * ROW_BYTES + code.thread * 16)
        for first in range(0, pieces, code.target.threads):
            with code.when([(first + code.thread, pieces)]):
                source = code.at(self.packed, start + (first + code.thread) * 8)
                code.line(f"COPY({to}, {first * 16}, {source}, 1);")

    def _start_products(self) -> None:
        code, warps, kind = self.code, self.warps, NARROW[self.dtype]
        name = f"WGMMA_{kind}_{8 * warps.n}"
        emulated = f"#define {name}(sums, a, b) WGMMA({kind}, {8 * warps.n}, sums, a, b)"
        code.helpers[name] = emulated if "emulated" in code.target.features else _wgmma(kind, 8 * warps.n)
        half = code.text(code.thread // 128)
        rows = f"{half} * {64 * ROW_BYTES}" if warps.columns == 1 else 0
        columns = f"{half} * {8 * warps.n * ROW_BYTES}" if warps.columns == 2 else 0
        code.line(f"const uint a = DESCRIBE(stage + {rows});")
        code.line(f"const uint b = DESCRIBE(stage + {warps.height * ROW_BYTES} + {columns});")
        code.line("BEGIN_PRODUCTS;")
        for n in range(STAGE // 16):
            code.line(f"{name}(sums, a + {2 * n}, b + {16 * n});")
        code.line("COMMIT_PRODUCTS;")

    def _multiply(self, sums: Fragments) -> None:
        code, warps, lane = self.code, self.warps, sums.lane
        code.line(f"uint4 rows[{warps.m}], columns[{warps.n}];")
        for n in range(STAGE // 16):
            if n % 2 == 0:
                start = code.text((warps.height + sums.first_fragment * 8) * ROW_BYTES + n * 256 + lane * 16)
                code.line(f"LOAD_MATRICES(columns, {warps.n}, stage + {start}, {8 * ROW_BYTES});")
            row = code.text((sums.first_row + lane % 16) * ROW_BYTES)
            piece = f"(({code.text(2 * n + lane // 16)}) ^ {code.text(lane % 8)})"
            code.line(f"LOAD_MATRICES(rows, {warps.m}, stage + {row} + {piece} * 16, {16 * ROW_BYTES});")
            b = [f"columns[{j}].{'zw' if n % 2 else 'xy'}" for j in range(warps.n)]
            multiply_fragments(code, self.dtype, "sums", [f"rows[{i}]" for i in range(warps.m)], b)
