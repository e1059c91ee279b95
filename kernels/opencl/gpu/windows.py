"""Gives a convolution of very few channels an input that can be read in vectors."""

import math
from dataclasses import replace

import numpy as np

from onnx_exec.ir.indexing import Axis, axes_of, count, estimate, flatten, index_of, unflatten
from onnx_exec.ir.shapes import Window
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Const, Load
from onnx_exec.kernels.opencl.loops import materialise
from onnx_exec.kernels.opencl.steps import Image, Product, Step

VECTOR = 8
# For so few pixels, a further step costs more than reading them element by element.
FEW_ROWS = 256


def with_vectors(step: Product) -> list[Step] | None:
    """A copy of the input, and the product on it."""
    image = step.image
    assert image is not None
    window, weights = image.window, expr.constant_view(step.b, [*image.taps, step.column])
    if weights is None or weights.shape[-1] < VECTOR or weights.shape[-3] % VECTOR == 0:
        return None
    if estimate(count(step.rows)) <= FEW_ROWS and isinstance(step.a, Load) and max(window.kernel) == 1:
        return None
    # The zeros that folding adds to the weights cost tensor cores little.
    fits = VECTOR < weights.shape[-2] * math.prod(window.strides) <= 2 * VECTOR
    folds = step.narrow is not None and fits and max(window.dilations) == 1
    return (_folded if folds else _unrolled)(step, image, weights)


def _folded(step: Product, image: Image, weights: np.ndarray) -> list[Step]:
    """The pixels of each stride become the channels of one, for a convolution of stride 1."""
    (picture, channel, *spatial), window = image.axes, image.window
    kernel = tuple(int(ceil_div(n, stride)) for n, stride in zip(window.kernel, window.strides))
    cells = axes_of([axis.extent + n - 1 for axis, n in zip(step.rows[1:], kernel)], "cell")
    inner, taps, parts = Axis("c", 2 * VECTOR), axes_of(kernel, "t"), (*window.strides, channel.extent)
    *offsets, own = unflatten(inner.index, parts)
    edges = zip(spatial, cells, offsets, window.strides, window.pads)
    source: dict[Symbol, Size] = {
        axis: at.index * stride + n - pads[0] for axis, at, n, stride, pads in edges
    }
    inside = [(inner.index, math.prod(parts)), *((source[axis], axis.extent) for axis in spatial)]
    element = expr.rewriter({**source, channel: own})(image.element)
    element = expr.guarded(inside, element, Const(0, element.dtype))
    copy, load = materialise(element, [picture, *cells, inner], step.narrow)
    a = expr.rewriter({at: x.index + t.index for at, x, t in zip(cells, step.rows[1:], taps)})(load)
    folded = np.zeros((*kernel, *parts, weights.shape[-1]), weights.dtype)
    for tap in np.ndindex(window.kernel):
        folded[tuple(np.concatenate(np.divmod(tap, window.strides)))] = weights[tap]
    b = _weights(step, folded.reshape(*kernel, math.prod(parts), -1), [*taps, inner])
    ones = (1,) * len(kernel)
    image = Image(
        [picture, inner, *cells], load, Window(kernel, ones, ones, ((0, 0),) * len(ones)), [*taps, inner]
    )
    return [copy, replace(step, depth=image.taps, a=a, b=b, image=image)]


def _unrolled(step: Product, image: Image, weights: np.ndarray) -> list[Step]:
    """Each output column gets a run with the channels of a line of taps."""
    window, taps = image.window, image.taps[:-2]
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
    b = _weights(step, weights.reshape(*weights.shape[:-3], used, -1), [*taps, run])
    return [copy, replace(step, depth=[*taps, run], a=a, b=b, image=None)]


def _weights(step: Product, weights: np.ndarray, depth: list[Axis]) -> Load:
    """Zeros fill up the last axis of the depth."""
    missing = int(depth[-1].extent) - weights.shape[-2]
    weights = np.pad(weights, [*[(0, 0)] * (weights.ndim - 2), (0, missing), (0, 0)])
    return Load(Buffer.constant(weights), flatten(index_of([*depth, step.column]), weights.shape))
