import numpy as np
import pytest
from graphs import normal, parse
from rewrites import counted, operators, simplified

import onnx_exec

LAST, FIRST = "Transpose<perm = [0, 2, 3, 1]>", "Transpose<perm = [0, 3, 1, 2]>"
WEIGHTS = {
    "channels": normal(4),
    "plane": normal(6, 1),
    "scales": abs(normal(4)) / 9 + 0.01,
    "zeros": np.zeros(4, np.int8),
    "border": [0, 1, 0, 2, 0, 0, 3, 1],
    "one": [1],
    "three": [3],
    "last": [-1],
    "space": [1, 2],
    "repeats": [1, 2, 1, 3],
    "zoom": np.float32([1, 2, 1.5, 1]),
}


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("r = Relu(a) b = Add(r, a)", 18),
        ("m = Mul(a, channels) b = Sub(plane, m)", 18),
        ("b = PRelu(a, channels)", 18),
        ("b = Pad(a, border)", 18),
        ("b = Pad(a, space, , last)", 18),
        ("b = Pad<pads = [0, 1, 0, 2, 0, 0, 3, 1]>(a)", 10),
        ("p, q = Split<axis = -1, num_outputs = 2>(a) b = Concat<axis = 1>(q, p)", 18),
        ("b = Slice(a, one, three, last)", 18),
        ("b = Slice<starts = [0, 1], ends = [9, 3]>(a)", 9),
        ("m = ReduceMean(a, space) b = Mul(a, m)", 18),
        ("b = ReduceMax<axes = [-1]>(a)", 13),
        ("b = ReduceSum(a, one)", 13),
        ("i = ArgMax<axis = 3>(a) b = Cast<to = 1>(i)", 18),
        ('b = Resize<mode = "linear">(a, , zoom)', 18),
        ("b = Tile(a, repeats)", 18),
        ("b = Softmax(a)", 18),
        (
            "q = QuantizeLinear<axis = 3>(a, scales, zeros) b = DequantizeLinear<axis = -1>(q, scales)",
            18,
        ),
    ],
)
def test_transposes_cancel_across(body, opset):
    text = f"g (float[2, 4, 5, 6] x) => (float[?, ?, ?, ?] y) {{ a = {LAST}(x) {body} y = {FIRST}(b) }}"
    assert "Transpose" not in simplified(parse(text, opset, **WEIGHTS))


@pytest.mark.parametrize(("axes", "transposes"), [([1, 2], 0), ([1], 1), ([3], 0)])
def test_a_reduction_that_drops_axes_takes_a_transpose_only_if_their_order_changes(axes, transposes):
    rest = ", ".join("?" * (4 - len(axes)))
    text = f"""g (float[2, 4, 5, 6] x) => (float[{rest}] y) {{
        a = {LAST}(x) y = ReduceSum<keepdims = 0>(a, axes) }}"""
    assert simplified(parse(text, axes=axes))["Transpose"] == transposes


def test_a_variable_of_lower_rank_turns_too():
    text = f"""g (float[2, 4, 5, 6] x, float[4] z) => (float[2, 4, 5, 6] y) {{
        a = {LAST}(x) b = Mul(a, z) y = {FIRST}(b) }}"""
    assert simplified(parse(text)) == counted("Reshape Mul")


def test_nothing_moves_if_that_takes_more_transposes():
    text = f"""g (float[2, 4, 5, 6] x) => (float[2, 5, 6, 4] y, float[2, 5, 6, 4] z) {{
        a = {LAST}(x) y = Relu(a) z = Neg(a) }}"""
    assert simplified(parse(text)) == counted("Transpose Relu Neg")


def test_interpolation_does_not_leave_nchw():
    text = f"""g (float[2, 5, 6, 4] x) => (float[2, 10, 12, 4] y) {{
        a = {FIRST}(x) b = Resize<mode = "linear">(a, , zoom) y = {LAST}(b) }}"""
    assert simplified(parse(text, zoom=np.float32([1, 1, 2, 2]))) == counted("Transpose Resize Transpose")


def test_an_old_softmax_keeps_its_axis_order():
    text = f"""g (float[2, 4, 5, 6] x) => (float[2, 4, 5, 6] y) {{
        a = {LAST}(x) b = Softmax<axis = 2>(a) y = {FIRST}(b) }}"""
    assert simplified(parse(text, 11)) == counted("Transpose Softmax Transpose")


@pytest.mark.parametrize(("product", "shape"), [("Gemm<transB = 1>", (7, 120)), ("MatMul", (120, 7))])
def test_weights_are_reordered_in_place_of_the_data(product, shape):
    text = (
        f"g (float[n, 4, 5, 6] x) => (float[n, 7] y) {{ a = {LAST}(x) f = Flatten(a) y = {product}(f, w) }}"
    )
    assert "Transpose" not in simplified(parse(text, w=normal(*shape)))


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_keep_their_results_and_gain_no_transposes(seed):
    random, lines = np.random.default_rng(seed), []
    for n in range(1, 15):
        a, b = (f"v{random.integers(max(n - 3, 0), n)}" for _ in range(2))
        forms = [f"{LAST}({a})", f"{FIRST}({a})"] * 2 + [f"Sub({a}, {b})", f"Mul({a}, row)", f"Softmax({a})"]
        lines.append(f"v{n} = {random.choice([*forms, f'CumSum({a}, axis)'])}")
    kind = "float[3, 3, 3, 3]"
    text = f"g ({kind} v0) => ({kind} v14, {kind} v9) {{ {' '.join(lines)} }}"
    assert simplified(parse(text, row=normal(3), axis=1))["Transpose"] <= text.count("Transpose")


def test_transposes_round_a_pooled_gate_leave_no_reshapes():
    text = f"""g (float[2, 4, 5, 6] x) => (float[2, 4, 5, 6] y) {{
        pooled = GlobalAveragePool(x)  p = {LAST}(pooled)  gate = Sigmoid(p)
        a = {LAST}(x)  b = Mul(a, gate)  y = {FIRST}(b) }}"""
    assert simplified(parse(text)) == counted("GlobalAveragePool Sigmoid Mul")


def test_an_axis_given_as_a_scalar():
    text = f"""g (float[2, 4, 5, 6] x) => (float[2, 1, 5, 6] y) {{
        a = {LAST}(x) b = ReduceSum(a, c) y = {FIRST}(b) }}"""
    assert operators(onnx_exec.convert(parse(text, c=3)).graph) == counted("ReduceSum")
