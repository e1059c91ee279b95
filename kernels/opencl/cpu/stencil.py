"""Depthwise convolutions and pools on a CPU, with vectors along the channels.

A run of outputs along the last spatial axis is held in registers, so neighbours share their loads.
"""

from collections import defaultdict

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import loops
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Stencil
from onnx_exec.kernels.opencl.target import Target

# The widest kernel whose last axis is unrolled.
MAX_TAPS = 11


def applies(step: Stencil, target: Target) -> bool:
    return (
        step.total.dtype == dtypes.FLOAT32
        and step.axes[-1] is step.channel
        and step.window.kernel[-1] <= MAX_TAPS
    )


def run_length(step: Stencil, target: Target) -> int:
    """Outputs in a run: what the registers hold beside one row of weights, with little waste at the edge."""
    most, extent = min(max(target.registers - step.window.kernel[-1] - 2, 4), 14), step.spatial[-1].extent
    if not isinstance(extent, int):
        return min(most, 8)
    return min(range(most, min(most // 2, extent - 1), -1), key=lambda n: ceil_div(extent, n) * (n + 2))


def generate(step: Stencil, target: Target) -> list[Kernel]:
    code, across, length = Printer(target), step.spatial[-1], run_length(step, target)
    run = Axis("run", ceil_div(across.extent, length))
    order = [run if axis is across else axis for axis in step.axes[:-1]]
    per_tile = ceil_div(4 * loops.TILE_ELEMENTS, length * estimate(count([step.channel, *step.taps])))
    with loops.items(code, order, per_tile):
        first = code.index(run.index) * length
        for _ in code.sweep(step.channel, target.width):
            compute_run(code, step, first, length)
    return [code.kernel(f"stencil {step.label}", ceil_div(count(order), per_tile))]


def compute_run(code: Printer, step: Stencil, first: Size, length: int) -> None:
    """Compute and store `length` outputs from `first` on, for the lanes now bound."""
    across = step.spatial[-1]
    for n, total in enumerate(_accumulate(code, step, first, length)):
        with code.when([(first + n, across.extent)]), code.bind({across: first + n}):
            code.define(step.total, total)
            code.store(step.store)


def _accumulate(code: Printer, step: Stencil, first: Size, length: int) -> list[Printed]:
    across, (*outer_taps, tap), (*outer_edges, edge) = step.spatial[-1], step.taps, step.term.conditions
    term, neutral = step.term.args[0], code.value(step.term.args[1]).text
    totals = [Printed(code.name("total"), code.width) for _ in range(length)]
    code.line(
        f"{c_type(term.dtype, code.width)} {', '.join(f'{total.text} = {neutral}' for total in totals)};"
    )
    # The pairs of an output and a tap that read each input column.
    readers = defaultdict(list)
    for n, t in np.ndindex(length, step.window.kernel[-1]):
        readers[n * step.window.strides[-1] + t * step.window.dilations[-1]].append((n, t))
    with (
        code.loops(outer_taps, hot=True),
        code.when([(code.index(at), extent) for at, extent in outer_edges]),
    ):
        # Only a convolution's weights are loaded ahead. An input may lie beyond the edge.
        for weight in term.args[1:]:
            for t in range(step.window.kernel[-1]):
                with code.bind({tap: t}):
                    code.hoist(weight, set(weight.axes))
        for _, pairs in sorted(readers.items()):
            with code.bind({across: first + pairs[0][0], tap: pairs[0][1]}):
                column = code.index(edge[0])
            with code.when([(column, edge[1])]):
                for n, t in pairs:
                    with code.bind({across: first + n, tap: t}):
                        code.accumulate(totals[n], step.function, term)
    return totals
