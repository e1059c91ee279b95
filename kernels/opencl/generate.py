"""Picks the template for a step, from its shapes and the target alone."""

from onnx_exec.ir import sizes
from onnx_exec.kernels.opencl import histogram, loops
from onnx_exec.kernels.opencl.cpu import attention, bands, colours, filters, gemm, stencil, transposes
from onnx_exec.kernels.opencl.gpu import attention as gpu_attention
from onnx_exec.kernels.opencl.gpu import generate as gpu
from onnx_exec.kernels.opencl.steps import Attention, Kernel, Loop, Product, Stencil, Step
from onnx_exec.kernels.opencl.target import Target


def fuses_attention(target: Target, queries: sizes.Size, depth: sizes.Size, columns: sizes.Size) -> bool:
    """Whether the target has an attention template for these sizes."""
    if not target.is_cpu:
        return gpu_attention.fits(depth, columns, target)
    return not sizes.below(queries, 4) and all(isinstance(n, int) and n > 0 for n in (depth, columns))


def generate(step: Step, target: Target) -> list[Kernel]:
    """The kernels that compute a step, in order. They may pass data through buffers of their own."""
    if isinstance(step, Loop) and histogram.applies(step):
        return histogram.generate(step, target, lambda loop: generate(loop, target))
    if not target.is_cpu:
        return gpu.generate(step, target)
    if isinstance(step, Loop):
        return loops.generate(step, target, transposes.generate)
    if isinstance(step, Attention):
        return attention.generate(step, target)
    if isinstance(step, Stencil) and filters.applies(step, target):
        return filters.generate(step, target)
    if isinstance(step, Product) and colours.applies(step):
        return colours.generate(step, target)
    if isinstance(step, Stencil) and bands.applies(step, target):
        return bands.generate(step, target)
    if isinstance(step, Stencil) and stencil.applies(step, target):
        return stencil.generate(step, target)
    if isinstance(step, Product) and gemm.applies(step, target):
        return gemm.generate(step, target)
    return loops.generate(step.as_loop(), target)
