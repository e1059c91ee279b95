"""Picks a GPU's template for a step."""

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import count
from onnx_exec.kernels.opencl.gpu import attention, bands, direct, loops, portable, staged, stencil, tiling
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.steps import Attention, Kernel, Loop, Product, Stencil, Step
from onnx_exec.kernels.opencl.target import Target


def generate(step: Step, target: Target) -> list[Kernel]:
    if isinstance(step, Loop):
        return loops.generate(step, target)
    if isinstance(step, Attention):
        if step.narrow is not None:
            return attention.generate(step, step.narrow, target)
        return [kernel for part in attention.unfused(step) for kernel in generate(part, target)]
    if isinstance(step, Stencil) and isinstance(step.producer, Product):
        return bands.generate(step, step.producer, target)
    if isinstance(step, Stencil) and stencil.applies(step):
        return stencil.generate(step, target)
    if isinstance(step, Product) and (kernels := _product(step, target)):
        return kernels
    return loops.generate(step.as_loop(), target)


def _product(step: Product, target: Target) -> list[Kernel] | None:
    floats = all(x.dtype == dtypes.FLOAT32 for x in (step.a, step.b, step.total))
    if not floats or sizes.same(count(step.depth), 0):
        return None
    matrices, dtype = Matrices(step), step.narrow
    _, rows, columns, _ = matrices.dimensions

    def shape(width: int, copies: bool) -> tiling.Shape:
        vectors, light = matrices.has_vectors(width), matrices.is_light(target)
        return tiling.Shape(*matrices.dimensions, matrices.overlap, vectors, copies, light, step.siblings)

    if dtype is None or "mma" not in target.features:
        options = tiling.portable_tilings(shape(4, False), target)
        # A plain reduction wastes less on a single row or very few columns.
        if not options or rows == 1 or columns < 4:
            return None
        matrices.split(options[0].parts)
        return portable.generate(matrices, options[0], target)
    copies = staged.can_copy(matrices, dtype, target)
    chosen = tiling.tensor_tilings(shape(8, copies), target)[0]
    matrices.split(chosen.parts)
    if isinstance(chosen, tiling.Direct):
        return direct.generate(matrices, dtype, chosen, target)
    if not copies:
        matrices.store_rows(dtype)
    return staged.generate(matrices, dtype, chosen, target)
