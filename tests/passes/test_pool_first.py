import pytest
from graphs import assert_same, normal, parse, reference

import onnx_exec

HALVE = "kernel_shape=[2,2], strides=[2,2]"


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        (f"a = Conv(x, w, bias)  y = AveragePool<{HALVE}>(a)", "AveragePool"),
        ("a = Conv(x, w)  y = AveragePool<kernel_shape=[3,2], strides=[1,3]>(a)", "AveragePool"),
        (f"a = Conv(x, w, bias)  y = AveragePool<{HALVE}, pads=[1,1,1,1], count_include_pad=1>(a)", "Conv"),
        (f'a = Conv(x, w, bias)  y = AveragePool<{HALVE}, auto_pad="SAME_UPPER">(a)', "Conv"),
        (f"a = Conv<pads=[1,1,0,0]>(x, w, bias)  y = AveragePool<{HALVE}>(a)", "Conv"),
        (f"a = Conv<strides=[2,1]>(x, w, bias)  y = AveragePool<{HALVE}>(a)", "Conv"),
        (f"a = Conv(x, wide, bias)  y = AveragePool<{HALVE}>(a)", "Conv"),
        (f"a = Conv(x, w, bias)  y = MaxPool<{HALVE}>(a)", "Conv"),
        (f"a = Conv(x, w)  b = AveragePool<{HALVE}>(a)  c = GlobalMaxPool(a)  y = Add(b, c)", "Conv"),
    ],
)
def test_only_a_plain_average_moves_before_a_pointwise_convolution(nodes, first):
    weights = {"w": normal(4, 6, 1, 1), "wide": normal(4, 6, 1, 2), "bias": normal(4)}
    model = parse(f"g (float[2,6,9,8] x) => (y) {{ {nodes} }}", **weights)
    session, feeds = onnx_exec.InferenceSession(model, "numpy"), {"x": normal(2, 6, 9, 8)}
    assert session.profile(feeds)[0].operators == (first,)
    assert_same(session.run(None, feeds), reference(model, feeds))
