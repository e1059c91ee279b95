"""Packs a product's second operand into panels: all its rows for a few vectors of columns."""

import math
from functools import partial

import numpy as np

from onnx_exec.ir.indexing import Axis, count, unflatten
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer, Contents
from onnx_exec.kernels.opencl.cpu.dots import Dot
from onnx_exec.kernels.opencl.cpu.squares import square
from onnx_exec.kernels.opencl.expr import Const, Expr, Guarded
from onnx_exec.kernels.opencl.loops import access_cost, materialise
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Loop
from onnx_exec.kernels.opencl.target import Target


def lines_for(depth: Size, dot: Dot) -> Size:
    """The lines of a panel, each of which has one word per column."""
    return ceil_div(depth, dot.pack * dot.words) * dot.words


def pack_weights(source: np.ndarray, out: np.ndarray, batch_axes: int, width: int, dot: Dot) -> None:
    """[batch..., depth..., column] into [batch, panel, line, width, pack], padded with zeros."""
    outer, (*depth, columns), pack = source.shape[:batch_axes], source.shape[batch_axes:], dot.pack
    if pack > 1:
        source = source.reshape(*outer, -1, columns)
        if missing := -math.prod(depth) % (pack * dot.words):
            source = np.pad(source, [*[(0, 0)] * batch_axes, (0, missing), (0, 0)])
        depth = [source.shape[-2] // pack]
    source = source.reshape(*outer, *depth, pack, columns).swapaxes(-1, -2)
    panels = np.moveaxis(out.reshape(*outer, -1, *depth, width, pack), batch_axes, 0)
    panels[-1] = 0
    for n, panel in enumerate(panels):
        part = source[..., n * width : (n + 1) * width, :]
        panel[..., : part.shape[-2], :] = part


def panels(
    b: Expr, batch: list[Axis], depth: list[Axis], column: Axis, width: int, dtype: np.dtype, dot: Dot
) -> tuple[list[Loop], Buffer]:
    """The packed buffer, and the step that fills it unless `b` is constant."""
    panel, line = Axis("panel", ceil_div(column.extent, width)), Axis("line", lines_for(count(depth), dot))
    pack, weights = dot.pack, expr.constant_view(b, [*batch, *depth, column])
    if weights is not None:
        fill = partial(pack_weights, batch_axes=len(batch), width=width, dot=dot)
        contents = Contents(weights, ("panels", len(batch), width, dot), fill)
        return [], Buffer(dtype, count([*batch, panel, line]) * width * pack, contents)
    lane, half = Axis("n", width), Axis("half", pack)
    k, n = line.index * pack + half.index, panel.index * width + lane.index
    values = dict(zip(depth, unflatten(k, [axis.extent for axis in depth]), strict=True))
    element = expr.rewriter({**values, column: n})(b)
    element = expr.guarded([(n, column.extent), (k, count(depth))], element, Const(0, b.dtype))
    step, load = materialise(element, [*batch, panel, line, lane, half], dtype)
    return [step], load.buffer


def padded_depth(depth: Size, dot: Dot, target: Target) -> Size:
    """The depth of the panels that `pack_in_kernel` writes."""
    return ceil_div(depth, step := max(target.width, dot.pack * dot.words)) * step


def pack_in_kernel(
    code: Printer, to: Buffer, b: Expr, depth: Axis, column: Axis, panel: int, dot: Dot
) -> None:
    """Print the loops that pack one matrix, into panels of so many columns."""
    width, padded = code.target.width, padded_depth(depth.extent, dot, code.target)
    turned = access_cost(b, depth, code.target) < access_cost(b, column, code.target)
    b = Guarded([(axis.size, axis.extent) for axis in (depth, column)], b, Const(0, b.dtype))
    with (
        code.loop("panel", ceil_div(column.extent, panel)) as at,
        code.loop("line", padded // width) as part,
        code.loop("vector", panel // width) as vector,
    ):
        rows = square(code, b, (depth, part * width), (column, at * panel + vector * width), turned)
        for n in range(0, width, dot.pack):
            address = (at * padded + part * width + n) * panel + vector * width * dot.pack
            if dot.pack == 1:
                code.write(to, address, Printed(f"{rows}[{n}]", width))
                continue
            halves = (code.narrowed(Printed(f"{rows}[{n + half}]", width), to) for half in (1, 0))
            place = code.vector_at("uint", code.at(to, address), width)
            code.line(f"{place} = upsample({', '.join(halves)});")
