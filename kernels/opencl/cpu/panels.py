"""Packs a product's second operand into panels: all its rows for a few vectors of columns."""

import math
from functools import partial

import numpy as np

from onnx_exec.ir.indexing import Axis, count, unflatten
from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer, Contents
from onnx_exec.kernels.opencl.expr import Const, Expr
from onnx_exec.kernels.opencl.loops import materialise
from onnx_exec.kernels.opencl.steps import Loop


def pack_weights(source: np.ndarray, out: np.ndarray, batch_axes: int, width: int, pack: int) -> None:
    """[batch..., depth..., column] into [batch, panel, depth / pack, width, pack], padded with zeros."""
    outer, (*depth, columns) = source.shape[:batch_axes], source.shape[batch_axes:]
    if pack > 1:
        source = source.reshape(*outer, -1, columns)
        source = np.pad(source, [*[(0, 0)] * batch_axes, (0, -math.prod(depth) % pack), (0, 0)])
        depth = [source.shape[-2] // pack]
    source = source.reshape(*outer, *depth, pack, columns).swapaxes(-1, -2)
    panels = np.moveaxis(out.reshape(*outer, -1, *depth, width, pack), batch_axes, 0)
    panels[-1] = 0
    for n, panel in enumerate(panels):
        part = source[..., n * width : (n + 1) * width, :]
        panel[..., : part.shape[-2], :] = part


def panels(
    b: Expr, batch: list[Axis], depth: list[Axis], column: Axis, width: int, dtype: np.dtype, pack: int
) -> tuple[list[Loop], Buffer]:
    """The packed buffer, and the step that fills it unless `b` is constant."""
    panel, line = Axis("panel", ceil_div(column.extent, width)), Axis("line", ceil_div(count(depth), pack))
    weights = expr.constant_view(b, [*batch, *depth, column])
    if weights is not None:
        fill = partial(pack_weights, batch_axes=len(batch), width=width, pack=pack)
        contents = Contents(weights, ("panels", len(batch), width, pack), fill)
        return [], Buffer(dtype, count([*batch, panel, line]) * width * pack, contents)
    lane, half = Axis("n", width), Axis("half", pack)
    k, n = line.index * pack + half.index, panel.index * width + lane.index
    values = dict(zip(depth, unflatten(k, [axis.extent for axis in depth]), strict=True))
    element = expr.rewriter({**values, column: n})(b)
    element = expr.guarded([(n, column.extent), (k, count(depth))], element, Const(0, b.dtype))
    step, load = materialise(element, [*batch, panel, line, lane, half], dtype)
    return [step], load.buffer
