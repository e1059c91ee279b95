"""Joins the groups of a convolution that are too narrow to fill a vector."""

import numpy as np

from onnx_exec.compiler.layout import operands
from onnx_exec.ir.graph import Graph, Value

# A layer with fewer groups costs little, and may be a filter whose channels must stay strictly apart.
LEAST_GROUPS = 8


def widen_groups(graph: Graph, width: int) -> None:
    """The joined weights are block-diagonal. The products with their zeros fill lanes that would idle."""
    for node in graph.nodes:
        if node.op != "conv" or (groups := node.attrs["group"]) < LEAST_GROUPS:
            continue
        weights = operands(node)[1].const
        if weights is None or not weights.size or weights.shape[1] == 1:
            continue
        filters, inputs, *kernel = weights.shape
        fitting = width // (filters // groups)
        if (joined := max((n for n in range(1, fitting + 1) if groups % n == 0), default=1)) > 1:
            parts = weights.reshape(groups // joined, joined, -1, inputs, *kernel)
            diagonal = np.zeros((*parts.shape[:3], joined, inputs, *kernel), weights.dtype)
            for n in range(joined):
                diagonal[:, n, :, n] = parts[:, n]
            node.inputs[1] = Value.constant(diagonal.reshape(filters, joined * inputs, *kernel))
            node.attrs["group"] = groups // joined
