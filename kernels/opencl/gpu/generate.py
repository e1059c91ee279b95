"""Picks a GPU's template for a step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import count, estimate
from onnx_exec.kernels.opencl.gpu import (
    attention,
    bands,
    direct,
    grouped_attention,
    loops,
    norms,
    piped,
    portable,
    staged,
    stages,
    stencil,
    tiling,
)
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.tiles import Direct, Piped, Portable, Shape
from onnx_exec.kernels.opencl.steps import Attention, Kernel, Loop, Product, Stencil, Step
from onnx_exec.kernels.opencl.target import Target

# The tilings that suit a step, best first by rule, and what makes the kernels for any of them.
Choices = tuple[Sequence[Any], Callable[[Any], list[Kernel]]]


def generate(step: Step, target: Target) -> list[Kernel]:
    tilings, make = choices(step, target)
    if tilings:
        return make(tilings[0])
    if isinstance(step, Attention):
        return [kernel for part in attention.unfused(step) for kernel in generate(part, target)]
    return loops.generate(step if isinstance(step, Loop) else step.as_loop(), target)


def choices(step: Step, target: Target) -> Choices:
    """There are no tilings for a step that has no template of its own."""
    if isinstance(step, Attention) and step.narrow is not None:
        return _attention_tilings(step, target), partial(_attention, step, target=target)
    if isinstance(step, Stencil) and isinstance(product := step.producer, Product):
        return bands.tilings(step, product, target), partial(bands.generate, step, product, target=target)
    if isinstance(step, Stencil) and stencil.applies(step):
        return stencil.patches(step, target), partial(stencil.generate, step, target=target)
    if isinstance(step, Product):
        return _product_tilings(step, target), partial(_product, step, target=target)
    return [], lambda _: []


def _attention_tilings(step: Attention, target: Target) -> list[Any]:
    assert step.narrow is not None
    by_warps = attention.tilings(step, target)
    if estimate(step.key.extent) <= attention.FEW_KEYS:
        return by_warps
    grouped = grouped_attention.tilings(step, step.narrow, target)
    # Few queries cannot fill the device 64 at a time.
    few = by_warps[0].warps.depth > 1 or estimate(step.query.extent) <= 16
    return [*by_warps, *grouped] if few else [*grouped, *by_warps]


def _attention(step: Attention, chosen: Any, target: Target) -> list[Kernel]:
    assert step.narrow is not None
    template = attention if isinstance(chosen, attention.Tiling) else grouped_attention
    return template.generate(step, step.narrow, chosen, target)


def _product_tilings(step: Product, target: Target) -> Sequence[Any]:
    floats = all(x.dtype == dtypes.FLOAT32 for x in (step.a, step.b, step.total))
    if not floats or sizes.same(count(step.depth), 0):
        return []
    matrices = Matrices(step)
    if step.narrow is not None and "mma" in target.features:
        copies = stages.can_copy(matrices, step.narrow, target)
        shape = Shape.of(matrices, 8, copies, target)
        return norms.tilings(shape, target) if step.producer else tiling.tensor_tilings(shape, target)
    shape = Shape.of(matrices, 4, False, target)
    # A plain reduction wastes less on a single row or very few columns.
    return [] if shape.rows == 1 or shape.columns < 4 else tiling.portable_tilings(shape, target)


def _product(step: Product, chosen: Any, target: Target) -> list[Kernel]:
    matrices, dtype = Matrices(step), step.narrow
    matrices.split(chosen.parts)
    if isinstance(chosen, Portable):
        return portable.generate(matrices, chosen, target)
    assert dtype is not None
    if isinstance(chosen, Direct):
        return direct.generate(matrices, dtype, chosen, target)
    if not stages.can_copy(matrices, dtype, target):
        matrices.store_rows(dtype)
    return (piped if isinstance(chosen, Piped) else staged).generate(matrices, dtype, chosen, target)
