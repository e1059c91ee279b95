"""Depthwise convolutions and pools on a GPU, with vectors along the channels.

A work-item computes a patch of outputs, whose windows share their loads.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx_exec.ir import dtypes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.shapes import Window
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.expr import Call, Expr, Guarded
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.gpu.epilogues import without_bias
from onnx_exec.kernels.opencl.gpu.printer import WAIT, GpuPrinter, Spot, widest_access
from onnx_exec.kernels.opencl.loops import dividing_width
from onnx_exec.kernels.opencl.printer import Printed
from onnx_exec.kernels.opencl.steps import Kernel, Stencil
from onnx_exec.kernels.opencl.target import Target

# The largest window that is unrolled.
MAX_TAPS = 49
# The floats of weights that a work-item may hold while it waits for its inputs.
EARLY_WEIGHTS = 112


class Patch(NamedTuple):
    """A work-item's channels, and its outputs along the last two spatial axes."""

    width: int
    rows: int
    columns: int


def applies(step: Stencil) -> bool:
    return (
        step.total.dtype == dtypes.FLOAT32
        and step.axes[-1] is step.channel
        and math.prod(step.window.kernel) <= MAX_TAPS
    )


def _lengths(step: Stencil, patch: Patch) -> dict[Axis, int]:
    return {step.channel: patch.width, **dict(zip(step.spatial[::-1], (patch.columns, patch.rows)))}


def _items(step: Stencil, patch: Patch) -> int:
    lengths = _lengths(step, patch)
    return math.prod(ceil_div(estimate(axis.extent), lengths.get(axis, 1)) for axis in step.axes)


def instructions(window: Window, patch: Patch) -> float:
    """About how many a work-item issues."""
    taps, sides = math.prod(window.kernel), (patch.columns, patch.rows, *[1] * len(window.kernel))
    spans = zip(sides, window.kernel[::-1], window.strides[::-1])
    loads = math.prod(min(n * kernel, (n - 1) * stride + kernel) for n, kernel, stride in spans)
    outputs = patch.rows * patch.columns
    return 40 + patch.width * (outputs * (taps + 4) + loads + taps / 2) + 3 * (loads + outputs) + taps


def is_modest(window: Window, patch: Patch) -> bool:
    """Whether the patch's totals and weights leave enough registers for its inputs."""
    return patch.width * (patch.rows * patch.columns + math.prod(window.kernel)) < 88 or patch == (2, 1, 1)


def patches(step: Stencil, target: Target) -> list[Patch]:
    """The patches that suit the step, best first."""
    widest = dividing_width(step.channel, widest_access(step.store, target))

    def cost(patch: Patch) -> float:
        work, waves = instructions(step.window, patch), _items(step, patch) / (target.units * target.threads)
        crowding = 1 if is_modest(step.window, patch) else 1.5
        return (work + 500 if waves <= 1 else 1000 + waves * (work + 60)) * crowding

    widths = [width for width in (8, 4, 2, 1) if min(widest, 2) <= width <= widest]
    rows = (1, 2) if len(step.spatial) > 1 else (1,)
    options = [Patch(*sides) for sides in itertools.product(widths, rows, (1, 2, 4, 7))]
    return sorted((p for p in options if math.prod(p) * math.prod(step.window.kernel) <= 1600), key=cost)


def _branchless(step: Stencil) -> Expr:
    """A convolution's term with only its input guarded, so that its weights are read once for the patch."""
    product, zero = step.term.args
    if step.function == "add" and isinstance(product, Call) and product.function == "multiply":
        x, weight = product.args
        if weight.axes.isdisjoint(step.spatial) and not weight.axes.isdisjoint(step.taps):
            return Call("multiply", [Guarded(step.term.conditions, x, zero), weight])
    return step.term


class Outputs:
    """A work-item's patch, which starts at `corner`, and is stored where the tests `inside` hold."""

    def __init__(
        self, code: GpuPrinter, step: Stencil, patch: Patch, corner: dict[Symbol, Size], inside: list[str]
    ) -> None:
        self.code, self.step, self.patch, self.corner = code, step, patch, corner
        self.term, lengths = _branchless(step), _lengths(step, patch)
        self.places: list[dict[Symbol, Size]] = [
            {axis: corner[axis] + n for axis, n in zip(step.spatial, offsets)}
            for offsets in itertools.product(*(range(lengths.get(axis, 1)) for axis in step.spatial))
        ]
        self.taps: list[dict[Symbol, Size]] = [
            dict(zip(step.taps, offsets)) for offsets in itertools.product(*map(range, step.window.kernel))
        ]
        self.spots = []
        for place in self.places:
            clamped = {axis: code.clamp(axis.name, place[axis], axis.extent) for axis in step.spatial}
            tests = [*inside, *(test for _, found in clamped.values() for test in found)]
            self.spots.append(self._spot({axis: index for axis, (index, _) in clamped.items()}, tests))

    def _spot(self, values: dict[Symbol, Size], tests: Sequence[str] = ()) -> Spot:
        channel = self.step.channel
        return Spot({**self.corner, **values}, channel, self.corner[channel], self.patch.width, tests)

    def preload(self) -> None:
        if len(self.taps) * self.patch.width <= EARLY_WEIGHTS:
            self.code.preload(self.term, [self._spot(tap) for tap in self.taps], weights=True)
        self.code.preload(self.step.store, self.spots, weights=True)

    def compute(self) -> None:
        code, step, width = self.code, self.step, self.patch.width
        totals = [Printed(code.name("total"), width) for _ in self.places]
        store, bias = (
            without_bias(step.store, step.total, step.channel)
            if step.function == "add"
            else (step.store, None)
        )
        with code.visit(self.spots[0]):
            first = code.value(bias or step.term.args[1]).text
        code.line(f"{c_type(step.total.dtype, width)} {', '.join(f'{t.text} = {first}' for t in totals)};")
        for tap, (place, total) in itertools.product(self.taps, zip(self.places, totals)):
            with code.visit(self._spot({**place, **tap})):
                code.accumulate(total, step.function, self.term)
        for spot, total in zip(self.spots, totals):
            with code.visit(spot):
                code.store_total(spot.tests, step.total, total, store)


def generate(step: Stencil, patch: Patch, target: Target) -> list[Kernel]:
    code = GpuPrinter(target, step.store)
    lengths = [_lengths(step, patch).get(axis, 1) for axis in step.axes]
    grid = [Axis(axis.name, ceil_div(axis.extent, length)) for axis, length in zip(step.axes, lengths)]
    tile = Axis("tile", ceil_div(count(grid), target.threads))
    at, inside = code.locate("item", tile.index * target.threads + code.thread, grid)
    outputs = Outputs(
        code, step, patch, {a: at[part] * n for a, part, n in zip(step.axes, grid, lengths)}, inside
    )
    outputs.preload()
    code.line(WAIT)
    outputs.compute()
    return [code.finished(f"stencil {step.label} in {'x'.join(map(str, patch))}", tile.extent, resident=2)]
