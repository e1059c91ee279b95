"""Joins a convolution with the depthwise one or the pool that follows it, where the target can."""

from collections import Counter

from onnx_exec.compiler.lower import Lowered
from onnx_exec.ir.graph import Node
from onnx_exec.kernels.opencl.cpu import bands, filters
from onnx_exec.kernels.opencl.expr import Expr, Load, Store, walk
from onnx_exec.kernels.opencl.gpu import bands as gpu_bands
from onnx_exec.kernels.opencl.gpu import norms
from onnx_exec.kernels.opencl.steps import Loop, Product, Stencil, Step
from onnx_exec.kernels.opencl.target import Target


def chained(lowered: Lowered, target: Target) -> list[tuple[Step, list[Node]]]:
    accesses = Counter(buffer for step, _ in lowered.steps for buffer in _accessed(step))
    steps: list[tuple[Step, list[Node]]] = []
    for step, nodes in lowered.steps:
        if steps and isinstance(step, Stencil) and isinstance(before := steps[-1][0], Product | Stencil):
            # One access writes the buffer and one reads it, so nothing else needs it.
            private = accesses[before.store.buffer] == 2 and before.store.buffer not in lowered.outputs
            if private and (joined := _joined(step, before, target)):
                step, nodes = joined, steps.pop()[1] + nodes
        norm = steps[-1][0] if steps else None
        if (
            isinstance(step, Product)
            and isinstance(norm, Loop)
            and (both := norms.absorb(step, norm, target))
        ):
            step, nodes = both, steps.pop()[1] + nodes
        steps.append((step, nodes))
    return steps


def _joined(step: Stencil, before: Product | Stencil, target: Target) -> Stencil | None:
    if not target.is_cpu:
        return gpu_bands.absorb(step, before, target) if isinstance(before, Product) else None
    if isinstance(before, Product):
        return bands.absorb(step, before, target)
    return filters.absorb(step, before, target)


def _accessed(step: Step) -> list[object]:
    roots = [step.term, step.store] if isinstance(step, Stencil) else vars(step).values()
    return [
        x.buffer
        for x in walk(*(root for root in roots if isinstance(root, Expr)))
        if isinstance(x, Load | Store)
    ]
