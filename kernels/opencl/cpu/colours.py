"""Products with few columns and little depth, such as a colour transform, with vectors along the pixels."""

import itertools

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import expr, loops
from onnx_exec.kernels.opencl.cpu.lines import Line, has_few
from onnx_exec.kernels.opencl.expr import Call, Load, Store
from onnx_exec.kernels.opencl.printer import Printer
from onnx_exec.kernels.opencl.steps import Kernel, Product
from onnx_exec.kernels.opencl.target import Target

# The longest sum that is unrolled, and the fewest pixels that are worth it.
MAX_DEPTH = 16
FEWEST_PIXELS = 64


def applies(step: Product) -> bool:
    depth = count(step.depth)
    return (
        has_few(step.column)
        and isinstance(depth, int)
        and 0 < depth <= MAX_DEPTH
        and isinstance(step.a, Load)
        and all(x.dtype == dtypes.FLOAT32 for x in (step.a, step.b, step.total))
        and not sizes.below(step.rows[-1].extent, FEWEST_PIXELS)
    )


def generate(step: Product, target: Target) -> list[Kernel]:
    code, column = Printer(target), step.column
    rows, merged = expr.merge_axes(step.rows, step.a, step.store)
    *outer, x = rows
    a = expr.rewriter(merged)(step.a)
    stride = expr.step_along(step.store.address, column)
    line = Line(x, column if stride is not None and sizes.same(stride, 1) else None, target.width)
    store = _unrolled(step, line, line.along(a), merged)
    pixels = loops.TILE_ELEMENTS // 4 // target.width * target.width
    piece = Axis("piece", ceil_div(x.extent, pixels))
    order = [*step.batch, *outer, piece]
    per_tile = max(pixels // max(sizes.hint(x.extent) or 1, 1), 1) * 4

    def compute(pixel: Size, width: int) -> None:
        for n in range(int(column.extent)):
            offset = n * width if line.interleaved else 0
            with code.bind({column: n}), line.vector(code, pixel * line.channels, offset, width):
                code.store(store)

    with loops.items(code, order, per_tile):
        first = code.index(piece.index) * pixels
        length = code.integer("length", sizes.minimum(x.extent - first, pixels), pixels + 1)
        with code.loop("vector", length // target.width) as vector:
            compute(first + vector * target.width, target.width)
        if not sizes.same(x.extent % target.width, 0):
            with code.loop("rest", length, length // target.width * target.width) as rest:
                compute(first + rest, 1)
    return [code.kernel(f"colours {step.label}", ceil_div(count(order), per_tile))]


def _unrolled(step: Product, line: Line, a: expr.Expr, merged: dict[sizes.Symbol, Size]) -> Store:
    """The store, with the sum written out term by term."""
    product = Call("multiply", [a, line.weights(step.b, step.depth)])
    places = itertools.product(*(range(int(axis.extent)) for axis in step.depth))
    terms = [expr.rewriter(dict(zip(step.depth, place, strict=True)))(product) for place in places]
    total = terms[0]
    for term in terms[1:]:
        total = Call("multiply_add", [*term.args, total])
    return line.along(expr.rewriter(merged)(step.store), {step.total: total})  # type: ignore[return-value]
