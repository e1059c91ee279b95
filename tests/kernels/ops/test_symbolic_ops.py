"""The operators that shape a tensor must not tie a plan to one length."""

import numpy as np
import pytest
from graphs import normal
from node_lists import assert_trace_holds, ints

SIZES = "shape = Shape(x) lengths = Shape<end=1>(x) length = Squeeze(lengths) "
CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "start": np.float32(0),
    "step": np.float32(2),
    "first": ints(0),
    "last": ints(-1),
    "lowest": ints(-(2**63)),
    "keep": ints(0, 2, -1),
    "border": ints(2, 0, 1, 0),
    "table": normal(512, 4),
    "row": normal(1, 4),
    "pair": normal(2),
}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Range(zero, length, one) z = Gather(table, y) w = Gather(x, y)",
        "y = Range(length, zero, last)",
        "limit = Cast<to=1>(length) y = Range(start, limit, step)",
        "y = Slice(table, first, lengths) z = Slice(x, last, lowest, first, last) w = Slice(x, first, last)",
        "y = Reshape(x, keep) z = Reshape(y, shape) w = Flatten<axis=2>(y)",
        "y = Expand(row, shape) z = ConstantOfShape(shape) w = Tile(row, shape) v = Concat<axis=0>(x, y)",
        'y = Pad(x, border) z = Pad<mode="reflect">(x, border) w = Pad<mode="edge">(x, border)',
        'pads = Concat<axis=0>(shape, shape) y = Pad(row, pads) z = Pad<mode="wrap">(row, pads)',
        "y = Trilu(x) z = Trilu(x, length) w = EyeLike(x) v = OneHot(first, length, pair)",
        "y, z = Split<num_outputs=2>(x)",
        "rest = Sub(lengths, one) parts = Concat<axis=0>(rest, rest) twice = Concat<axis=0>(x, x) "
        "cut = Slice(twice, first, last) both = Slice(cut, first, last) y, z = Split(both, parts)",
        "y = ReduceMean(x) z = ArgMax<select_last_index=1>(x) w = CumSum<exclusive=1>(x, zero)",
        "y = Softmax<axis=0>(x) z = LogSoftmax<axis=0>(x) w = Hardmax<axis=0>(x)",
        "at = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, at) z = ScatterElements<axis=1>(x, at, y) "
        "w = GatherND<batch_dims=1>(x, at)",
    ],
)
def test_a_trace_holds_for_another_length(nodes):
    assert_trace_holds(SIZES + nodes, normal(12, 4), axis=0, opset=19, **CONSTANTS)
