"""Stages that hold each pixel of a convolution's input once, where plain ones hold it once for each tap.

Rows are the positions of a padded grid of pixels, so each tap reads the same stage from a later row on.
Positions in the padding give no result. The swizzle follows addresses, so it holds from any row on.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.indexing import Axis, count, dense_strides, estimate, flatten
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.expr import Load
from onnx_exec.kernels.opencl.gpu import warpgroups
from onnx_exec.kernels.opencl.gpu.fragments import Warps
from onnx_exec.kernels.opencl.gpu.matrices import Matrices, output_spots
from onnx_exec.kernels.opencl.gpu.printer import GpuPrinter, Spot
from onnx_exec.kernels.opencl.gpu.stages import STAGE, Place, Stages


class Grid(NamedTuple):
    # The padded sides, and the positions in the call being compiled.
    sides: tuple[int, ...]
    positions: int
    # How many rows later each tap reads, in the order of the depth.
    shifts: tuple[int, ...]
    channels: int

    @property
    def chunk(self) -> int:
        """The channels in a stage."""
        return min(self.channels, STAGE)

    def lines(self, height: int) -> int:
        return height + max(self.shifts)

    def stage_bytes(self, height: int) -> int:
        """Whole periods of the swizzle."""
        return int(ceil_div(2 * self.chunk * self.lines(height), 1024)) * 1024


def grid_of(matrices: Matrices) -> Grid | None:
    """For a convolution of stride 1, whose `a` can be copied as it is."""
    step, image = matrices.whole, matrices.whole.image
    if image is None or not isinstance(image.element, Load) or not sizes.same(count(step.batch), 1):
        return None
    window, (*taps, channel) = image.window, image.taps
    numbers = [*(axis.extent for axis in (*image.axes[1:], *step.rows[1:])), *itertools.chain(*window.pads)]
    if not all(isinstance(n, int) and n >= 0 for n in numbers) or max(window.strides) > 1:
        return None
    *order, last = [axis for axis in step.depth if axis.extent != 1]
    if not order or last is not channel or (channel.extent % STAGE and channel.extent not in (16, 32)):
        return None
    # The padding after one line is the padding before the next.
    edges = zip(image.axes[2:], window.pads, step.rows[1:])
    sides = tuple(int(max(axis.extent + max(pads), outputs.extent)) for axis, pads, outputs in edges)
    steps = zip(taps, dense_strides(sides, range(len(sides))), window.dilations)
    apart = {tap: int(stride * gap) for tap, stride, gap in steps}
    shifts = map(sum, itertools.product(*(range(0, tap.extent * apart[tap], apart[tap]) for tap in order)))
    return Grid(sides, estimate(step.rows[0].extent) * math.prod(sides), tuple(shifts), int(channel.extent))


class ShiftedStages(Stages):
    def __init__(
        self, code: GpuPrinter, matrices: Matrices, dtype: np.dtype, warps: Warps, grid: Grid
    ) -> None:
        self._grid, self.line_bytes = grid, 2 * grid.chunk
        self._axes = [Axis("image", matrices.whole.rows[0].extent), *(Axis("side", n) for n in grid.sides)]
        self.turns, self.blocks = grid.channels // grid.chunk, ceil_div(len(grid.shifts) * grid.chunk, STAGE)
        depth = [("k", self.turns, STAGE), ("k", self.blocks, STAGE * self.turns)]
        self._set_up(code, matrices, dtype, warps, count(self._axes), depth[self.turns == 1 :])

    def _indices(self, row: Size) -> tuple[list[Size], list[str]]:
        at, tests = self.code.locate("position", row, self._axes)
        return [at[axis] for axis in self._axes], tests

    def _outputs(self, row: Size, column: Size, width: int) -> list[Spot]:
        code, step = self.code, self.matrices.step
        extents = [axis.extent for axis in self.matrices.whole.rows]
        indices, tests = self._indices(row)
        clamped = [code.clamp("output", index, extent) for index, extent in zip(indices, extents)]
        at = code.locate("row", flatten([index for index, _ in clamped], extents), step.rows)[0]
        tests = [*tests, *(test for _, found in clamped for test in found)]
        return output_spots(code, at, tests, step.column, column, width)

    def rows(self, place: Place, thread: Size, threads: int) -> list:
        return []

    def copy_rows(self, place: Place, rows: object, turn: Size, start: Size, thread: Size) -> None:
        code, image, lines = self.code, self.matrices.whole.image, self._grid.lines(self.warps.height)
        assert image is not None
        (picture, channel, *spatial), pieces = image.axes, self.line_bytes // 16
        first = turn * STAGE + thread % pieces * 8
        to = start + code.swizzled(thread, pieces) * 16
        with code.loop("line", lines, thread // pieces, warpgroups.THREADS // pieces, unroll=4) as line:
            (number, *indices), exists = self._indices(place.top + line)
            pixel: dict[Symbol, Size] = {
                axis: index - pads[0] for axis, index, pads in zip(spatial, indices, image.window.pads)
            }
            inside = code.tests([(pixel[axis], axis.extent) for axis in spatial])
            tests = ["0"] if inside is None else [*exists, *inside]
            with code.visit(Spot({**place.at, picture: number, **pixel}, channel, first, 8)):
                code.copy(to + line * self.line_bytes, 0, image.element, self.dtype, tests)

    def _starts(self) -> Iterator[int]:
        for shift, k in itertools.product(self._grid.shifts, range(0, self._grid.chunk, warpgroups.DEPTH)):
            yield shift * self.line_bytes + 2 * k
