"""A 2-D depthwise convolution or pool that works on one band of rows and one panel of channels at a time.

The band's input is put in scratch memory, with its padding, where it stays in the nearest caches. It
is either copied there, or computed there by the convolution before, whose wide result then never
reaches memory.
"""

from dataclasses import replace

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.cpu import gemm, stencil, winograd
from onnx_exec.kernels.opencl.cpu.dots import FLOATS, choose_dot
from onnx_exec.kernels.opencl.cpu.multiplier import Multiplier
from onnx_exec.kernels.opencl.cpu.panels import lines_for
from onnx_exec.kernels.opencl.cpu.registers import block_vectors, most_rows
from onnx_exec.kernels.opencl.expr import Guarded, Load, Slot, Store
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Product, Stencil
from onnx_exec.kernels.opencl.target import Target

FLOAT = dtypes.FLOAT32
# With fewer taps per input element, copying the input costs more than it saves.
COPIED_TAPS = 16


def _suits(step: Stencil, target: Target) -> bool:
    static = all(isinstance(size, int) for pads in step.window.pads for size in (*pads, step.channel.extent))
    flat = len(step.spatial) == 2 and static and min(min(pads) for pads in step.window.pads) >= 0
    return stencil.applies(step, target) and flat and estimate(step.channel.extent) >= 2 * target.width


def applies(step: Stencil, target: Target) -> bool:
    reuse = sizes.product(step.window.kernel) // sizes.product(step.window.strides)
    return _suits(step, target) and (step.producer is not None or reuse >= COPIED_TAPS)


def absorb(step: Stencil, product: Product, target: Target) -> Stencil | None:
    """The stencil with `product` as its producer, if it reads just that, element by element."""
    if not (_suits(step, target) and gemm.applies(product, target) and step.reads_just(product)):
        return None
    if product.store.dtype != FLOAT or winograd.choose(product, target):
        return None
    return replace(step, producer=product)


def generate(step: Stencil, target: Target) -> list[Kernel]:
    return [_Bands(step, target).kernel()]


class _Bands:
    def __init__(self, step: Stencil, target: Target) -> None:
        self.step, self.code, window = step, Printer(target), step.window
        self.height, self.width = step.term.extents
        (self.top, _), (self.left, _) = window.pads
        self.panel = max(16, target.width)
        self.pieces = estimate(step.axes[0].extent) * max(estimate(step.spatial[0].extent) // 8, 1)
        dot = (step.producer and choose_dot(step.producer, target)) or FLOATS
        if step.producer:
            pixels, lines = self.height * self.width, lines_for(count(step.producer.depth), dot)
            vectors = block_vectors(pixels, step.channel.extent, lines, dot, target, self.pieces)
            self.panel = vectors * target.width
        self.run = stencil.run_length(step, target)
        self.runs = ceil_div(step.spatial[1].extent, self.run)
        read = (self.runs * self.run - 1) * window.strides[1] + window.spans[1]
        self.pitch = read + window.strides[1] - 1
        self.panels = ceil_div(estimate(step.channel.extent), self.panel)
        self.band = self._band_rows(target)
        self.rows = (self.band - 1) * window.strides[0] + window.spans[0]
        # A producer's first and last blocks may reach some pixels past the band.
        self.spare = ceil_div(most_rows(1, dot, target), max(int(sizes.bounds(self.width)[0]), 1))
        self.cached = self.code.scratch(
            "band", FLOAT, (self.rows + 2 * self.spare + 1) * self.pitch * self.panel
        )

    def _band_rows(self, target: Target) -> int:
        """Output rows in a band: what the cache holds, or fewer if the cores would lack tiles."""
        step, rows = self.step, estimate(self.step.spatial[0].extent)
        fitting = target.cache_bytes // 3 // (4 * self.panel * estimate(self.pitch) * step.window.strides[0])
        bands = ceil_div(rows, max(fitting, 2 * step.window.spans[0]))
        others = estimate(step.axes[0].extent) * self.panels
        while bands < rows // 8 and (
            others * bands < 3 * target.units or (others * bands < 24 and others * bands % target.units)
        ):
            bands += 1
        return (
            ceil_div(rows, bands)
            if isinstance(step.spatial[0].extent, int)
            else max(ceil_div(rows, bands), 8)
        )

    def kernel(self) -> Kernel:
        code, step = self.code, self.step
        band, panel = Axis("band", ceil_div(step.spatial[0].extent, self.band)), Axis("panel", self.panels)
        grid = [step.axes[0], band, panel]
        at = code.decode_tile(grid)
        first = at[band] * self.band
        top = first * step.window.strides[0] - self.top
        with code.bind(at):
            with code.on_new_run(self.panels):
                self._fill_padding(top)
            if step.producer:
                self._produce(step.producer, at[step.axes[0]], top, at[panel])
            else:
                self._copy(top, at[panel] * self.panel)
            self._slide(first, top, at[panel] * self.panel)
        made = f" after gemm {step.producer.label}" if step.producer else ""
        return code.kernel(f"stencil {step.label}{made}", count(grid))

    def _address(self, row: Size, column: Size, channel: Size) -> Size:
        """In the band, for a row counted from its top and a column of the image."""
        return ((row + self.spare) * self.pitch + column + self.left) * self.panel + channel

    def _fill_padding(self, top: Size) -> None:
        code, width = self.code, self.code.target.width
        fill = Printed(code.spread(self.step.term.args[1], width), width)
        with code.loop("row", self.rows) as row, code.loop("x", self.pitch) as x:
            inside = code.tests([(top + row, self.height), (x - self.left, self.width)])
            with code.block(f"if (!({' && '.join(inside or ['0'])}))"):
                for channel in range(0, self.panel, width) if inside != [] else ():
                    code.write(self.cached, self._address(row, x - self.left, channel), fill)

    def _copy(self, top: Size, first_channel: Size) -> None:
        code, step, (y, x) = self.code, self.step, self.step.source_axes
        with (
            code.loop("row", self.rows) as row,
            code.when([(top + row, self.height)]),
            code.loop("x", self.width) as column,
            code.bind({y: code.integer("y", top + row, self.height), x: column}),
        ):
            for n in code.sweep_part(step.channel, first_channel, self.panel):
                code.write(
                    self.cached, self._address(row, column, n), Printed(code.spread(step.source), code.width)
                )

    def _produce(self, product: Product, image: Size, top: Size, panel: Size) -> None:
        code, (batch, y, x) = self.code, product.rows
        address = self._address(y.index - top, x.index, product.column.index - panel * self.panel)
        total = Slot(product.total.dtype, [y, x, product.column])
        store = expr.rewriter({}, {product.total: total})(Store(self.cached, address, product.store.value))
        multiplier = Multiplier(code, replace(product, rows=[y, x], total=total, store=store), self.pieces)
        assert multiplier.width == self.panel
        lines = sizes.maximum(top, 0), sizes.maximum(sizes.minimum(top + self.rows, self.height), 0)
        start, stop = (
            code.integer("block", n) for n in multiplier.blocks.covering(*(n * self.width for n in lines))
        )
        most = self.rows * ceil_div(self.width, multiplier.height) + 2
        turns = ceil_div(min(self.rows, estimate(self.height)) * estimate(self.width), multiplier.height)
        with code.bind({batch: image}), code.block(f"if ({code.text(start)} < {code.text(stop)})"):
            multiplier.stage(start, stop, most, self.panels)
            with code.loop("block", stop, start, limit=multiplier.blocks.count) as block:
                multiplier.block(block, panel, 1, block - start, turns if turns <= 40 else 0)

    def _slide(self, first: Size, top: Size, first_channel: Size) -> None:
        code, step, y = self.code, self.step, self.step.spatial[0]
        (row, _), (column, _) = step.term.conditions
        cached = Load(self.cached, self._address(row - top, column, step.channel.index - first_channel))
        term = expr.rewriter({}, {step.element: cached})(step.term.args[0])
        padded = replace(step, term=Guarded([(0, 1), (0, 1)], term, step.term.args[1]))
        with (
            code.loop("y", sizes.minimum(first + self.band, y.extent), first, limit=y.extent) as at,
            code.bind({y: at}),
            code.loop("run", self.runs) as run,
        ):
            for _ in code.sweep_part(step.channel, first_channel, self.panel):
                stencil.compute_run(code, padded, run * self.run, self.run)
