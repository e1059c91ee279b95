"""The operators of neural networks must not tie a plan to one length or image size."""

import numpy as np
import pytest
from graphs import normal
from node_lists import assert_trace_holds, floats, ints

CONSTANTS = {
    "w": normal(4, 4, 3, 3),
    "vector": np.ones(4, np.float32),
    "whole": floats(1, 1, 2, 2),
    "fraction": floats(1, 1, 1.5, 0.5),
    "growth": ints(0, 0, 3, 1),
    "fixed": ints(1, 4, 9, 9),
}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Conv<pads=[1, 1, 1, 1], strides=[2, 1]>(x, w)",
        'y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)',
        "y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)",
        'y = ConvTranspose<auto_pad="SAME_LOWER">(x, w)',
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
        "y, z = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, storage_order=1>(x)",
        "y = GlobalAveragePool(x) z = LRN<size=3>(x) u = GroupNormalization<num_groups=2>(x, vector, vector)",
        "y = InstanceNormalization(x, vector, vector) z = LayerNormalization(x, vector)",
        'y = Resize(x, "", whole) z = Resize<mode="cubic">(x, "", fraction) u = Resize(x, "", "", fixed)',
        'shape = Shape(x) sizes = Add(shape, growth) y = Resize<mode="linear">(x, "", "", sizes)',
        'y = Einsum<equation="bhqd,bhkd->bhqk">(x, x) z, k, v = Attention<is_causal=1>(x, x, x, "", x, x)',
        "q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)",
    ],
)
def test_a_trace_holds_for_another_height(nodes):
    assert_trace_holds(nodes, normal(1, 4, 13, 4), axis=2, opset=23, **CONSTANTS)
