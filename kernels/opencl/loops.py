"""The template for elementwise work, reductions, scans and scatters, on every target.

The axes are cut into items. A CPU's tile is a run of items; a GPU's tile gives one item to each
work-item.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnx_exec.ir import indexing, sizes
from onnx_exec.ir.indexing import Axis, count, divisions, estimate, stride
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Expr, Load, Reduce, Store, merge_axes, rewriter, step_along, walk
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Loop
from onnx_exec.kernels.opencl.target import Target

# Elements in a CPU's tile: enough to hide the cost of drawing it.
TILE_ELEMENTS = 8192
Template = Callable[[Loop, list[Reduce], Target], Kernel | None]


def generate(step: Loop, target: Target, template: Template | None = None) -> list[Kernel]:
    """A target's own `template` is offered all but serial steps first."""
    step = merged(step)
    reductions = [x for x in walk(step.store) if isinstance(x, Reduce)]
    if stages := _split_long_reduction(step, reductions, target):
        return [kernel for stage in stages for kernel in generate(stage, target, template)]
    if step.serial:
        return [_serial(step, target)]
    if template and (kernel := template(step, reductions, target)):
        return [kernel]
    return [_rows(step, reductions, target) if reductions else _elementwise(step, target)]


def materialise(x: Expr, axes: Sequence[Axis], dtype: np.dtype | None = None) -> tuple[Loop, Load]:
    """A step that stores `x` densely along `axes`, and the load that stands for it afterwards."""
    buffer = Buffer(dtype or x.dtype, count(axes))
    address = indexing.position(axes)
    return Loop(list(axes), Store(buffer, address, x)), Load(buffer, address)


def merged(step: Loop) -> Loop:
    axes, store = _split_divided(step.axes, step.store)
    axes, values = merge_axes(axes, store)
    store = rewriter(values)(store)
    for position in range(sum(isinstance(x, Reduce) for x in walk(store))):
        old = [x for x in walk(store) if isinstance(x, Reduce)][position]
        over, body = _split_divided(old.over, old.args[0])
        if load := expr.heaviest_load(body):
            over = sorted(over, key=lambda axis: -expr.spread(load.address, axis))
        over, values = merge_axes(over, body)
        new = Reduce(old.function, rewriter(values)(body), over or [Axis("r", 1)])
        store = rewriter({}, {old: new})(store)
    return Loop(axes, store, step.serial)


def _split_divided(axes: list[Axis], root: Expr) -> tuple[list[Axis], Any]:
    """Make two axes of one that a reshape divides, so that addresses run steadily along both."""
    terms = (term for x in walk(root) for index in x.indices for term in divisions(index))
    for term in sorted(terms, key=lambda term: term.name):
        for n, axis in enumerate(axes):
            steady = sizes.same(stride(term.left, axis), 1) and not sizes.below(term.right, 8)
            if steady and sizes.same(axis.extent % term.right, 0) and not sizes.same(axis.extent, term.right):
                outer = Axis(f"{axis.name}a", axis.extent // term.right)
                inner = Axis(f"{axis.name}b", term.right)
                root = rewriter({axis: outer.index * inner.extent + inner.index})(root)
                return _split_divided([*axes[:n], outer, inner, *axes[n + 1 :]], root)
    return axes, root


def _split_long_reduction(step: Loop, reductions: list[Reduce], target: Target) -> list[Loop] | None:
    """Two stages, where a few long reductions would leave most of the device idle."""
    for reduction in reductions:
        rows = [axis for axis in step.axes if axis in reduction.axes]
        length, outer = estimate(count(reduction.over)), reduction.over[0]
        if length < 4 * TILE_ELEMENTS or estimate(count(rows)) >= 4 * target.units * target.width:
            continue
        share = ceil_div(TILE_ELEMENTS, length // estimate(outer.extent))
        if share == 1 and len(reduction.over) == 1:
            continue
        part, inner = Axis("part", ceil_div(outer.extent, share)), Axis(outer.name, share)
        position = part.index * share + inner.index
        term = rewriter({outer: position})(reduction.args[0])
        term = expr.guarded([(position, outer.extent)], term, expr.identity(reduction.function, term.dtype))
        if any(isinstance(x, Reduce) for x in walk(term)) or estimate(part.extent) == 1:
            continue
        first, partial = materialise(
            Reduce(reduction.function, term, [inner, *reduction.over[1:]]), [part, *rows]
        )
        second, total = materialise(Reduce(reduction.function, partial, [part]), rows)
        return [first, second, Loop(step.axes, rewriter({}, {reduction: total})(step.store))]
    return None


def access_cost(root: Expr, axis: Axis, target: Target) -> float:
    """The cost per element of the loads and stores under `root`, with vectors along `axis`."""
    width = vector_width(axis, target.width)
    total = 1 / width
    for x in walk(root):
        if isinstance(x, Load | Store):
            step = step_along(x.address, axis)
            steady = step is not None and (sizes.same(step, 0) or sizes.same(step, 1))
            # Divided indices, as after a reshape, mostly leave whole vectors together.
            total += 1 / width if steady else 0.5 if expr.spread(x.address, axis) <= 2 else 1.5
    return total


def vector_width(axis: Axis, widest: int) -> int:
    """The widest vector that fits in the axis."""
    return (
        widest if not isinstance(axis.extent, int) else min(widest, 1 << max(axis.extent, 1).bit_length() - 1)
    )


def dividing_width(axis: Axis, widest: int) -> int:
    """The widest vector that divides the axis."""
    return next(width for width in (16, 8, 4, 2, 1) if width <= widest and sizes.same(axis.extent % width, 0))


def best_axis(root: Expr, axes: Sequence[Axis], target: Target) -> Axis:
    return min(reversed(axes), key=lambda axis: access_cost(root, axis, target), default=Axis("i", 1))


@contextmanager
def items(code: Printer, axes: Sequence[Axis], per_tile: int) -> Iterator[None]:
    """Bind `axes` to each item of this tile, or on a GPU to the one item of this work-item."""
    total = count(axes)
    if code.target.is_cpu:
        first = Symbol("tile", 0, ceil_div(total, per_tile)).size * per_tile
        stop = sizes.minimum(first + per_tile, total)
        with code.loop("item", stop, first, limit=total) as item, code.bind(code.decode(item, axes)):
            yield
        return
    position = f"tile * {per_tile} + (int)get_local_id(0)"
    with (
        code.block(f"if ({position} < {code.text(total)})"),
        code.bind(code.decode(code.integer("item", position, total), axes)),
    ):
        yield


def items_per_tile(target: Target, elements: Size) -> int:
    return max(TILE_ELEMENTS // max(estimate(elements), 1), 1) if target.is_cpu else target.threads


def _elementwise(step: Loop, target: Target) -> Kernel:
    code, axis = Printer(target), best_axis(step.store, step.axes, target)
    outer = [other for other in step.axes if other is not axis]
    width = vector_width(axis, target.width)
    contiguous = (
        axis is (step.axes or [axis])[-1] or estimate(count(step.axes[step.axes.index(axis) :])) < 1 << 14
    )
    longest = TILE_ELEMENTS if contiguous else 16 * width
    length = axis.extent if isinstance(axis.extent, int) and axis.extent <= longest else longest
    piece = Axis("piece", ceil_div(axis.extent, length))
    # Pieces come where their axis did, so that neighbouring items touch neighbouring memory.
    order = [piece if other is axis else other for other in step.axes]
    per_tile = items_per_tile(target, min(length, estimate(axis.extent)))
    with items(code, order, per_tile):
        code.hoist(step.store, set(outer))
        start = code.index(piece.index) * length
        if not sizes.same(axis.extent % length, 0):
            length = code.integer("length", sizes.minimum(axis.extent - start, length), length + 1)  # type: ignore[assignment]
        for _ in code.sweep(axis, width, start, length):
            code.store(step.store)
    return code.kernel(f"elementwise {extents(step.axes)}", ceil_div(count(order), per_tile))


def _serial(step: Loop, target: Target) -> Kernel:
    """On a CPU, an item takes a piece of a contiguous axis through the serial ones."""
    code, axis, length = Printer(target), Axis("i", 1), 1
    if target.is_cpu and step.axes and sizes.same(stride(step.store.address, step.axes[-1]), 1):
        axis = step.axes[-1]
        length = min(ceil_div(estimate(axis.extent), 16 * target.units), 16) * 16
    piece = Axis("piece", ceil_div(axis.extent, length))
    order = [piece if other is axis else other for other in step.axes]
    per_tile = items_per_tile(target, count(step.serial) * length)
    with items(code, order, per_tile), code.loops(step.serial):
        for _ in code.sweep_part(axis, code.index(piece.index) * length, length, min(length, 16)):
            code.store(step.store)
    return code.kernel(f"serial {extents(step.axes + step.serial)}", ceil_div(count(order), per_tile))


def extents(axes: Sequence[Axis]) -> str:
    return "x".join(str(estimate(axis.extent)) for axis in axes) or "1"


def _rows(step: Loop, reductions: list[Reduce], target: Target) -> Kernel:
    """Each item makes one pass per reduction, and a last one over the axes that they are broadcast along."""
    code, first = Printer(target), reductions[0]
    rows = [axis for axis in step.axes if any(axis in reduction.axes for reduction in reductions)]
    rest = [axis for axis in step.axes if axis not in rows]
    length = count(first.over)
    # Vectors lie either across rows, or along the reductions.
    across = best_axis(first, [*rows, first.over[-1]], target)
    width, order = 1, rows
    if across in rows:
        width = (vector_width if isinstance(across.extent, int) else dividing_width)(across, 16)
        piece = Axis("piece", ceil_div(across.extent, width))
        order = [piece if axis is across else axis for axis in rows]
    passes = _Passes(code, 1 if across in rows else 16)
    per_tile = items_per_tile(target, length * width)
    with items(code, order, per_tile):
        start = (
            code.moved_inside("start", code.index(piece.index) * width, width, across.extent)
            if across in rows
            else 0
        )
        with code.vector(across, start, width):
            for reduction in reductions:
                code.hoist(reduction.args[0], set(rows))
                code.define(reduction, passes.reduce(reduction))
            code.hoist(step.store, set(rows))
            for _ in passes.cover(rest or [Axis("i", 1)]):
                code.store(step.store)
    label = f"reduce {extents(rows)} over {extents(first.over)}"
    return code.kernel(label, ceil_div(count(order), per_tile))


class _Passes:
    """Loops with vectors of up to `widest` along their last axis."""

    def __init__(self, code: Printer, widest: int) -> None:
        self.code, self.widest = code, widest

    def cover(self, axes: Sequence[Axis]) -> Iterator[None]:
        code, (*outer, last) = self.code, axes
        width = vector_width(last, self.widest)
        with code.loops(outer if self.widest > 1 else axes):
            yield from (None for _ in (code.sweep(last, width) if self.widest > 1 else [0]))

    def reduce(self, x: Reduce) -> Printed:
        code, totals = self.code, dict[int, Printed]()
        widths = (
            [code.width]
            if self.widest == 1
            else [w for w in (16, 8, 4, 2, 1) if w <= vector_width(x.over[-1], self.widest)]
        )
        neutral = code.value(expr.identity(x.function, x.dtype)).text
        for width in widths:
            totals[width] = Printed(code.name("total"), width)
            code.line(f"{c_type(x.dtype, width)} {totals[width].text} = {neutral};")
        for _ in self.cover(x.over):
            code.accumulate(totals[code.width], x.function, x.args[0])
        total = totals[widths[0]]
        for width in widths[1:]:
            halves = [Printed(f"{total.text}.{half}", width) for half in ("lo", "hi")]
            total = self._combine(x, self._combine(x, *halves), totals[width])
        return total

    def _combine(self, x: Reduce, left: Printed, right: Printed) -> Printed:
        return self.code.apply(x.function, [left, right], x.dtype, x.dtype)
