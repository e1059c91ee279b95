"""Depthwise convolutions and pools on a GPU, with vectors along the channels.

A work-item computes a patch of outputs, whose windows share their loads.
"""

import itertools
import math
from typing import NamedTuple

from onnx_exec.ir import dtypes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl.expr import Call, Expr, Guarded
from onnx_exec.kernels.opencl.functions import c_type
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


def patches(step: Stencil, target: Target) -> list[Patch]:
    """The patches that suit the step, best first."""
    widest = dividing_width(step.channel, widest_access(step.store, target))
    window, taps = step.window, math.prod(step.window.kernel)

    def cost(patch: Patch) -> float:
        outputs, sides = patch.rows * patch.columns, (patch.columns, patch.rows, *[1] * len(window.kernel))
        spans = zip(sides, window.kernel[::-1], window.strides[::-1])
        loads = math.prod(min(n * kernel, (n - 1) * stride + kernel) for n, kernel, stride in spans)
        work = 40 + patch.width * (outputs * (taps + 5) + loads) + 6 * loads + taps * (2 + patch.width / 2)
        waves = _items(step, patch) / (target.units * target.threads)
        crowded = patch.width * (outputs + loads / 4) > 96
        return (math.ceil(waves) * (work + 500) if waves < 4 else waves * (work + 100)) * (1 + crowded)

    widths = [width for width in (8, 4, 2, 1) if min(widest, 2) <= width <= widest]
    rows = (1, 2) if len(step.spatial) > 1 else (1,)
    options = [Patch(*sides) for sides in itertools.product(widths, rows, (1, 2, 4, 7))]
    return sorted((p for p in options if math.prod(p) * taps <= 1600), key=cost)


def _branchless(step: Stencil) -> Expr:
    """A convolution's term with only its input guarded, so that its weights are read once for the patch."""
    product, zero = step.term.args
    if step.function == "add" and isinstance(product, Call) and product.function == "multiply":
        x, weight = product.args
        if weight.axes.isdisjoint(step.spatial) and not weight.axes.isdisjoint(step.taps):
            return Call("multiply", [Guarded(step.term.conditions, x, zero), weight])
    return step.term


def generate(step: Stencil, target: Target) -> list[Kernel]:
    code, patch = GpuPrinter(target, step.store), patches(step, target)[0]
    lengths, term = _lengths(step, patch), _branchless(step)
    grid = [Axis(axis.name, ceil_div(axis.extent, lengths.get(axis, 1))) for axis in step.axes]
    tile = Axis("tile", ceil_div(count(grid), target.threads))
    at, inside = code.locate("item", tile.index * target.threads + code.thread, grid)
    corner: dict[Symbol, Size] = {
        axis: at[part] * lengths.get(axis, 1) for axis, part in zip(step.axes, grid)
    }

    def spot(values: dict[Symbol, Size], tests: list[str]) -> Spot:
        return Spot({**corner, **values}, step.channel, corner[step.channel], patch.width, tests)

    places: list[dict[Symbol, Size]] = [
        {axis: corner[axis] + n for axis, n in zip(step.spatial, offsets)}
        for offsets in itertools.product(*(range(lengths.get(axis, 1)) for axis in step.spatial))
    ]
    outputs = []
    for place in places:
        clamped = {axis: code.clamp(axis.name, place[axis], axis.extent) for axis in step.spatial}
        tests = [*inside, *(test for _, found in clamped.values() for test in found)]
        outputs.append(spot({axis: index for axis, (index, _) in clamped.items()}, tests))
    taps: list[dict[Symbol, Size]] = [
        dict(zip(step.taps, offsets)) for offsets in itertools.product(*map(range, step.window.kernel))
    ]
    if len(taps) * patch.width <= EARLY_WEIGHTS:
        code.preload(term, [spot(tap, []) for tap in taps], weights=True)
    code.preload(step.store, outputs, weights=True)
    code.line(WAIT)
    totals = [Printed(code.name("total"), patch.width) for _ in places]
    neutral = code.value(step.term.args[1]).text
    code.line(f"{c_type(term.dtype, patch.width)} {', '.join(f'{t.text} = {neutral}' for t in totals)};")
    for tap, (place, total) in itertools.product(taps, zip(places, totals)):
        with code.visit(spot({**place, **tap}, [])):
            code.accumulate(total, step.function, term)
    for output, total in zip(outputs, totals):
        with code.visit(output):
            code.store_total(output.tests, step.total, total, step.store)
    label = f"stencil {step.label} in {'x'.join(map(str, patch))}"
    return [code.finished(label, tile.extent, resident=2)]
