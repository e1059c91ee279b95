"""Tensor-core products whose operands are copied to local memory a few stages ahead of their use.

A stage holds 64 depths. Rows of `a` are swizzled, and `b` is packed in 8x8 blocks, so that both
ldmatrix and Hopper's wgmma read them without bank conflicts.
"""

import numpy as np

from onnx_exec.ir.indexing import count
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl.gpu.direct import multiply_fragments
from onnx_exec.kernels.opencl.gpu.fragments import BATCH, Fragments
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, NARROW, WAIT, GpuPrinter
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
        '        : "l"(DESCRIBE_A(a)), "l"(DESCRIBE_B(b)) : "memory")'
    )


def generate(matrices: Matrices, dtype: np.dtype, tiling: Staged, target: Target) -> list[Kernel]:
    return _Staged(matrices, dtype, tiling, target).kernels()


class _Staged:
    def __init__(self, matrices: Matrices, dtype: np.dtype, tiling: Staged, target: Target) -> None:
        self.matrices, self.dtype, self.tiling, self.warps = matrices, dtype, tiling, tiling.warps
        self.code = code = GpuPrinter(target, matrices.step.store)
        warps = tiling.warps
        self.grid, block, panel = matrices.grid(warps.height, warps.width)
        self.turns = ceil_div(matrices.depth, STAGE * tiling.parts)
        fragment, column = warps.column_digits()
        all_turns = self.turns * tiling.parts
        outer = [("n", panel.extent, warps.width), ("k", all_turns, STAGE)]
        self.packed, matrix = matrices.pack([*outer, *fragment, ("k", 8, 8), *column, ("k", 8, 1)], dtype)
        self.at = at = code.decode_tile(self.grid)
        self.top, left = at[block] * warps.height, at[panel] * warps.width
        self.first_turn = at[matrices.part] * self.turns
        self.panel_start = matrix + at[panel] * all_turns * STAGE * warps.width
        self.sums = Fragments(
            code, warps, lambda row, n, width: matrices.outputs(code, self.top + row, left + n, width)
        )
        self.asynchronous = "wgmma" in target.features

    def kernels(self) -> list[Kernel]:
        code, tiling, step = self.code, self.tiling, self.matrices.step
        whole = isinstance(self.turns, int) and self.turns <= tiling.stages
        ahead = int(self.turns) if whole else tiling.stages - 1 - tiling.overlapped
        early_weights = self.packed.contents is not None and tiling.small
        with code.bind(self.at):
            rows = [
                code.locate("row", self.top + first + code.thread // 8, step.rows)[0]
                for first in range(0, self.warps.height, code.target.threads // 8)
            ]
            for turn in range(ahead if early_weights else 0):
                with code.when([(turn, self.turns)]):
                    self._copy_weights(turn, turn)
            early = self.sums.spots()[: BATCH if self.sums.count <= 64 // tiling.resident else 0]
            code.preload(step.store, early if tiling.small else [], weights=True)
            code.line(WAIT)
            for turn in range(ahead):
                with code.when([(turn, self.turns)]):
                    self._copy_rows(rows, turn, turn)
                    if not early_weights:
                        self._copy_weights(turn, turn)
                code.line("COMMIT_COPIES;")
            code.preload(step.store, early, weights=False)
            with code.loop("turn", self.turns, unroll=1) as now:
                code.line(f"AWAIT_COPIES({ahead - 1});")
                code.line(f"{'PUBLISH_COPIES; ' * self.asynchronous}{BARRIER}")
                stage = "stage"
                code.line(f"local char *stage = {self._stage(now % tiling.stages)};")
                if self.asynchronous:
                    self._start_products(stage)
                if not whole:
                    with code.when([(now + ahead, self.turns)]):
                        slot = code.integer("slot", (now + ahead) % tiling.stages, tiling.stages)
                        self._copy_rows(rows, now + ahead, slot)
                        self._copy_weights(now + ahead, slot)
                code.line("COMMIT_COPIES;")
                if self.asynchronous:
                    code.line(f"AWAIT_PRODUCTS({int(tiling.overlapped)});")
                else:
                    self._multiply(stage)
            if self.asynchronous:
                code.line(f"AWAIT_PRODUCTS(0); PIN(sums, {self.sums.count});")
            self.sums.finish(step.total, step.store)
        label = self.matrices.label(f"staged {self.warps.height}x{self.warps.width}*{tiling.stages}")
        main = code.finished(label, count(self.grid), tiling.local_bytes, tiling.resident, tiling.small)
        return self.matrices.kernels(code, main)

    def _stage(self, slot: Size, offset: Size = 0) -> str:
        return (
            f"shared + {self.code.text(slot * (self.warps.height + self.warps.width) * ROW_BYTES + offset)}"
        )

    def _copy_rows(self, rows: list[dict], turn: Size, slot: Size) -> None:
        code, piece, line = self.code, self.code.thread % 8, self.code.thread // 8
        spot = self.matrices.depth_spot(code, (self.first_turn + turn) * STAGE + piece * 8, 8)
        swizzled = code.integer("piece", f"{code.text(piece)} ^ {code.text(line % 8)}", 8)
        for n, row in enumerate(rows):
            with code.bind(row), code.visit(spot):
                source = code.source(self.matrices.step.a, self.dtype)
            assert source is not None
            to = self._stage(slot, (n * code.target.threads // 8 + line) * ROW_BYTES + swizzled * 16)
            code.line(f"COPY({to}, {source[0]}, {' && '.join([*spot.tests, *source[1]]) or 1});")

    def _copy_weights(self, turn: Size, slot: Size) -> None:
        code, pieces = self.code, self.warps.width * 8
        start = code.index(self.panel_start) + (self.first_turn + turn) * pieces * 8
        for first in range(0, pieces, code.target.threads):
            piece = first + code.thread
            with code.when([(piece, pieces)]):
                to = self._stage(slot, self.warps.height * ROW_BYTES + piece * 16)
                code.line(f"COPY({to}, {code.at(self.packed, start + piece * 8)}, 1);")

    def _weights(self, stage: str, offset: Size) -> str:
        return f"{stage} + {self.code.text((self.warps.height + self.sums.first_fragment * 8) * ROW_BYTES + offset)}"

    def _start_products(self, stage: str) -> None:
        code, kind, width = self.code, NARROW[self.dtype], 8 * self.warps.n
        name = f"WGMMA_{kind}_{width}"
        emulated = f"#define {name}(sums, a, b) WGMMA({kind}, {width}, sums, a, b)"
        code.helpers[name] = emulated if "emulated" in code.target.features else _wgmma(kind, width)
        rows = self.sums.first_row // 64 * 64 * ROW_BYTES
        code.line("BEGIN_PRODUCTS;")
        for n in range(STAGE // 16):
            code.line(f"{name}(sums, {stage} + {code.text(rows + n * 32)}, {self._weights(stage, n * 256)});")
        code.line("COMMIT_PRODUCTS;")

    def _multiply(self, stage: str) -> None:
        code, warps, lane = self.code, self.warps, self.sums.lane
        code.line(f"uint4 rows[{warps.m}], columns[{warps.n}];")
        for n in range(STAGE // 16):
            if n % 2 == 0:
                columns = self._weights(stage, n * 256 + lane * 16)
                code.line(f"LOAD_MATRICES(columns, {warps.n}, {columns}, {8 * ROW_BYTES});")
            row = code.text((self.sums.first_row + lane % 16) * ROW_BYTES)
            piece = f"(({code.text(2 * n + lane // 16)}) ^ {code.text(lane % 8)})"
            code.line(f"LOAD_MATRICES(rows, {warps.m}, {stage} + {row} + {piece} * 16, {16 * ROW_BYTES});")
            b = [f"columns[{j}].{'zw' if n % 2 else 'xy'}" for j in range(warps.n)]
            multiply_fragments(code, self.dtype, "sums", [f"rows[{i}]" for i in range(warps.m)], b)
