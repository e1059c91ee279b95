"""The converter's simplification: the list of passes, run until none finds anything."""

from collections.abc import Callable

from onnx_exec.interpreter.infer import infer
from onnx_exec.ir.cleanup import merge_duplicates
from onnx_exec.ir.graph import Graph
from onnx_exec.passes import STRUCTURAL_RULES, attention, constants, fusions, norms, softmax, transposes
from onnx_exec.passes.layout import push_transposes
from onnx_exec.passes.rewriting import Rule, rewrite
from onnx_exec.passes.shape_folding import fold_shapes
from onnx_exec.passes.weights import fold_sliced_weights, merge_equal_weights

# A pass says whether it changed the graph.
Pass = Callable[[Graph], bool]
MAX_ROUNDS = 24


def _sweep(*rules: Rule) -> Pass:
    return lambda graph: rewrite(graph, *rules)


def _merge_duplicates(graph: Graph) -> bool:
    before = list(graph.all_nodes())
    merge_duplicates(graph)
    return list(graph.all_nodes()) != before


def _push_transposes(graph: Graph) -> bool:
    """Inference notes the ranks that pushing needs. It is slow, and values keep what it noted before."""
    nodes = list(graph.all_nodes())
    lacks_ranks = any(value.shape is None for node in nodes for value in node.writes())
    if lacks_ranks and any(node.op == "Transpose" for node in nodes):
        infer(graph)
    return push_transposes(graph)


PASSES: dict[str, Pass] = {
    "merge equal weights": merge_equal_weights,
    "merge duplicate nodes": _merge_duplicates,
    "fold constants, identities, BatchNorm and Pad": _sweep(constants.fold_in_file, *STRUCTURAL_RULES),
    "fold sliced weights": fold_sliced_weights,
    # First, since folding shapes turns a Transpose of [N, C, 1, 1] into a Reshape, which no longer cancels.
    "push transposes together": _push_transposes,
    "fold shapes": fold_shapes,
    "absorb transposes into weights": _sweep(transposes.reorder_weights, transposes.transpose_within_gemm),
    "recover fused operators": _sweep(*fusions.RULES, *norms.RULES, softmax.recover_softmax),
    "recover attention": _sweep(attention.recover_attention),
}


def simplify(graph: Graph) -> None:
    for _ in range(MAX_ROUNDS):
        changes = [run(graph) for run in PASSES.values()]
        if not any(changes):
            break
