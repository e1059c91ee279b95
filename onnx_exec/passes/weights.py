"""Large constants with equal contents are stored once."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.cleanup import COMPARED_BYTES
from onnx_exec.ir.graph import Graph, Value


def constants_of(graph: Graph) -> list[tuple[Value, np.ndarray]]:
    """Each constant that a node of the graph or its subgraphs reads, once."""
    read = {value: None for inner in graph.walk() for node in inner.nodes for value in node.inputs if value}
    return [(value, value.const) for value in read if value.const is not None]


def merge_equal_weights(graph: Graph) -> bool:
    lookalikes: defaultdict[Hashable, list[tuple[Value, np.ndarray]]] = defaultdict(list)
    for value, array in constants_of(graph):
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
