"""Tensor-core products whose operands all warps copy to local memory, a few stages ahead of their use."""

import numpy as np

from onnx_exec.ir.indexing import count, estimate
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.kernels.opencl.gpu import warpgroups
from onnx_exec.kernels.opencl.gpu.direct import multiply_fragments
from onnx_exec.kernels.opencl.gpu.fragments import BATCH, Fragments
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, WAIT, GpuPrinter
from onnx_exec.kernels.opencl.gpu.stages import ROW_BYTES, STAGE, Place, Row, Stages
from onnx_exec.kernels.opencl.gpu.tiles import Staged
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target


def generate(matrices: Matrices, dtype: np.dtype, tiling: Staged, target: Target) -> list[Kernel]:
    return _Staged(matrices, dtype, tiling, target).kernels()


class _Staged:
    def __init__(self, matrices: Matrices, dtype: np.dtype, tiling: Staged, target: Target) -> None:
        self.matrices, self.dtype, self.tiling, self.warps = matrices, dtype, tiling, tiling.warps
        self.code = GpuPrinter(target, matrices.step.store)
        self.stages = Stages(self.code, matrices, dtype, self.warps)
        self.turns, self.asynchronous = self.stages.turns, "wgmma" in target.features
        self.refills = not (isinstance(self.turns, int) and self.turns <= tiling.stages)
        self.ahead = tiling.stages - 1 - tiling.overlapped if self.refills else int(self.turns)
        self.stage_bytes = (self.warps.height + self.warps.width) * ROW_BYTES

    def kernels(self) -> list[Kernel]:
        code, tiling, tiles = self.code, self.tiling, count(self.stages.grid)
        groups = code.target.units * tiling.resident
        if tiling.small or estimate(tiles) < 3 * groups:
            self._only_tile(*self._locate(Symbol("tile", 0, tiles).size))
        else:
            self._many_tiles(tiles, groups)
            tiles = groups
        label = self.matrices.label(f"staged {self.warps.height}x{self.warps.width}*{tiling.stages}")
        main = code.finished(label, tiles, tiling.local_bytes, tiling.resident, tiling.small)
        return self.matrices.kernels(code, main)

    def _locate(self, tile: Size) -> tuple[Place, list[Row]]:
        place = self.stages.place(tile)
        return place, self.stages.rows(place, self.code.thread, self.code.target.threads)

    def _only_tile(self, place: Place, rows: list[Row]) -> None:
        code, step, sums = self.code, self.matrices.step, self.stages.sums(place)
        early = self.stages.packed.contents is not None and self.tiling.small
        with code.bind(place.at):
            for turn in range(self.ahead if early else 0):
                with code.when([(turn, self.turns)]):
                    self._copy_weights(place, turn, turn)
            code.preload(step.store, sums.spots()[:BATCH] if early else [], weights=True)
            code.line(WAIT)
            self._fill(place, rows, weights=not early)
            self._accumulate(place, rows, sums)
            sums.finish(step.total, step.store)

    def _many_tiles(self, tiles: Size, groups: int) -> None:
        """A group works through many tiles, and starts the copies of each before the last one's epilogue."""
        code, step, tile = self.code, self.matrices.step, Symbol("tile", 0, tiles).size
        if not isinstance(tiles, int):
            code.line(f"if (tile >= {code.text(tiles)}) return;")
        with code.block():
            self._fill(*self._locate(code.in_direction(tile, tiles)))
        with code.loop("item", tiles, tile, groups, unroll=1) as item:
            place, rows = self._locate(code.in_direction(item, tiles))
            with code.bind(place.at):
                sums = self.stages.sums(place)
                self._accumulate(place, rows, sums)
                with code.when([(item + groups, tiles)]):
                    code.line(BARRIER)
                    self._fill(*self._locate(code.in_direction(item + groups, tiles)))
                sums.finish(step.total, step.store)

    def _fill(self, place: Place, rows: list[Row], weights: bool = True) -> None:
        """Start the copies of the first stages."""
        for turn in range(self.ahead):
            with self.code.when([(turn, self.turns)]):
                self.stages.copy_rows(place, rows, turn, turn * self.stage_bytes, self.code.thread)
                if weights:
                    self._copy_weights(place, turn, turn)
            self.code.line("COMMIT_COPIES;")

    def _accumulate(self, place: Place, rows: list[Row], sums: Fragments) -> None:
        code, tiling, store = self.code, self.tiling, self.matrices.step.store
        if sums.count <= 64 // tiling.resident:
            code.preload(store, sums.spots()[:BATCH], weights=False)
        else:
            code.prefetch(store, sums.spots())
        with code.loop("turn", self.turns, unroll=1) as now:
            code.line(f"AWAIT_COPIES({self.ahead - 1});")
            code.line(BARRIER)
            stage = code.integer("stage", now % tiling.stages, tiling.stages) * self.stage_bytes
            if self.asynchronous:
                self._start_products(stage)
            if self.refills:
                with code.when([(now + self.ahead, self.turns)]):
                    slot = code.integer("slot", (now + self.ahead) % tiling.stages, tiling.stages)
                    self.stages.copy_rows(place, rows, now + self.ahead, slot * self.stage_bytes, code.thread)
                    self._copy_weights(place, now + self.ahead, slot)
            code.line("COMMIT_COPIES;")
            if self.asynchronous:
                code.line(f"AWAIT_PRODUCTS({int(tiling.overlapped)});")
            else:
                self._multiply(stage, sums)
        if self.asynchronous:
            code.line(f"AWAIT_PRODUCTS(0); PIN(sums, {sums.count});")

    def _copy_weights(self, place: Place, turn: Size, slot: Size) -> None:
        code, pieces = self.code, self.warps.width * 8
        to = code.text(slot * self.stage_bytes + self.warps.height * ROW_BYTES + code.thread * 16)
        for first in range(0, pieces, code.target.threads):
            with code.when([(first + code.thread, pieces)]):
                source = self.stages.weights(place, turn, (first + code.thread) * 8)
                code.line(f"COPY(shared + ({to}), {first * 16}, {source}, 1);")

    def _start_products(self, stage: Size) -> None:
        warps, half = self.warps, self.code.thread // warpgroups.THREADS
        row, column = (half * warpgroups.ROWS, 0) if warps.columns == 1 else (0, half * 8 * warps.n)
        self.stages.start_products(stage + row * ROW_BYTES, stage + (warps.height + column) * ROW_BYTES)

    def _multiply(self, stage: Size, sums: Fragments) -> None:
        code, warps, lane = self.code, self.warps, sums.lane
        code.line(f"uint4 rows[{warps.m}], columns[{warps.n}];")
        for n in range(STAGE // 16):
            if n % 2 == 0:
                start = stage + (warps.height + sums.first_fragment * 8) * ROW_BYTES + n * 256 + lane * 16
                code.line(f"LOAD_MATRICES(columns, {warps.n}, shared + {code.text(start)}, {8 * ROW_BYTES});")
            row = code.text(stage + (sums.first_row + lane % 16) * ROW_BYTES)
            piece = f"(({code.text(2 * n + lane // 16)}) ^ {code.text(lane % 8)})"
            code.line(f"LOAD_MATRICES(rows, {warps.m}, shared + {row} + {piece} * 16, {16 * ROW_BYTES});")
            b = [f"columns[{j}].{'zw' if n % 2 else 'xy'}" for j in range(warps.n)]
            multiply_fragments(code, self.dtype, "sums", [f"rows[{i}]" for i in range(warps.m)], b)
