"""A shallow convolution and the depthwise one or the pool after it, as one step.

A tile computes the convolution for a block of pixels and a panel of channels into local memory, and
runs the stencil from there. The wide tensor between the two never reaches global memory.
"""

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from onnx_exec.ir.indexing import Axis, count, estimate, flatten
from onnx_exec.ir.shapes import Window
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.expr import Guarded, Load, Store
from onnx_exec.kernels.opencl.gpu import stencil
from onnx_exec.kernels.opencl.gpu.direct import Panels, multiply, read_row
from onnx_exec.kernels.opencl.gpu.epilogues import without_bias
from onnx_exec.kernels.opencl.gpu.fragments import WARPS, Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import Matrices, output_spots
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, WAIT, GpuPrinter, Spot
from onnx_exec.kernels.opencl.gpu.stencil import Patch
from onnx_exec.kernels.opencl.gpu.tiles import CHUNK
from onnx_exec.kernels.opencl.gpu.tiling import chained_local_bytes
from onnx_exec.kernels.opencl.steps import Kernel, Product, Stencil
from onnx_exec.kernels.opencl.target import Target

# A warp keeps all its weights in registers. A large convolution is faster by itself beyond the second depth.
MAX_DEPTH, LARGE_DEPTH = 256, 64


class Band(NamedTuple):
    # A tile's outputs, and the inputs that they need.
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    warps: Warps
    patch: Patch
    resident: int


class _Shape(NamedTuple):
    images: int
    channels: int
    depth: int
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    window: Window


def _shape(step: Stencil, product: Product) -> _Shape:
    outputs, inputs = (tuple(estimate(a.extent) for a in axes) for axes in (step.spatial, product.rows[1:]))
    images, channels, depth = map(estimate, (step.axes[0].extent, step.channel.extent, count(product.depth)))
    return _Shape(images, channels, depth, outputs, inputs, step.window)


def absorb(step: Stencil, product: Product, target: Target) -> Stencil | None:
    """The stencil with `product` as its producer, if the template suits them."""
    if product.producer or not (
        "mma" in target.features and stencil.applies(step) and step.reads_just(product)
    ):
        return None
    sides = [*step.spatial, *product.rows[1:], *product.depth, step.channel]
    fixed = all(isinstance(axis.extent, int) and axis.extent for axis in sides)
    narrow = product.narrow is not None and product.store.buffer.dtype == product.narrow
    if not (fixed and narrow) or step.channel.extent % 8 or count(product.depth) > MAX_DEPTH:
        return None
    suits = Matrices(product).has_vectors(8) and tilings(step, product, target)
    return replace(step, producer=product) if suits else None


def _block_sides(extent: int, unit: int) -> list[int]:
    return sorted({int(ceil_div(extent, cuts * unit)) * unit for cuts in (1, 2, 4, 7, 8, 14)})


@functools.lru_cache(256)
def _bands(shape: _Shape, target: Target) -> list[Band]:
    """Best first, by an estimate of the instructions that a compute unit has to issue."""
    window, chunks, costs = shape.window, ceil_div(shape.depth, CHUNK), {}
    patches = [Patch(2, 2, 7), Patch(2, 2, 4), Patch(2, 1, 7), Patch(2, 2, 2), Patch(2, 1, 2), Patch(2, 1, 1)]
    options = [
        (patch, outputs)
        for patch in patches
        if stencil.is_modest(window, patch)
        for outputs in itertools.product(*map(_block_sides, shape.outputs, patch[1:]))
    ]
    for patch, outputs in options:
        sides = zip(outputs, shape.inputs, window.strides, window.kernel, window.dilations)
        inputs = tuple(min((n - 1) * stride + (k - 1) * gap + 1, whole) for n, whole, stride, k, gap in sides)
        blocks = shape.images * math.prod(map(ceil_div, shape.outputs, outputs))
        pixels, work = math.prod(inputs), stencil.instructions(window, patch)
        for (columns, n), m in itertools.product([(1, 2), (1, 4), (2, 2), (2, 4), (1, 6), (1, 8)], (1, 2, 4)):
            warps = Warps(WARPS // columns, columns, 1, m, n)
            tiles, memory = blocks * ceil_div(shape.channels, warps.width), 2 * pixels * warps.width
            small, registers = tiles <= target.units, chunks * (4 * n + 8 * m) + 4 * m * n + 2 * n
            room = chained_local_bytes(target) if small else target.local_bytes // 2 - 1024
            if (
                memory > room
                or registers > (200 if small else 112)
                or (shape.depth > LARGE_DEPTH and not small)
            ):
                continue
            turns = ceil_div(pixels, warps.height)
            first = turns * m * (40 + chunks * 12 + n * (16 + 7 * chunks)) + 8 * chunks * n
            second = ceil_div(math.prod(outputs) * warps.width // math.prod(patch), target.threads) * work
            fetched = 2 * chunks * CHUNK * (pixels + warps.width) / 40
            resident = 1 if small else 3 if registers <= 64 and 3 * memory < target.local_bytes - 3072 else 2
            waiting = 700 * turns / resident**2 + 500 / resident
            cost = ceil_div(tiles, target.units) * (2.5 * (first + second) + fetched + waiting)
            costs[Band(outputs, inputs, warps, patch, resident)] = cost + 4000 * (not small)
    return sorted(costs, key=costs.__getitem__)


def tilings(step: Stencil, product: Product, target: Target) -> list[Band]:
    return _bands(_shape(step, product), target)


def generate(step: Stencil, product: Product, band: Band, target: Target) -> list[Kernel]:
    return [_Band(step, product, band, target).kernel()]


class _Band:
    def __init__(self, step: Stencil, product: Product, band: Band, target: Target) -> None:
        self.step, self.product, self.band = step, product, band
        self.code = code = GpuPrinter(target, step.store, product.store)
        self.blocks = [Axis("block", ceil_div(axis.extent, n)) for axis, n in zip(step.spatial, band.outputs)]
        self.panel = Axis("panel", ceil_div(step.channel.extent, band.warps.width))
        self.grid = [step.axes[0], *self.blocks, self.panel]
        self.at = code.decode_tile(self.grid)
        self.left = self.at[self.panel] * band.warps.width
        self.held = code.local_buffer("held", product.store.buffer.dtype)
        # The block of inputs is moved so that it lies wholly inside the image.
        self.origin = []
        for n, block in enumerate(self.blocks):
            start = self.at[block] * band.outputs[n] * step.window.strides[n] - step.window.pads[n][0]
            last = product.rows[1 + n].extent - band.inputs[n]
            self.origin.append(code.integer("origin", f"clamp({code.text(start)}, 0, {last})", last + 1))

    def kernel(self) -> Kernel:
        band, code = self.band, self.code
        self._convolve()
        self._run_stencil()
        sides = "x".join(map(str, (*band.outputs, band.warps.width)))
        label = f"stencil {self.step.label} after gemm {self.product.label}, in blocks of {sides}"
        memory = 2 * math.prod(band.inputs) * band.warps.width
        return code.finished(label, count(self.grid), memory, band.resident, small=band.resident == 1)

    def _convolve(self) -> None:
        code, band, warps, matrices = self.code, self.band, self.band.warps, Matrices(self.product)
        step, dtype, pixels = matrices.step, self.held.dtype, math.prod(band.inputs)
        chunks, pixel = int(ceil_div(matrices.depth, CHUNK)), Axis("pixel", pixels)
        store, bias = without_bias(step.store, step.total, step.column)
        store = Store(self.held, pixel.index * warps.width + step.column.index - self.left, store.value)

        def locate(row: Size) -> tuple[dict[Symbol, Size], list[str]]:
            index, tests = code.clamp("pixel", first + row, pixels)
            down, across = self.origin[0] + index // band.inputs[1], self.origin[1] + index % band.inputs[1]
            flat = flatten((self.at[self.grid[0]], down, across), [a.extent for a in self.product.rows])
            return {**self.at, **code.locate("row", flat, step.rows)[0], pixel: index}, tests

        def spots(row: Size, column: Size, width: int) -> list[Spot]:
            return output_spots(code, *locate(row), step.column, self.left + column, width)

        first: Size = 0
        sums, panels = Fragments(code, warps, spots), Panels(matrices, warps, chunks, dtype)
        code.line(f"uint4 weights[{chunks * warps.n}];")
        for n in range(chunks):
            panels.load(sums, self.at[self.panel], n, n)
        code.preload(step.store, sums.spots(), weights=True)
        if band.resident == 1 or self._turns() == 1:
            self._outputs(0).preload()
        code.line(WAIT)
        with code.bind(self.at), code.loop("turn", ceil_div(pixels, warps.height), unroll=1) as turn:
            first = turn * warps.height
            rows = [locate(row)[0] for row in sums.rows()]
            operands = [
                [read_row(code, matrices, row, n * CHUNK + sums.quad * 8, dtype) for row in rows]
                for n in range(chunks)
            ]
            sums.start_at(bias)
            for n, words in enumerate(operands):
                columns = [f"weights[{n * warps.n + j}]" for j in range(warps.n)]
                multiply(code, dtype, "sums", words, columns, reused=band.resident > 1)
            sums.finish(step.total, store)
        code.line(BARRIER)

    @functools.cached_property
    def _items(self) -> list[Axis]:
        sides, patch = (*self.band.outputs, self.band.warps.width), self.band.patch
        return [Axis("patch", n // unit) for n, unit in zip(sides, (patch.rows, patch.columns, patch.width))]

    def _turns(self) -> Size:
        return ceil_div(count(self._items), self.code.target.threads)

    def _outputs(self, turn: Size) -> stencil.Outputs:
        code, step, band, patch = self.code, self.step, self.band, self.band.patch
        at, inside = code.locate("item", turn * code.target.threads + code.thread, self._items)
        channel, tests = code.clamp(
            "c", self.left + at[self._items[2]] * patch.width, step.channel.extent, patch.width
        )
        corner: dict[Symbol, Size] = {step.axes[0]: self.at[self.grid[0]], step.channel: channel}
        for n, axis in enumerate(step.spatial):
            corner[axis] = self.at[self.blocks[n]] * band.outputs[n] + at[self._items[n]] * patch[1 + n]
        return stencil.Outputs(code, self._reading_locally, patch, corner, [*inside, *tests])

    @functools.cached_property
    def _reading_locally(self) -> Stencil:
        step, band = self.step, self.band
        down, across = (index - start for index, start in zip(step.term.indices, self.origin))
        address = (down * band.inputs[1] + across) * band.warps.width + step.channel.index - self.left
        inside = expr.rewriter({}, {step.element: Load(self.held, address)})(step.term.args[0])
        return replace(step, term=Guarded(step.term.conditions, inside, step.term.args[1]))

    def _run_stencil(self) -> None:
        with self.code.loop("turn", self._turns(), unroll=1) as turn:
            outputs = self._outputs(turn)
            outputs.preload()
            outputs.compute()
