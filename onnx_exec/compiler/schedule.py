"""The compiler's passes in order: from traced tensors to kernels and the memory that they use."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_exec.compiler.lower import lower
from onnx_exec.compiler.memory import assign_slots
from onnx_exec.ir import sizes
from onnx_exec.ir.cleanup import merge_duplicates, remove_dead
from onnx_exec.ir.graph import Node
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.ir.tensor import Tensor, to_graph
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.generate import generate
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target
from onnx_exec.options import Options


@dataclass
class Launch:
    kernel: Kernel
    nodes: list[Node]
    # The step's arithmetic, counted on the last of its kernels.
    flops: Size

    @property
    def note(self) -> str:
        """What the kernel computes. A user's operator may be called anything, so odd names are left out."""
        names = [node.op for node in self.nodes if node.op.isascii() and node.op.isidentifier()]
        return f"{', '.join(names)}: {self.kernel.label}"


@dataclass
class Schedule:
    symbols: Sequence[Symbol]
    inputs: list[Buffer]
    outputs: list[Buffer]
    launches: list[Launch]
    slots: list[list[Buffer]]


def schedule(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    symbols: Sequence[Symbol],
    target: Target,
    options: Options,
) -> Schedule:
    """Each output is computed, and gets a dense buffer of its own."""
    graph = to_graph(inputs, outputs)
    merge_duplicates(graph, lambda node, ends=set(graph.outputs): node.output not in ends)  # type: ignore[misc]
    remove_dead(graph)
    lowered = lower(graph, target, options.fuse, options.pack)
    launches = []
    for step, nodes in lowered.steps:
        if sizes.same(step.store.buffer.size, 0) or any(
            sizes.same(axis.extent, 0) for axis in step.outer_axes
        ):
            continue
        *first, last = generate(step, target)
        launches += [*(Launch(kernel, nodes, 0) for kernel in first), Launch(last, nodes, step.flops)]
    external = {*lowered.inputs, *lowered.outputs}
    slots = assign_slots([launch.kernel for launch in launches], external, reuse=not options.check_finite)
    return Schedule(symbols, lowered.inputs, lowered.outputs, launches, slots)
