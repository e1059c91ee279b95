"""What the product templates share: reading `a`, packing `b`, and splitting the depth among tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.indexing import Axis, count, estimate, position, unflatten
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer, Contents
from onnx_exec.kernels.opencl.expr import Const, Expr, Load
from onnx_exec.kernels.opencl.gpu import loops
from onnx_exec.kernels.opencl.gpu.printer import GpuPrinter, Spot
from onnx_exec.kernels.opencl.loops import dividing_width, materialise
from onnx_exec.kernels.opencl.steps import Kernel, Loop, Product
from onnx_exec.kernels.opencl.target import Target

# Multiply-adds per compute unit.
LIGHT_WORK = 4 << 20
# A layout lists the digits of the depth "k" and of the column "n" in memory order, each with its
# extent and the distance that one step of it covers.
Layout = Sequence[tuple[str, Size, int]]


def _pack(source: np.ndarray, out: np.ndarray, batch_axes: int, layout: Layout) -> None:
    matrices = source.astype(out.dtype).reshape(math.prod(source.shape[:batch_axes]), -1, source.shape[-1])
    padded = [math.prod(int(extent) for name, extent, _ in layout if name == axis) for axis in "kn"]
    matrices = np.pad(matrices, [(0, 0), *((0, end - size) for end, size in zip(padded, matrices.shape[1:]))])
    order = sorted(range(len(layout)), key=lambda n: (layout[n][0], -layout[n][2]))
    digits = matrices.reshape(-1, *(int(layout[n][1]) for n in order))
    packed = digits.transpose(0, *(1 + np.argsort(order)))
    out.reshape(packed.shape)[...] = packed


class Matrices:
    """A product over few axes, with the steps that have to run before and after its kernel."""

    def __init__(self, step: Product) -> None:
        if load := expr.heaviest_load(step.a):
            step = replace(step, depth=sorted(step.depth, key=lambda axis: -expr.spread(load.address, axis)))
        # The product as it was given, and over as few axes as possible.
        self.whole, self.step = step, step.merged()
        self.rows, self.columns, self.depth = count(step.rows), step.column.extent, count(step.depth)
        self.part = Axis("part", 1)
        self.before: list[Loop] = []
        self.after: list[Loop] = []

    @property
    def dimensions(self) -> tuple[int, int, int, int]:
        """The present number of matrices, and their rows, columns and depth."""
        return (
            estimate(count(self.step.batch)),
            estimate(self.rows),
            estimate(self.columns),
            estimate(self.depth),
        )

    def is_light(self, target: Target) -> bool:
        """Whether the product takes so little time that a launch of its own would show."""
        return math.prod(self.dimensions) <= LIGHT_WORK * target.units

    def has_vectors(self, width: int) -> bool:
        """Whether `width` consecutive depths differ only in the last axis."""
        return sizes.same(self.step.depth[-1].extent % width, 0)

    @property
    def overlap(self) -> int:
        """About how many rows read each element of `a`."""
        load = expr.heaviest_load(self.step.a)
        elements = estimate(count(self.step.batch) * self.rows * self.depth)
        return max(round(elements / max(estimate(load.buffer.size), 1)), 1) if load else 1

    @property
    def epilogue_reads(self) -> int:
        """The halves that the epilogue reads for each result, weights aside."""
        loads = (x for x in expr.walk(self.step.store) if isinstance(x, Load) and x.buffer.contents is None)
        return sum(x.buffer.dtype.itemsize for x in loads if self.step.column in x.axes) // 2

    @property
    def epilogue_calls(self) -> int:
        return sum(isinstance(x, expr.Call) for x in expr.walk(self.step.store))

    def store_rows(self, dtype: np.dtype) -> None:
        """Compute `a` in a step of its own."""
        step = self.step
        axes = [*(axis for axis in step.batch if axis in step.a.axes), *step.rows, *step.depth]
        copy, a = materialise(step.a, axes, dtype)
        self.before.append(copy)
        self.step = replace(step, a=a)

    def split(self, parts: int) -> None:
        """Have the kernel store the sums over `parts` of the depth, and a later step add them in order."""
        if parts > 1:
            step, self.part = self.step, Axis("part", parts)
            copy, partial_sum = materialise(step.total, [self.part, *step.outer_axes])
            finish = expr.rewriter({}, {step.total: _sum_over(self.part, partial_sum)})
            self.after.append(Loop(step.outer_axes, finish(step.store)))
            self.step = replace(step, store=copy.store)

    def pack(self, layout: Layout, dtype: np.dtype) -> tuple[Buffer, Size]:
        """A buffer with `b` in this layout, padded with zeros, and where the present matrix starts."""
        whole, digits = self.whole, [Axis(name, extent) for name, extent, _ in layout]
        batch = self.step.batch
        start = position(batch) * count(digits)
        weights = expr.constant_view(whole.b, [*whole.batch, *whole.depth, whole.column])
        if weights is not None:
            fill = partial(_pack, batch_axes=len(whole.batch), layout=layout)
            contents = Contents(weights, (len(whole.batch), *layout), fill)
            return Buffer(dtype, count([*batch, *digits]), contents), start
        k, n = (
            sum((digit.index * step for digit, (name, _, step) in zip(digits, layout) if name == axis), 0)
            for axis in "kn"
        )
        values: dict[Symbol, Size] = dict(zip(whole.depth, unflatten(k, [a.extent for a in whole.depth])))
        element = expr.rewriter({**values, whole.column: n})(whole.b)
        element = expr.guarded([(n, self.columns), (k, self.depth)], element, Const(0, element.dtype))
        copy, load = materialise(element, [*whole.batch, *digits], dtype)
        self.before.append(copy)
        return load.buffer, start

    def depth_spot(self, code: GpuPrinter, k: Size, width: int) -> Spot:
        return code.spot("k", k // width, self.step.depth, self.step.depth[-1], width)

    def elements(self, code: GpuPrinter, k: Size, width: int) -> list[str]:
        """`width` elements of the present row from depth `k` on, read one by one."""
        found = []
        for n in range(width):
            spot = self.depth_spot(code, k + n, 1)
            with code.visit(spot):
                value = "0" if "0" in spot.tests else code.value(self.step.a).text
            found.append(f"{' && '.join(spot.tests)} ? {value} : 0.0f" if spot.tests else value)
        return found

    def outputs(self, code: GpuPrinter, row: Size, column: Size, width: int) -> list[Spot]:
        return output_spots(code, *code.locate("row", row, self.step.rows), self.step.column, column, width)

    def kernels(self, code: GpuPrinter, main: Kernel) -> list[Kernel]:
        before, after = (
            [kernel for step in steps for kernel in loops.generate(step, code.target)]
            for steps in (self.before, self.after)
        )
        return [*before, main, *after]

    def grid(self, height: int, width: int, rows: Size | None = None) -> tuple[list[Axis], Axis, Axis]:
        """The axes that tiles are numbered along, and those of them that count row blocks and panels."""
        block, panel = (
            Axis("block", ceil_div(self.rows if rows is None else rows, height)),
            Axis("panel", ceil_div(self.columns, width)),
        )
        return [*self.step.batch, self.part, block, panel], block, panel

    def label(self, template: str) -> str:
        parts = f" in {self.part.extent} parts" if self.after else ""
        return f"gemm {self.step.label}{parts}, {template}"


def output_spots(
    code: GpuPrinter, row: dict[Symbol, Size], tests: list[str], axis: Axis, column: Size, width: int
) -> list[Spot]:
    """`width` columns of a row, as vectors that lie wholly inside or outside the matrix."""
    piece = dividing_width(axis, width)
    starts = (code.clamp("n", column + n, axis.extent, piece) for n in range(0, width, piece))
    return [Spot(row, axis, start, piece, [*tests, *inside]) for start, inside in starts]


def _sum_over(axis: Axis, term: Load) -> Expr:
    total, *others = (expr.rewriter({axis: n})(term) for n in range(int(axis.extent)))
    for other in others:
        total = expr.Call("add", [total, other])
    return total
