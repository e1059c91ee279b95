"""How the operands of a tensor-core product lie in local memory, and how they get there.

A stage holds 64 depths. Rows of `a` are swizzled, and `b` is packed in 8x8 blocks, so that both
ldmatrix and Hopper's wgmma read them without bank conflicts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.gpu import warpgroups
from onnx_exec.kernels.opencl.gpu.fragments import Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import Layout, Matrices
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

    # The bytes from one row of a stage to the next, and the blocks of 64 depths that `b` has in a stage.
    line_bytes = ROW_BYTES
    blocks: Size = 1

    def __init__(self, code: GpuPrinter, matrices: Matrices, dtype: np.dtype, warps: Warps) -> None:
        self.turns = ceil_div(matrices.depth, STAGE * matrices.part.extent)
        depth = [("k", self.turns * matrices.part.extent, STAGE)]
        self._set_up(code, matrices, dtype, warps, matrices.rows, depth)

    def _set_up(
        self, code: GpuPrinter, matrices: Matrices, dtype: np.dtype, warps: Warps, rows: Size, depth: Layout
    ) -> None:
        self.code, self.matrices, self.dtype, self.warps = code, matrices, dtype, warps
        self.grid, self._block, self.panel = matrices.grid(warps.height, warps.width, rows)
        self.weights_per_turn = self.blocks * warps.width * STAGE
        (fragment, column), panels = warps.column_digits(), ("n", self.panel.extent, warps.width)
        layout = [panels, *depth, *fragment, ("k", 8, 8), *column, ("k", 8, 1)]
        self.packed, self._matrix = matrices.pack(layout, dtype)

    def place(self, tile: Size) -> Place:
        at, part = self.code.decode(tile, self.grid), self.matrices.part
        first_turn = at[part] * self.turns
        weights = (at[self.panel] * part.extent * self.turns + first_turn) * self.weights_per_turn
        top, left = at[self._block] * self.warps.height, at[self.panel] * self.warps.width
        return Place(at, top, left, first_turn, sizes.substitute(self._matrix, at) + weights)

    def sums(self, place: Place) -> Fragments:
        def spots(row: Size, column: Size, width: int) -> list[Spot]:
            return self._outputs(place.top + row, place.left + column, width)

        return Fragments(self.code, self.warps, spots, grouped="wgmma" in self.code.target.features)

    def _outputs(self, row: Size, column: Size, width: int) -> list[Spot]:
        return self.matrices.outputs(self.code, row, column, width)

    def rows(self, place: Place, thread: Size, threads: int) -> list[Row]:
        """The rows that one of so many work-items copies. Eight of them share each."""
        firsts = range(0, self.warps.height, threads // 8)
        return [self.code.locate("row", place.top + n + thread // 8, self.matrices.step.rows) for n in firsts]

    def copy_rows(self, place: Place, rows: Sequence[Row], turn: Size, start: Size, thread: Size) -> None:
        """Start to copy a stage of `a` to the byte `start` of local memory."""
        code, piece, line = self.code, thread % 8, thread // 8
        spot = self.matrices.depth_spot(code, (place.first_turn + turn) * STAGE + piece * 8, 8)
        swizzled = code.swizzled(thread, 8)
        to, apart = start + line * ROW_BYTES + swizzled * 16, self.warps.height // len(rows) * ROW_BYTES
        for n, (row, exists) in enumerate(rows):
            with code.bind({**place.at, **row}), code.visit(spot):
                code.copy(to, n * apart, self.matrices.step.a, self.dtype, [*exists, *spot.tests])

    def weights(self, place: Place, turn: Size, offset: Size = 0) -> str:
        """A pointer into a stage of the packed weights."""
        return self.code.at(self.packed, place.weights + turn * self.weights_per_turn + offset)

    def _starts(self) -> Iterator[int]:
        """The byte at which `a` starts, for each 16 depths of a stage."""
        return iter(range(0, ROW_BYTES, 2 * warpgroups.DEPTH))

    def start_products(self, rows: Size, columns: Size) -> None:
        """Have a warpgroup multiply its operands, which start at these bytes of local memory."""
        code, warps = self.code, self.warps
        code.line(f"const uint a = DESCRIBE(shared + ({code.text(rows)}));")
        code.line(f"const uint b = DESCRIBE(shared + ({code.text(columns)}));")
        code.line("BEGIN_PRODUCTS;")
        for n, start in enumerate(self._starts()):
            block, k = divmod(n * warpgroups.DEPTH, STAGE)
            b = f"BLOCKS_AT(b + {block * warps.width * ROW_BYTES // 16 + k}, 128, {8 * ROW_BYTES})"
            for m in range(warps.m):
                first = start + m * warpgroups.ROWS * self.line_bytes
                a = f"LINES_AT(a + {first // 16}, {self.line_bytes}, 16)"
                warpgroups.multiply(code, self.dtype, 8 * warps.n, f"sums + {4 * m * warps.n}", a, b)
        code.line("COMMIT_PRODUCTS;")
