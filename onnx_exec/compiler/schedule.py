"""The compiler's passes in order: from traced tensors to kernels and the memory that they use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from onnx_exec.compiler.broadcasts import delay_broadcasts
from onnx_exec.compiler.chains import chained
from onnx_exec.compiler.groups import widen_groups
from onnx_exec.compiler.lower import lower
from onnx_exec.compiler.memory import assign_slots
from onnx_exec.compiler.siblings import join_siblings
from onnx_exec.errors import LimitError
from onnx_exec.ir import sizes
from onnx_exec.ir.cleanup import merge_duplicates, remove_dead
from onnx_exec.ir.graph import Graph, Node
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.primitives import Repeat
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.ir.tensor import Tensor, to_graph
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.generate import generate
from onnx_exec.kernels.opencl.steps import Kernel, Step
from onnx_exec.kernels.opencl.target import Target
from onnx_exec.options import Options

# Kernels index with 32 bits.
MAX_ELEMENTS = 2**31 - 2**16


@dataclass
class Launch:
    kernel: Kernel
    nodes: list[Node]
    # The step's arithmetic, counted on the last of its kernels.
    flops: Size
    # Neighbouring launches with the same loop are repeated together.
    loop: Repeat | None = None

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
    # The element counts that must pass `check_counts` for the kernels to be right.
    counts: list[Size]


def runs(launches: Sequence[Launch]) -> list[list[int]]:
    """The positions of each loop's launches, and of every other launch by itself."""
    return [list(run) for _, run in groupby(range(len(launches)), lambda n: launches[n].loop or n)]


def check_counts(counts: Iterable[int]) -> None:
    if (most := max(counts, default=0)) > MAX_ELEMENTS:
        raise LimitError(
            f"A tensor of {most:,} elements is more than the {MAX_ELEMENTS:,} that kernels index. "
            "Use a smaller batch, or device='numpy'."
        )


def schedule(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    symbols: Sequence[Symbol],
    target: Target,
    options: Options,
    generate: Callable[[Step, Target], list[Kernel]] = generate,
) -> Schedule:
    """Each output is computed, and gets a dense buffer of its own."""
    graph = to_graph(inputs, outputs)
    ends = set(graph.outputs)
    merge_duplicates(graph, lambda node: node.output not in ends)
    _nest_concatenations(graph)
    if target.is_cpu:
        widen_groups(graph, target.width)
    elif options.fuse:
        delay_broadcasts(graph)
        join_siblings(graph)
    remove_dead(graph)
    lowered = lower(graph, target, options.fuse, options.pack)
    check_counts(map(estimate, lowered.counts))
    launches = []
    for step, nodes in chained(lowered, target) if options.fuse else lowered.steps:
        if sizes.same(step.store.buffer.size, 0) or any(
            sizes.same(axis.extent, 0) for axis in step.outer_axes
        ):
            continue
        *first, last = generate(step, target)
        loop = lowered.loops.get(step.store)
        launches += [Launch(kernel, nodes, 0, loop) for kernel in first]
        launches.append(Launch(last, nodes, step.flops * (loop.count if loop else 1), loop))
    external = {*lowered.inputs, *lowered.outputs}
    groups = [[o.buffer for n in run for o in launches[n].kernel.operands] for run in runs(launches)]
    slots = assign_slots(groups, external, reuse=not options.check_finite)
    return Schedule(symbols, lowered.inputs, lowered.outputs, launches, slots, lowered.counts)


def _nest_concatenations(graph: Graph) -> None:
    """Make [a, b, c] into [[a, b], c] where [a, b] exists, so that a growing list is never copied."""
    known: dict[tuple[object, ...], Node] = {}
    for node in graph.nodes:
        if node.op == "concat":
            parts = node.attrs["axis"], *node.inputs
            known[parts] = node
            if shorter := known.get(parts[:-1]):
                node.inputs = [shorter.output, node.inputs[-1]]
