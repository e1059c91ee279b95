"""Elementwise work on a CPU whose results lie across its operands. Vectors are rearranged in registers."""

from contextlib import ExitStack

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl import loops
from onnx_exec.kernels.opencl.cpu.lines import has_few
from onnx_exec.kernels.opencl.cpu.squares import square
from onnx_exec.kernels.opencl.expr import Load, Reduce, step_along, walk
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Loop
from onnx_exec.kernels.opencl.target import Target

# The side of a block, whose lines stay in the nearest cache.
SIDE = 64


def generate(step: Loop, reductions: list[Reduce], target: Target) -> Kernel | None:
    store, width = step.store, target.width
    written = next((axis for axis in step.axes if sizes.same(step_along(store.address, axis), 1)), None)
    # Squares overlap, so a scatter that adds to what is there would add twice.
    in_place = any(isinstance(x, Load) and x.buffer is store.buffer for x in walk(store))
    if written is None or reductions or in_place:
        return None
    read = loops.best_axis(store.value, step.axes, target)
    if loops.access_cost(store.value, written, target) < loops.access_cost(store.value, read, target) + 0.5:
        return None
    if has_few(written) and sizes.same(step_along(store.address, read), written.extent):
        return _interleave(step, read, written, target)
    large = all(estimate(axis.extent) >= width for axis in (read, written))
    # Comparing a symbolic extent guards the plan.
    if large and store.dtype == dtypes.FLOAT32 and read.extent >= width and written.extent >= width:
        return _in_squares(step, read, written, target)
    return None


def _interleave(step: Loop, pixel: Axis, channel: Axis, target: Target) -> Kernel:
    """From planes to pixels of a few channels."""
    code, store, channels = Printer(target), step.store, int(channel.extent)
    length = loops.TILE_ELEMENTS // 4
    piece = Axis("piece", ceil_div(pixel.extent, length))
    order = [piece if axis is pixel else axis for axis in step.axes if axis is not channel]
    per_tile = loops.items_per_tile(target, channels * min(length, estimate(pixel.extent)))
    with loops.items(code, order, per_tile):
        start = code.index(piece.index) * length
        for done in code.sweep_part(pixel, start, length):
            width, planes = code.width, []
            for n in range(channels):
                with code.bind({channel: n}):
                    planes.append(code.let(c_type(store.dtype, width), code.spread(store.value)))
            lanes = [f"{plane}.s{n:x}" if width > 1 else plane for n in range(width) for plane in planes]
            with code.bind({pixel: start + done, channel: 0}):
                address = code.index(store.address)
            for n in range(0, len(lanes), width):
                mixed = f"({c_type(store.dtype, width)})({', '.join(lanes[n : n + width])})"
                code.write(
                    store.buffer, address + n, Printed(code.let(c_type(store.dtype, width), mixed), width)
                )
    return code.kernel(f"interleave {loops.extents(step.axes)}", ceil_div(count(order), per_tile))


def _in_squares(step: Loop, read: Axis, written: Axis, target: Target) -> Kernel:
    code, store, width = Printer(target), step.store, target.width
    blocks = {axis: Axis("block", ceil_div(axis.extent, SIDE)) for axis in (read, written)}
    longer_first = sorted(blocks.values(), key=lambda axis: -estimate(axis.extent))
    order = [*(axis for axis in step.axes if axis not in blocks), *longer_first]
    per_tile = loops.items_per_tile(
        target, sizes.product(min(estimate(axis.extent), SIDE) for axis in blocks)
    )
    with loops.items(code, order, per_tile), ExitStack() as stack:
        starts = {}
        for axis, block in blocks.items():
            first, squares = code.index(block.index) * (SIDE // width), ceil_div(axis.extent, width)
            stop = sizes.minimum(first + SIDE // width, squares)
            at = stack.enter_context(code.loop("square", stop, first, limit=squares))
            starts[axis] = code.moved_inside("start", at * width, width, axis.extent)
        rows = square(code, store.value, (read, starts[read]), (written, starts[written]), turned=True)
        with (
            code.loop("i", width, unroll=width) as i,
            code.bind({read: starts[read] + i, written: starts[written]}),
        ):
            code.write(store.buffer, code.index(store.address), Printed(f"{rows}[{code.text(i)}]", width))
    return code.kernel(f"transpose {loops.extents(step.axes)}", ceil_div(count(order), per_tile))
