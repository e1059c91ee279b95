"""A norm inside the small product that reads it, where waiting for a step costs more than repeating its work.

Each tile computes the norm of its own rows into local memory. Those of the first panel also store it.
"""

from dataclasses import replace

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import count, position
from onnx_exec.ir.sizes import Size
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.expr import Load, Reduce, Store
from onnx_exec.kernels.opencl.gpu import costs, tiling
from onnx_exec.kernels.opencl.gpu.loops import Rows
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, GpuPrinter
from onnx_exec.kernels.opencl.gpu.tiles import CHUNK, Direct, Shape
from onnx_exec.kernels.opencl.loops import merged
from onnx_exec.kernels.opencl.steps import Loop, Product
from onnx_exec.kernels.opencl.target import Target

# The most elements that a tile may compute, and about what a step of their own would cost more.
MAX_ELEMENTS, SAVED_NANOSECONDS = 8192, 1000


def absorb(step: Product, norm: Loop, target: Target) -> Product | None:
    """The product with `norm` as its producer, if that is faster."""
    if not ("mma" in target.features and isinstance(step.a, Load) and step.a.buffer is norm.store.buffer):
        return None
    norm = merged(norm)
    if not (_is_plain_norm(norm) and _reads_whole_rows(step, norm)):
        return None
    shape = Shape.of(Matrices(step), 8, True, target)
    best, fitting = tiling.tensor_tilings(shape, target)[0], tilings(shape, target)
    if not fitting:
        return None
    lost = costs.nanoseconds(shape, fitting[0], target) - costs.nanoseconds(shape, best, target)
    return replace(step, producer=norm) if lost < SAVED_NANOSECONDS else None


def _is_plain_norm(step: Loop) -> bool:
    """Whether a step reduces floats along its last axis alone, and stores its rows densely."""
    parts = list(expr.walk(step.store))
    reductions = [x for x in parts if isinstance(x, Reduce)]
    if (
        step.serial
        or not (reductions and step.axes)
        or any(expr.indirects(at) for x in parts for at in x.indices)
    ):
        return False
    *rows, last = step.axes
    return sizes.same(step.store.address, position(step.axes)) and all(
        x.dtype == dtypes.FLOAT32 and x.axes == set(rows) and sizes.same(count(x.over), last.extent)
        for x in reductions
    )


def _reads_whole_rows(step: Product, norm: Loop) -> bool:
    depth, buffer = count(step.depth), norm.store.buffer
    return (
        buffer.dtype == step.narrow
        and isinstance(depth, int)
        and depth > 0
        and depth % CHUNK == 0
        and sizes.same(norm.axes[-1].extent, depth)
        and sizes.same(count(norm.axes[:-1]), count(step.rows))
        and sizes.same(step.a.indices[0], position([*step.rows, *step.depth]))
        and step.total.dtype == dtypes.FLOAT32
        and sizes.same(count(step.batch), 1)
        and not sizes.same(count(step.outer_axes), 0)
        and expr.constant_view(step.b, [*step.depth, step.column]) is not None
        # Other tiles may not have stored the norm yet.
        and not any(isinstance(x, Load) and x.buffer is buffer for x in expr.walk(step.store))
    )


def _pitch(depth: int) -> int:
    """Neighbouring rows start in opposite halves of the banks."""
    return depth | CHUNK


def local_bytes(tile: Direct, depth: int) -> int:
    return tile.warps.partial_bytes + 2 * tile.warps.height * _pitch(depth)


def tilings(shape: Shape, target: Target) -> list[Direct]:
    return [
        x
        for x in tiling.tensor_tilings(shape, target)
        if isinstance(x, Direct)
        and (x.small and x.parts == 1)
        and x.warps.height * max(shape.depth, 64) <= MAX_ELEMENTS
        and local_bytes(x, shape.depth) <= tiling.chained_local_bytes(target)
    ]


def compute(code: GpuPrinter, step: Product, tile: Direct, top: Size, panel: Size) -> Product:
    """Wait for the inputs, and compute the rows from `top` on. Returns the product on those."""
    norm, pitch = step.producer, _pitch(int(count(step.depth)))
    assert norm is not None
    held = code.local_buffer("held", norm.store.buffer.dtype, tile.warps.partial_bytes)
    own = Store(held, (position(norm.axes[:-1]) - top) * pitch + norm.axes[-1].index, norm.store.value)
    with code.block():
        for tests in Rows(norm, code, code.target.threads // tile.warps.height).results(top):
            code.store_if(tests, own)
            code.store_if([*tests, f"{code.text(panel)} == 0"], norm.store)
    code.line(BARRIER)
    return replace(step, a=Load(held, (position(step.rows) - top) * pitch + position(step.depth)))
