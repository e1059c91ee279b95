"""Float products in plain OpenCL C, through tiles in local memory.

A work-item holds a block of sums, in groups of four rows by four columns. The next slice of each
operand waits in registers while the present one is multiplied.
"""

from onnx_exec.ir import dtypes
from onnx_exec.ir.indexing import count
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl.gpu.fragments import store_sums
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, WAIT, GpuPrinter, vector
from onnx_exec.kernels.opencl.gpu.tiles import Portable
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target


def generate(matrices: Matrices, tiling: Portable, target: Target) -> list[Kernel]:
    return _Portable(matrices, tiling, target).kernels()


class _Portable:
    def __init__(self, matrices: Matrices, tiling: Portable, target: Target) -> None:
        self.matrices, self.tiling = matrices, tiling
        self.code = code = GpuPrinter(target, matrices.step.store)
        self.grid, block, panel = matrices.grid(tiling.height, tiling.width)
        self.turns = ceil_div(matrices.depth, tiling.depth * tiling.parts)
        depth = self.turns * tiling.parts * tiling.depth
        layout = [("n", panel.extent, tiling.width), ("k", depth, 1), ("n", tiling.width, 1)]
        self.packed, matrix = matrices.pack(layout, matrices.step.narrow or dtypes.FLOAT32)
        self.at = at = code.decode_tile(self.grid)
        self.top, self.left = at[block] * tiling.height, at[panel] * tiling.width
        self.first_turn = at[matrices.part] * self.turns
        self.panel_start = matrix + at[panel] * depth * tiling.width
        # Work-items that run together cover a squarish block, which takes the fewest local reads.
        near = min(tiling.columns, 8)
        self.row = code.integer("down", code.thread // near % tiling.rows, tiling.rows)
        across = code.thread // (near * tiling.rows) * near + code.thread % near
        self.column = code.integer("across", across, tiling.columns)
        self.a_pieces, self.b_pieces = (self._pieces(side) for side in (tiling.height, tiling.width))

    def _pieces(self, side: int) -> list[Size]:
        """The numbers of the vectors of four that this work-item copies. Spare work-items repeat the last."""
        code, total = self.code, side * self.tiling.depth // 4
        return [code.clamp("piece", n + code.thread, total)[0] for n in range(0, total, code.target.threads)]

    def kernels(self) -> list[Kernel]:
        code, tiling, step = self.code, self.tiling, self.matrices.step
        code.line(f"float4 sums[{tiling.m * tiling.n // 4}] = {{0}};")
        code.line(f"float4 next_a[{len(self.a_pieces)}], next_b[{len(self.b_pieces)}];")
        code.line(WAIT)
        with code.bind(self.at):
            rows = [
                code.locate("row", self.top + piece // (tiling.depth // 4), step.rows)[0]
                for piece in self.a_pieces
            ]
            self._fetch(rows, 0)
            with code.loop("turn", self.turns, unroll=1) as turn:
                code.line(f"local float *a = (local float *)shared + {code.text(turn % 2 * tiling.floats)};")
                code.line(f"local float4 *b = (local float4 *)(a + {tiling.depth * tiling.pitch});")
                self._stash()
                code.line(BARRIER)
                with code.when([(turn + 1, self.turns)]):
                    self._fetch(rows, turn + 1)
                self._multiply()
            spots = [
                spot
                for m in range(tiling.m)
                for n in range(tiling.n // 4)
                for spot in self.matrices.outputs(
                    code,
                    self.top + (m // 4 * tiling.rows + self.row) * 4 + m % 4,
                    self.left + (n * tiling.columns + self.column) * 4,
                    4,
                )
            ]
            sums = [f"sums[{n // 4}].s{n % 4}" for n in range(tiling.m * tiling.n)]
            store_sums(code, spots, sums, step.total, step.store)
        label = self.matrices.label(f"portable {tiling.height}x{tiling.width}x{tiling.depth}")
        return self.matrices.kernels(
            code,
            code.finished(
                label, count(self.grid), tiling.local_bytes, 2, small=self.matrices.is_light(code.target)
            ),
        )

    def _fetch(self, rows: list[dict], turn: Size) -> None:
        code, tiling, matrices = self.code, self.tiling, self.matrices
        first = (self.first_turn + turn) * tiling.depth
        for n, (row, piece) in enumerate(zip(rows, self.a_pieces)):
            k = first + piece % (tiling.depth // 4) * 4
            with code.bind(row):
                if matrices.has_vectors(4):
                    spot = matrices.depth_spot(code, k, 4)
                    with code.visit(spot):
                        value = code.spread(matrices.step.a)
                    value = f"{' && '.join(spot.tests)} ? {value} : (float4)0" if spot.tests else value
                else:
                    value = vector("float", matrices.elements(code, k, 4))
            code.line(f"next_a[{n}] = {value};")
        for n, piece in enumerate(self.b_pieces):
            address = code.index(self.panel_start) + first * tiling.width + piece * 4
            code.line(f"next_b[{n}] = {code.load(self.packed, address, 4).text};")

    def _stash(self) -> None:
        code, tiling = self.code, self.tiling
        for n, piece in enumerate(self.a_pieces):
            row, k = piece // (tiling.depth // 4), piece % (tiling.depth // 4) * 4
            for j in range(4):
                code.line(f"a[{code.text((k + j) * tiling.pitch + row)}] = next_a[{n}].s{j};")
        for n, piece in enumerate(self.b_pieces):
            code.line(f"b[{code.text(piece)}] = next_b[{n}];")

    def _multiply(self) -> None:
        code, tiling, vectors = self.code, self.tiling, self.tiling.n // 4
        with code.loop("k", tiling.depth, unroll=tiling.depth) as k:
            columns = [
                code.let("float4", f"b[{code.text((k * vectors + n) * tiling.columns + self.column)}]")
                for n in range(vectors)
            ]
            for m in range(tiling.m):
                position = code.text(k * (tiling.pitch // 4) + m // 4 * tiling.rows + self.row)
                rows = code.let("float4", f"((local float4 *)a)[{position}]")
                for n, column in enumerate(columns):
                    code.line(f"sums[{m * vectors + n}] += {rows}.s{m % 4} * {column};")
