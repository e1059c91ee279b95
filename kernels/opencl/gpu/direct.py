"""Tensor-core products whose operands go from global memory straight to registers.

With no staging and no barrier in its loop, this suits small and thin products, and any `a` that has to
be computed. A lane reads eight consecutive depths of a row. They feed two multiplications, since the
order of a sum's terms does not matter as long as `b` agrees.
"""

from collections.abc import Sequence

import numpy as np

from onnx_exec.ir.indexing import count
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.gpu import norms
from onnx_exec.kernels.opencl.gpu.fragments import BATCH, Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import NARROW, WAIT, GpuPrinter
from onnx_exec.kernels.opencl.gpu.tiles import CHUNK, Direct
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target


def multiply(
    code: GpuPrinter,
    dtype: np.dtype,
    sums: str,
    rows: Sequence[str],
    columns: Sequence[str],
    reused: bool = False,
) -> None:
    """Add a chunk's products to the sums. The operands are each lane's uint4, eight rows or columns apart.

    Rows that are `reused` are worth the registers that putting their words in order takes.
    """
    join = "fragment" if reused else "(uint4)"
    for first, second in ("xy", "zw"):
        a = [
            f"{join}({top}.{first}, {bottom}.{first}, {top}.{second}, {bottom}.{second})"
            for top, bottom in zip(rows[::2], rows[1::2])
        ]
        multiply_fragments(code, dtype, sums, a, [f"{column}.{first}{second}" for column in columns])


def multiply_fragments(
    code: GpuPrinter, dtype: np.dtype, sums: str, a: Sequence[str], b: Sequence[str]
) -> None:
    with code.block():
        code.line(f"const uint4 a[] = {{{', '.join(a)}}};")
        code.line(f"const uint2 b[] = {{{', '.join(b)}}};")
        code.line(f"MMA({NARROW[dtype]}, {sums}, a, b, {len(a)}, {len(b)});")


class Panels:
    """`b`, packed so that a warp reads one fragment of one chunk in one piece."""

    def __init__(self, matrices: Matrices, warps: Warps, chunks: Size, dtype: np.dtype) -> None:
        fragment, column = warps.column_digits()
        outer = [("n", ceil_div(matrices.columns, warps.width), warps.width), ("k", chunks, CHUNK)]
        self.buffer, self._matrix = matrices.pack([*outer, *fragment, *column, ("k", CHUNK, 1)], dtype)
        self._chunks = chunks

    def load(self, sums: Fragments, panel: Size, chunk: Size, slot: int) -> None:
        """Read a warp's fragments of a chunk into a slot of the array `weights`."""
        code, warps = sums.code, sums.warps
        start = code.index(self._matrix) + (panel * self._chunks + chunk) * CHUNK * warps.width
        for n in range(warps.n):
            pointer = code.at(self.buffer, start + ((sums.first_fragment + n) * 32 + sums.lane) * 8)
            code.line(f"weights[{slot * warps.n + n}] = *(global const uint4 *)({pointer});")


def read_row(code: GpuPrinter, matrices: Matrices, row: dict[Symbol, Size], k: Size, dtype: np.dtype) -> str:
    """Eight elements of a row of `a`, from depth `k` on."""
    with code.bind(row):
        if not matrices.has_vectors(8):
            return code.pack(matrices.elements(code, k, 8), dtype).text
        spot = matrices.depth_spot(code, k, 8)
        with code.visit(spot):
            return code.bits(matrices.step.a, dtype, spot.tests).text


def generate(matrices: Matrices, dtype: np.dtype, tiling: Direct, target: Target) -> list[Kernel]:
    step, warps, code = matrices.step, tiling.warps, GpuPrinter(target, matrices.step.store)
    grid, block, panel = matrices.grid(warps.height, warps.width)
    rounds = ceil_div(matrices.depth, CHUNK * tiling.chunks * warps.depth * tiling.parts)
    panels = Panels(matrices, warps, tiling.parts * rounds * tiling.chunks * warps.depth, dtype)
    at = code.decode_tile(grid)
    top, left = at[block] * warps.height, at[panel] * warps.width
    sums = Fragments(code, warps, lambda row, n, width: matrices.outputs(code, top + row, left + n, width))

    def chunk(turn: Size, n: int) -> Size:
        return ((at[matrices.part] * rounds + turn) * tiling.chunks + n) * warps.depth + sums.share

    with code.bind(at):
        if panels.buffer.contents is None:
            code.line(WAIT)
        code.line(f"uint4 weights[{tiling.chunks * warps.n}];")
        for n in range(tiling.chunks):
            panels.load(sums, at[panel], chunk(0, n), n)
        rows = [code.locate("row", top + row, step.rows)[0] for row in sums.rows()]
        early = sums.spots()[: BATCH if tiling.small else 0]
        code.preload(step.store, early, weights=True)
        if step.producer:
            matrices.step = norms.compute(code, step, tiling, top, at[panel])
        elif panels.buffer.contents is not None:
            code.line(WAIT)
        code.preload(step.store, early, weights=False)
        with code.loop("round", rounds, unroll=1) as turn:
            operands = [
                [read_row(code, matrices, row, chunk(turn, n) * CHUNK + sums.quad * 8, dtype) for row in rows]
                for n in range(tiling.chunks)
            ]
            for n, words in enumerate(operands):
                multiply(code, dtype, "sums", words, [f"weights[{n * warps.n + j}]" for j in range(warps.n)])
                if not isinstance(turn, int):
                    with code.when([(turn + 1, rounds)]):
                        panels.load(sums, at[panel], chunk(turn + 1, n), n)
        sums.finish(step.total, step.store)
    label = matrices.label(f"direct {warps.height}x{warps.width}/{warps.depth}")
    label += " after a norm" * bool(step.producer)
    memory = norms.local_bytes(tiling, int(matrices.depth)) if step.producer else warps.partial_bytes
    return matrices.kernels(code, code.finished(label, count(grid), memory, tiling.resident, tiling.small))
