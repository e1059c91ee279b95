"""Large products on Hopper: one warpgroup copies operands into a ring of stages, and the others multiply.

A group stays on its compute unit and works through many tiles. The warpgroups that multiply form teams,
which take the tiles in turn, so that one team's epilogue runs beside the next one's products. Where a
panel of weights fits beside the ring, the group keeps to that panel and copies it only once.
"""

from dataclasses import replace

import numpy as np

from onnx_exec.ir.indexing import count
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.kernels.opencl.gpu import warpgroups
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, GpuPrinter
from onnx_exec.kernels.opencl.gpu.shifted import ShiftedStages
from onnx_exec.kernels.opencl.gpu.stages import Stages
from onnx_exec.kernels.opencl.gpu.tiles import Piped
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target


def generate(matrices: Matrices, dtype: np.dtype, tiling: Piped, target: Target) -> list[Kernel]:
    return _Piped(matrices, dtype, tiling, target).kernels()


class _Piped:
    """Local memory holds the stages of `a`, those of `b`, and then three kinds of signal.

    They say that a stage is full, that a stage is free, and that it is a team's turn.
    """

    def __init__(self, matrices: Matrices, dtype: np.dtype, tiling: Piped, target: Target) -> None:
        self.matrices, self.tiling, self.warps = matrices, tiling, tiling.warps
        threads = (tiling.teams * tiling.members + 1) * warpgroups.THREADS
        self.code = code = GpuPrinter(replace(target, threads=threads), matrices.step.store)
        self.stages = (
            ShiftedStages(code, matrices, dtype, self.warps, tiling.grid)
            if tiling.grid
            else Stages(code, matrices, dtype, self.warps)
        )
        self.tiles, self.turns = count(self.stages.grid), self.stages.turns
        self.tile = Symbol("tile", 0, tiling.groups).size

    def kernels(self) -> list[Kernel]:
        code, tiling, warps = self.code, self.tiling, self.warps
        code.line(f"local ulong *full = (local ulong *)(shared + {tiling.operand_bytes});")
        code.line(f"local ulong *spent = full + {tiling.stages}, *called = spent + {tiling.stages};")
        with code.block(f"if ({code.text(code.thread)} == 0)"):
            code.line(f"SET_UP_SIGNALS(full, {tiling.stages}, {warpgroups.THREADS + 1});")
            code.line(f"SET_UP_SIGNALS(spent, {tiling.stages + tiling.teams}, {warps.rows});")
        code.line(f"PUBLISH_SIGNALS; {BARRIER}")
        workers = code.target.threads // warpgroups.THREADS - 1
        worker = code.integer(
            "worker", f"uniform({code.text(code.thread // warpgroups.THREADS)})", workers + 1
        )
        copying, multiplying = tiling.registers
        with code.block(f"if ({code.text(worker)} == {workers})"):
            code.line(f"KEEP_REGISTERS({copying});")
            self._copy()
        with code.block(f"OTHERWISE({code.text(worker)} < {workers})"):
            code.line(f"TAKE_REGISTERS({multiplying});")
            self._multiply(worker)
        notes = ", kept" * bool(tiling.kept) + ", shifted" * bool(tiling.grid)
        label = self.matrices.label(f"piped {tiling.teams} of {warps.height}x{warps.width}{notes}")
        return self.matrices.kernels(code, code.finished(label, tiling.groups, tiling.local_bytes, 1, False))

    def _slot(self, item: Size, turn: Size) -> tuple[Size, str]:
        """The stage that holds a turn of a tile, and how often the ring has been gone round."""
        code, stages = self.code, self.tiling.stages
        position = code.integer("position", item // self.tiling.groups * self.turns + turn)
        return code.integer("slot", position % stages, stages), code.text(position // stages)

    def _weights_at(self, slot: Size, turn: Size) -> Size:
        stage = turn if self.tiling.kept else slot
        return self.tiling.stages * self.tiling.rows_bytes + 2 * stage * self.stages.weights_per_turn

    def _copy(self) -> None:
        code, tiling, thread = self.code, self.tiling, self.code.thread % warpgroups.THREADS
        with code.loop("item", self.tiles, self.tile, tiling.groups, unroll=1) as item:
            place = self.stages.place(code.in_direction(item, self.tiles))
            rows = self.stages.rows(place, thread, warpgroups.THREADS)
            with code.loop("turn", self.turns, unroll=1) as turn:
                slot, lap = self._slot(item, turn)
                signal, nbytes = f"full + {code.text(slot)}", 2 * self.stages.weights_per_turn
                code.line(f"AWAIT_SIGNAL(spent + {code.text(slot)}, {lap} - 1);")
                with code.block(f"if ({code.text(thread)} == 0)"):
                    to, source = code.text(self._weights_at(slot, turn)), self.stages.weights(place, turn)
                    copy = f"COPY_BLOCK(shared + ({to}), {source}, {nbytes}, {signal});"
                    if tiling.kept:
                        copy = f"if ({code.text(item)} < {tiling.groups}) {copy} else SIGNAL({signal});"
                    code.line(copy)
                self.stages.copy_rows(place, rows, turn, slot * tiling.rows_bytes, thread)
                code.line(f"SIGNAL_AFTER_COPIES({signal});")
        code.line("COMMIT_COPIES; AWAIT_COPIES(0);")

    def _multiply(self, worker: Size) -> None:
        code, tiling, warps, step = self.code, self.tiling, self.warps, self.matrices.step
        team, member = worker // tiling.members, worker % tiling.members
        first = self.tile + team * tiling.groups
        with code.loop("item", self.tiles, first, tiling.teams * tiling.groups, unroll=1) as item:
            place = self.stages.place(code.in_direction(item, self.tiles))
            with code.bind(place.at):
                sums = self.stages.sums(place)
                leads = f"if ({code.text(sums.lane)} == 0)"
                early = tiling.early_vectors // max(self.matrices.epilogue_reads, 1)
                code.preload(step.store, sums.spots()[:early], weights=False)
                code.prefetch(step.store, sums.spots()[early:])
                if tiling.teams > 1:
                    calls = code.text((item // tiling.groups + tiling.teams - 1) // tiling.teams)
                    code.line(f"AWAIT_SIGNAL(called + {code.text(team)}, {calls} - 1);")
                code.line(f"PIN(sums, {sums.count}); int last = -1;")
                with code.loop("turn", self.turns, unroll=1) as turn:
                    slot, lap = self._slot(item, turn)
                    code.line(f"AWAIT_SIGNAL(full + {code.text(slot)}, {lap});")
                    own = member * warps.m * warpgroups.ROWS * self.stages.line_bytes
                    self.stages.start_products(slot * tiling.rows_bytes + own, self._weights_at(slot, turn))
                    code.line("AWAIT_PRODUCTS(1);")
                    code.line(f"if (last >= 0) {leads} SIGNAL(spent + last);")
                    code.line(f"last = {code.text(slot)};")
                if tiling.teams > 1:
                    code.line(f"{leads} SIGNAL(called + {code.text((team + 1) % tiling.teams)});")
                code.line(f"AWAIT_PRODUCTS(0); PIN(sums, {sums.count});")
                code.line(f"{leads} SIGNAL(spent + last);")
                sums.finish(step.total, step.store)
