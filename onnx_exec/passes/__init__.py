"""Rewrites of a graph of ONNX operators, shared by the runtime and the converter."""

from onnx_exec.ir.cleanup import merge_duplicates
from onnx_exec.ir.dtypes import PRECISIONS
from onnx_exec.ir.graph import Graph
from onnx_exec.passes import affine, constants, identities, padding, pooling, separable, softmax, transposes
from onnx_exec.passes.gradient import attach_forward_graphs
from onnx_exec.passes.integers import multiply_bytes
from onnx_exec.passes.precision import mark_storage
from onnx_exec.passes.rewriting import rewrite

# The rules that need no shapes. Finding fused kernels is left to the compiler.
STRUCTURAL_RULES = (
    constants.take_known_branch,
    *identities.RULES,
    *affine.RULES,
    padding.fold_pad,
    transposes.cancel_transposes,
    softmax.recover_log_softmax,
)


def prepare(graph: Graph, precision: str | None = None, byte_speed: float = 0) -> None:
    """What a session does to a graph before it runs it, in time linear in the graph's size."""
    attach_forward_graphs(graph)
    multiply_bytes(graph, byte_speed)
    rewrite(graph, constants.fold_in_memory, *STRUCTURAL_RULES, separable.separate_kernel, pooling.pool_first)
    merge_duplicates(graph)
    if precision:
        mark_storage(graph, PRECISIONS[precision])
