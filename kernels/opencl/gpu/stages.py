"""How the operands of a tensor-core product lie in local memory, and how they get there.

A stage holds 64 depths. Rows of `a` are swizzled, and `b` is packed in 8x8 blocks, so that both
ldmatrix and Hopper's wgmma read them without bank conflicts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.gpu import warpgroups
from onnx_exec.kernels.opencl.gpu.fragments import Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import GpuPrinter, Spot
from onnx_exec.kernels.opencl.target import Target

STAGE = 64
ROW_BYTES = 2 * STAGE
# The indices of a row, and the tests that it exists.
Row = tuple[dict[Symbol, Size], list[str]]


def can_copy(matrices: Matrices, dtype: np.dtype, target: Target) -> bool:
    """Whether `a` lies in memory as the tensor cores take it."""
    if not matrices.has_vectors(8):
        return False
    step, code = matrices.step, GpuPrinter(target, matrices.step.store)
    with code.visit(matrices.depth_spot(code, code.integer("k", "0") * 8, 8)):
        return code.can_copy(step.a, dtype)


class Place(NamedTuple):
    """Where a tile lies."""

    at: dict[Symbol, Size]
    top: Size
    left: Size
    first_turn: Size
    # Where its first stage starts among the packed weights.
    weights: Size


class Stages:
    """A product's tiles, each of which goes through the depth in `turns` stages."""

    def __init__(self, code: GpuPrinter, matrices: Matrices, dtype: np.dtype, warps: Warps) -> None:
        self.code, self.matrices, self.dtype, self.warps = code, matrices, dtype, warps
        self.grid, self._block, self.panel = matrices.grid(warps.height, warps.width)
        self.turns = ceil_div(matrices.depth, STAGE * matrices.part.extent)
        fragment, column = warps.column_digits()
        outer = [("n", self.panel.extent, warps.width), ("k", self.turns * matrices.part.extent, STAGE)]
        self.packed, self._matrix = matrices.pack(
            [*outer, *fragment, ("k", 8, 8), *column, ("k", 8, 1)], dtype
        )

    def place(self, tile: Size) -> Place:
        at, warps, part = self.code.decode(tile, self.grid), self.warps, self.matrices.part
        top, left, first_turn = (
            at[self._block] * warps.height,
            at[self.panel] * warps.width,
            at[part] * self.turns,
        )
        weights = (left * self.turns * part.extent + first_turn * warps.width) * STAGE
        return Place(at, top, left, first_turn, sizes.substitute(self._matrix, at) + weights)

    def sums(self, place: Place) -> Fragments:
        def spots(row: Size, column: Size, width: int) -> list[Spot]:
            return self.matrices.outputs(self.code, place.top + row, place.left + column, width)

        return Fragments(self.code, self.warps, spots)

    def rows(self, place: Place, firsts: Sequence[int], thread: Size) -> list[Row]:
        """The rows that a work-item copies. Eight work-items share each."""
        return [self.code.locate("row", place.top + n + thread // 8, self.matrices.step.rows) for n in firsts]

    def copy_rows(self, place: Place, rows: Sequence[Row], turn: Size, start: Size, thread: Size) -> None:
        """Start to copy a stage of `a` to the byte `start` of local memory."""
        code, piece, line = self.code, thread % 8, thread // 8
        spot = self.matrices.depth_spot(code, (place.first_turn + turn) * STAGE + piece * 8, 8)
        swizzled = code.integer("piece", f"{code.text(piece)} ^ {code.text(line % 8)}", 8)
        to, apart = start + line * ROW_BYTES + swizzled * 16, self.warps.height // len(rows) * ROW_BYTES
        for n, (row, exists) in enumerate(rows):
            with code.bind({**place.at, **row}), code.visit(spot):
                code.copy(to, n * apart, self.matrices.step.a, self.dtype, [*exists, *spot.tests])

    def weights(self, place: Place, turn: Size, offset: Size = 0) -> str:
        """A pointer into a stage of the packed weights."""
        return self.code.at(self.packed, place.weights + turn * self.warps.width * STAGE + offset)

    def start_products(self, rows: Size, columns: Size) -> None:
        """Have a warpgroup multiply its operands, which start at these bytes of local memory."""
        code, warps = self.code, self.warps
        code.line(f"const uint a = DESCRIBE(shared + ({code.text(rows)}));")
        code.line(f"const uint b = DESCRIBE(shared + ({code.text(columns)}));")
        code.line("BEGIN_PRODUCTS;")
        for n in range(STAGE // warpgroups.DEPTH):
            for m in range(warps.m):
                a = f"LINES_AT(a + {2 * n + m * warpgroups.ROWS * ROW_BYTES // 16}, {ROW_BYTES}, 16)"
                b = f"BLOCKS_AT(b + {16 * n}, 128, {8 * ROW_BYTES})"
                warpgroups.multiply(code, self.dtype, 8 * warps.n, f"sums + {4 * m * warps.n}", a, b)
        code.line("COMMIT_PRODUCTS;")
