"""Gives a convolution of very few channels an input that can be read in vectors."""

from dataclasses import replace

import numpy as np

from onnx_exec.ir.indexing import Axis, count, estimate, flatten, index_of
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Const, Load
from onnx_exec.kernels.opencl.loops import materialise
from onnx_exec.kernels.opencl.steps import Product, Step

VECTOR = 8
# For so few pixels, a further step costs more than reading them element by element.
FEW_ROWS = 256


def _whole_vectors(elements: int) -> int:
    return int(ceil_div(elements, VECTOR)) * VECTOR


def unrolled(step: Product) -> list[Step] | None:
    """A copy with a run for each output column, of the channels of a line of taps, and the product on it.

    On tensor cores, runs overlap where each stride is a whole vector once the channels are padded.
    """
    image = step.image
    assert image is not None
    window, taps = image.window, image.taps[:-2]
    weights = expr.constant_view(step.b, [*image.taps, step.column])
    if weights is None or weights.shape[-1] < VECTOR or weights.shape[-3] % VECTOR == 0:
        return None
    if estimate(count(step.rows)) <= FEW_ROWS and isinstance(step.a, Load) and max(window.kernel) == 1:
        return None
    (picture, channel, *lines, along), (_, *outputs, across) = image.axes, step.rows
    (kernel, channels), stride, gap = weights.shape[-3:-1], window.strides[-1], window.dilations[-1]
    overlaps = (
        step.narrow and gap == 1 and kernel > stride and VECTOR % stride == 0 and channels * stride <= VECTOR
    )
    pixel = VECTOR // stride if overlaps else channels
    run = Axis("run", _whole_vectors(kernel * pixel))
    piece = Axis("piece", VECTOR) if overlaps else run
    start = Axis("start", across.extent + (run.extent - piece.extent) // VECTOR)
    padded = [Axis(line.name, line.extent + sum(pads)) for line, pads in zip(lines, window.pads)]
    source: dict[Symbol, Size] = {
        line: axis.index - pads[0] for line, axis, pads in zip(lines, padded, window.pads)
    }
    source[along] = start.index * stride + piece.index // pixel * gap - window.pads[-1][0]
    edges = [(source[axis], axis.extent) for axis in (*lines, along)]
    used = [(piece.index // pixel, kernel), (piece.index % pixel, channels)]
    element = expr.rewriter({**source, channel: piece.index % pixel})(image.element)
    element = expr.guarded([*used, *edges], element, Const(0, element.dtype))
    copy, a = materialise(element, [picture, *padded, start, piece], step.narrow)
    steps = zip(padded, outputs, taps, window.strides, window.dilations)
    lines_read = {axis: at.index * apart + t.index * spacing for axis, at, t, apart, spacing in steps}
    a = expr.rewriter({**lines_read, start: across.index, piece: run.index})(a)
    weights = _padded(
        _padded(weights, pixel).reshape(*weights.shape[:-3], kernel * pixel, -1), int(run.extent)
    )
    b = Load(Buffer.constant(weights), flatten(index_of([*taps, run, step.column]), weights.shape))
    return [copy, replace(step, depth=[*taps, run], a=a, b=b)]


def _padded(weights: np.ndarray, depth: int) -> np.ndarray:
    return np.pad(weights, [*[(0, 0)] * (weights.ndim - 2), (0, depth - weights.shape[-2]), (0, 0)])
