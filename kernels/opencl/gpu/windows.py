"""Gives a convolution of very few channels an input that can be read in vectors."""

from dataclasses import replace

import numpy as np

from onnx_exec.ir.indexing import Axis, flatten, index_of
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Const, Load
from onnx_exec.kernels.opencl.loops import materialise
from onnx_exec.kernels.opencl.steps import Product, Step

VECTOR = 8


def unrolled(step: Product) -> list[Step] | None:
    """A copy with the channels of a line of taps for each output column, and the product on it."""
    image = step.image
    assert image is not None
    window, taps = image.window, image.taps[:-2]
    weights = expr.constant_view(step.b, [*image.taps, step.column])
    if weights is None or weights.shape[-1] < VECTOR or weights.shape[-3] % VECTOR == 0:
        return None
    (picture, channel, *lines, along), (_, *outputs, across) = image.axes, step.rows
    used = weights.shape[-3] * weights.shape[-2]
    run = Axis("run", ceil_div(used, VECTOR) * VECTOR)
    padded = [Axis(line.name, line.extent + sum(pads)) for line, pads in zip(lines, window.pads)]
    source: dict[Symbol, Size] = {
        line: axis.index - pads[0] for line, axis, pads in zip(lines, padded, window.pads)
    }
    reach = run.index // channel.extent * window.dilations[-1]
    source[along] = across.index * window.strides[-1] + reach - window.pads[-1][0]
    edges = [(source[axis], axis.extent) for axis in (*lines, along)]
    element = expr.rewriter({**source, channel: run.index % channel.extent})(image.element)
    element = expr.guarded([(run.index, used), *edges], element, Const(0, element.dtype))
    copy, a = materialise(element, [picture, *padded, across, run], step.narrow)
    steps = zip(padded, outputs, taps, window.strides, window.dilations)
    a = expr.rewriter({axis: at.index * stride + t.index * gap for axis, at, t, stride, gap in steps})(a)
    weights = weights.reshape(*weights.shape[:-3], used, -1)
    weights = np.pad(weights, [*[(0, 0)] * len(taps), (0, int(run.extent) - used), (0, 0)])
    b = Load(Buffer.constant(weights), flatten(index_of([*taps, run, step.column]), weights.shape))
    return [copy, replace(step, depth=[*taps, run], a=a, b=b)]
