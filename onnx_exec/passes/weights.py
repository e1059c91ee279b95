"""Large constants are stored once, and in the form that nodes read them."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from onnx_exec.interpreter.folding import Allowance
from onnx_exec.ir import dtypes
from onnx_exec.ir.cleanup import COMPARED_BYTES
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.passes.constants import SPARE_BYTES, evaluate


def merge_equal_weights(graph: Graph) -> bool:
    lookalikes: defaultdict[Hashable, list[tuple[Value, np.ndarray]]] = defaultdict(list)
    for value, array in graph.constants().items():
        if array.nbytes > COMPARED_BYTES and array.dtype != dtypes.STRING:
            # A sample of the elements tells most weights apart without reading them.
            sample = array.flat[:: array.size // 64 + 1]
            lookalikes[array.dtype, array.shape, sample.tobytes()].append((value, array))
    merged = {}
    for group in lookalikes.values():
        firsts: dict[bytes, Value] = {}
        for value, array in group if len(group) > 1 else ():
            if (first := firsts.setdefault(hashlib.sha256(array.tobytes()).digest(), value)) is not value:
                merged[value] = first
    graph.substitute(merged)
    return bool(merged)


def fold_sliced_weights(graph: Graph) -> bool:
    """Weights that are only ever cut into pieces are stored as the pieces, if those are no larger."""
    readers: defaultdict[Value | None, list[Node]] = defaultdict(list)
    for node in graph.all_nodes():
        for value in node.inputs:
            readers[value].append(node)
    pieces, allowance = {}, Allowance(graph)
    for value, array in graph.constants().items():
        if array.nbytes > SPARE_BYTES and all(node.op in ("Slice", "Gather") for node in readers[value]):
            results = {node.output: evaluate(node, allowance, array.nbytes) for node in readers[value]}
            known = {output: result[0] for output, result in results.items() if result}
            if len(known) == len(results) and sum(piece.nbytes for piece in known.values()) <= array.nbytes:
                pieces.update({output: Value.constant(piece, output.name) for output, piece in known.items()})
    graph.substitute(pieces)
    return bool(pieces)
