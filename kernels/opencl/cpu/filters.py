"""2-D depthwise convolutions and pools of a few channels, with vectors along the image's lines.

A tile puts a band of lines in scratch memory, with their padding, and slides the window over them.
The band is either copied from the input, or computed by the vertical pass of a separable filter,
whose result then never leaves the cache.
"""

from collections.abc import Iterator
from dataclasses import replace

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.cpu.lines import Line, has_few
from onnx_exec.kernels.opencl.expr import Call, Expr, Load, Slot, Store
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Stencil
from onnx_exec.kernels.opencl.target import Target

FLOAT = dtypes.FLOAT32
# Sums in flight: enough to hide the latency of a multiply-add.
VECTORS = 8
# The fewest and the most lines in a band.
SHORTEST_BAND, LONGEST_BAND = 4, 16


def _line(step: Stencil, x: Axis, target: Target) -> Line:
    return Line(x, step.channel if step.axes[-1] is step.channel else None, target.width)


def _run_pixels(line: Line, target: Target) -> int:
    """The pixels whose sums are in registers together."""
    return ceil_div(VECTORS * target.width, line.period) * line.period // line.channels


def applies(step: Stencil, target: Target) -> bool:
    window = step.window
    if not (len(step.spatial) == 2 and has_few(step.channel) and step.total.dtype == FLOAT):
        return False
    numbers = (*window.kernel, *window.pads[0], *window.pads[1])
    if window.strides[1] != 1 or not all(isinstance(number, int) and number >= 0 for number in numbers):
        return False
    # If the width is symbolic, the plan is guarded by this comparison.
    return bool(step.spatial[1].extent >= _run_pixels(_line(step, step.spatial[1], target), target))


def absorb(step: Stencil, first: Stencil, target: Target) -> Stencil | None:
    """The horizontal `step` with `first` as its first pass, if that is vertical and is all that it reads."""
    if not (applies(step, target) and applies(first, target)) or first.first_pass:
        return None
    vertical = first.window.kernel[1] == 1 and not any(first.window.pads[1])
    same_order = first.axes.index(first.channel) == step.axes.index(step.channel)
    load, axes = step.source, _input_axes(step)
    if not (vertical and step.window.kernel[0] == 1 and same_order and isinstance(load, Load)):
        return None
    written = [first.axes[0], first.channel, *first.spatial]
    address = sizes.substitute(first.store.address, {a: b.index for a, b in zip(written, axes, strict=True)})
    matches = load.buffer is first.store.buffer and sizes.same(address, load.address)
    same_shape = sizes.same_shape(*(tuple(axis.extent for axis in each) for each in (written, axes)))
    return replace(step, first_pass=first) if matches and same_shape and first.store.dtype == FLOAT else None


def _input_axes(step: Stencil) -> list[Axis]:
    return [step.axes[0], step.channel, *step.source_axes]


def generate(step: Stencil, target: Target) -> list[Kernel]:
    return [_Filter(step, target).kernel()]


class _Filter:
    def __init__(self, step: Stencil, target: Target) -> None:
        self.step, self.code, self.target, window = step, Printer(target), target, step.window
        self.output = _line(step, step.spatial[1], target)
        (self.top, _), (self.left, self.right) = window.pads
        self.height, self.width = (axis.extent for axis in step.source_axes)
        # A pool that rounds its size up reads past its padding.
        self.padded_width = sizes.maximum(
            self.left + self.width + self.right, step.spatial[1].extent + window.spans[1] - 1
        )
        self.pitch = ceil_div(self.padded_width * self.output.channels, 16) * 16
        self.band = self._band_lines()
        self.rows = (self.band - 1) * window.strides[0] + window.spans[0]
        self.cached = self.code.scratch("band", FLOAT, self.rows * self.pitch)

    def _band_lines(self) -> int:
        """Neighbouring lines share their loads in a vertical pass, and their copies in a 2-D window."""
        step = self.step
        wanted = int(step.first_pass.window.kernel[0]) // 2 if step.first_pass else 4 * step.window.spans[0]
        most = min(LONGEST_BAND, self.target.cache_bytes // (16 * estimate(self.pitch)))
        return min(max(min(int(wanted), most), SHORTEST_BAND), max(estimate(step.spatial[0].extent), 1))

    def kernel(self) -> Kernel:
        code, step, y = self.code, self.step, self.step.spatial[0]
        band = Axis("band", ceil_div(y.extent, self.band))
        grid = [step.axes[0], *([] if self.output.interleaved else [step.channel]), band]
        at = code.decode_tile(grid)
        first = at[band] * self.band
        top = first * step.window.strides[0] - self.top
        with code.bind(at):
            self._fill_padding(top)
            if step.first_pass:
                self._first_pass(step.first_pass, top)
            else:
                self._copy(top)
            self._slide(first, top)
        taps = f" after {'x'.join(map(str, step.first_pass.window.kernel))}" if step.first_pass else ""
        return code.kernel(f"filter {step.label}{taps}", count(grid))

    def _address(self, row: Size, element: Size) -> Size:
        """In the band, for a row counted from its top and an element of the input's line."""
        return row * self.pitch + self.left * self.output.channels + element

    def _fill_padding(self, top: Size) -> None:
        code, channels = self.code, self.output.channels

        def fill(row: Size, start: Size, stop: Size) -> None:
            for n in code.sweep(Axis("pad", (stop - start) * channels), self.target.width):
                neutral = Printed(code.spread(self.step.term.args[1]), code.width)
                code.write(self.cached, self._address(row, start * channels + n), neutral)

        with code.loop("row", self.rows) as row:
            fill(row, -self.left, 0)
            fill(row, self.width, self.padded_width - self.left)
            if (inside := code.tests([(top + row, self.height)])) != []:
                with code.block(f"if (!({' && '.join(inside or ['0'])}))"):
                    fill(row, 0, self.width)

    def _input_rows(self, top: Size) -> Iterator[tuple[Size, Size]]:
        """A loop over the rows of the band that lie in the input: each one's place in both."""
        with self.code.loop("row", self.rows) as row, self.code.when([(top + row, self.height)]):
            yield row, self.code.integer("y", top + row, self.height)

    def _copy(self, top: Size) -> None:
        code, (y, x) = self.code, self.step.source_axes
        line = _line(self.step, x, self.target)
        source = expr.cast(line.along(self.step.source), FLOAT)
        for row, at in self._input_rows(top):
            with code.bind({y: at}):
                for n in code.sweep(line.axis, self.target.width):
                    code.write(self.cached, self._address(row, n), Printed(code.spread(source), code.width))

    def _first_pass(self, first: Stencil, top: Size) -> None:
        """Down each strip of the band in turn, so that its input stays in the nearest cache."""
        code, step, (y, x) = self.code, self.step, first.spatial
        line = _line(first, x, self.target)
        store = Store(self.cached, self._address(y.index - top, line.axis.size), first.store.value)
        term, (tap, _) = self._term(first, line, line.along(first.element)), first.taps
        shared = {first.axes[0]: step.axes[0], **({} if line.interleaved else {first.channel: step.channel})}
        with code.bind({own: code.index(axis.index) for own, axis in shared.items()}):
            for start in self._runs(line, x):
                for _, at in self._input_rows(top):
                    with code.bind({y: at}):
                        totals = self._start_sums(first, line)
                        (row, height), _ = first.term.conditions
                        with code.loops([tap], hot=True), code.when([(code.index(row), height)]):
                            self._accumulate(first, line, start, totals, term)
                        self._store(first, line, start, totals, store)

    def _slide(self, first: Size, top: Size) -> None:
        code, step, line, (y, x) = self.code, self.step, self.output, self.step.spatial
        (row, _), (column, _) = step.term.conditions
        channel = step.channel.index if line.interleaved else 0
        cached = Load(self.cached, self._address(row - top, column * line.channels + channel))
        term = self._term(step, line, line.along(cached))
        with (
            code.loop("y", sizes.minimum(first + self.band, y.extent), first, limit=y.extent) as at,
            code.bind({y: at}),
        ):
            for start in self._runs(line, x):
                totals = self._start_sums(step, line)
                with code.loops(step.taps, hot=True):
                    self._accumulate(step, line, start, totals, term)
                self._store(step, line, start, totals, step.store)

    def _term(self, step: Stencil, line: Line, element: Expr) -> Expr:
        """A convolution's product, or a pool's element."""
        inside = step.term.args[0]
        element = expr.cast(element, FLOAT)
        if inside is step.element or not (isinstance(inside, Call) and inside.function == "multiply"):
            return element
        return Call("multiply", [element, line.weights(inside.args[1], step.taps)])

    def _runs(self, line: Line, x: Axis) -> Iterator[Size]:
        """A loop over the first elements of a line's runs. The last is moved back to end with the line."""
        code, pixels = self.code, _run_pixels(line, self.target)
        with code.loop("run", ceil_div(x.extent, pixels)) as run:
            yield code.moved_inside("x", run * pixels, pixels, x.extent) * line.channels

    def _start_sums(self, step: Stencil, line: Line) -> list[Printed]:
        code, width = self.code, self.target.width
        vectors = _run_pixels(line, self.target) * line.channels // width
        totals = [Printed(code.name("total"), width) for _ in range(vectors)]
        neutral = code.value(step.term.args[1]).text
        code.line(f"{c_type(FLOAT, width)} {', '.join(f'{total.text} = {neutral}' for total in totals)};")
        return totals

    def _accumulate(self, step: Stencil, line: Line, start: Size, totals: list[Printed], term: Expr) -> None:
        for n, total in enumerate(totals):
            with line.vector(self.code, start, n * total.width, total.width):
                self.code.accumulate(total, step.function, term)

    def _store(self, step: Stencil, line: Line, start: Size, totals: list[Printed], store: Store) -> None:
        slot = Slot(FLOAT, [line.axis])
        finished = line.along(store, {step.total: slot})
        assert isinstance(finished, Store)
        for n, total in enumerate(totals):
            with line.vector(self.code, start, n * total.width, total.width):
                self.code.define(slot, total)
                self.code.store(finished)
