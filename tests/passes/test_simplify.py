import numpy as np
import pytest
from graphs import normal, parse
from rewrites import counted, simplified

NUMBERS = {"one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "half": 0.5, "root2": 2**0.5, "tiny": 1e-5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
WEIGHTS = {name: np.float32(number) for name, number in NUMBERS.items()}
WEIGHTS |= {"gamma": normal(6), "beta": normal(6, seed=1), "w": normal(6, 6), "last": np.array([-1])}

GELU = "d = Div(x, root2) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
TANH_GELU = """h = Mul(half, x) c = Pow(x, three) s = Mul(c, cubic) a = Add(x, s) m = Mul(a, slope)
    t = Tanh(m) g = Add(t, one) y = Mul(h, g)"""
HARD_SWISH = "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)"
SCALED = """p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, tiny) r = Sqrt(e) n = Div(d, r)
    s = Mul(n, gamma)"""


@pytest.mark.parametrize(
    ("body", "opset", "left"),
    [
        (GELU, 20, "Gelu"),
        (GELU, 19, "Div Erf Add Mul Mul"),
        (GELU.replace("root2", "two"), 20, "Div Erf Add Mul Mul"),
        (TANH_GELU, 20, "Gelu"),
        (HARD_SWISH, 14, "HardSwish"),
        (HARD_SWISH, 13, "HardSigmoid Mul"),
        (f"m = ReduceMean(x, last) d = Sub(x, m) {SCALED} y = Add(s, beta)", 18, "LayerNormalization"),
        (f"d = Neg(x) {SCALED} y = Add(s, beta)", 23, "Neg RMSNormalization Add"),
        (
            "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)",
            18,
            "Softmax",
        ),
        ("m = MatMul(x, w) y = Add(beta, m)", 18, "Gemm"),
        ("r = Relu(x) y = Clip(r, zero, six)", 18, "Clip"),
    ],
)
def test_fused_operators_are_recovered_where_the_opset_has_them(body, opset, left):
    model = parse(f"g (float[n, 6] x) => (float[n, 6] y) {{ {body} }}", opset, **WEIGHTS)
    assert simplified(model, {"x": normal(3, 6, scale=3)}) == counted(left)


@pytest.mark.parametrize(
    ("mask", "left"), [("1, 1, 5, 5", "Attention"), ("1, 1, 5, 1", "Transpose MatMul Div Add Softmax MatMul")]
)
def test_attention_is_recovered_if_its_mask_needs_no_wider_broadcasting(mask, left):
    text = f"""g (float[n, 2, 5, 4] q, float[n, 2, 5, 4] k, float[n, 2, 5, 4] v, float[{mask}] mask)
        => (float[n, 2, 5, 4] y) {{
        t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) d = Div(s, three) m = Add(d, mask)
        p = Softmax(m) y = MatMul(p, v) }}"""
    assert simplified(parse(text, 23, **WEIGHTS)) == counted(left)


def test_shape_arithmetic_folds_and_holds_for_other_sizes_and_empty_inputs():
    text = """g (float[n, t, 6] x) => (float[n, t, 2, 3] y) {
        s = Shape(x) lead = Slice(s, zero, two) width = Gather(s, two) part = Div(width, two)
        target = Concat<axis = 0>(lead, two, part) y = Reshape(x, target) }"""
    model = parse(text, zero=np.array([0]), two=np.array([2]))
    assert simplified(model, *({"x": normal(*lead, 6)} for lead in [(1, 4), (3, 2), (2, 0)])) == counted(
        "Reshape"
    )


def test_a_size_is_not_assumed_to_be_above_zero():
    text = "g (float[n] x) => (bool y) { s = Size(x) y = Greater(s, zero) }"
    assert simplified(parse(text, zero=np.array(0)), {"x": normal(0)}) == counted("Size Greater")


def test_integers_from_the_data_still_wrap():
    text = "g (int64[1] x) => (int64[1] y) { n = Neg(x) narrow = Cast<to = 6>(n) y = Cast<to = 7>(narrow) }"
    assert simplified(parse(text), {"x": np.array([2**40 + 1])}) == counted("Neg Cast Cast")


def test_a_reversing_slice_and_a_shifting_pad_are_not_idle():
    text = "g (float[4] x) => (float[4] y) { s = Slice(x, back, far, axis, back) y = Pad(s, shift) }"
    numbers = {"back": [-1], "far": [-9], "axis": [0], "shift": [1, -1]}
    assert simplified(parse(text, **numbers)) == counted("Slice Pad")


def test_subgraphs_are_simplified():
    text = """g (float[2, 3] x, int64 n) => (float[2, 3] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2, 3] v) => (bool d, float[2, 3] u) {
            d = Identity(c) s = Size(x) f = Cast<to = 1>(s) e = Sqrt(f) u = Mul(v, e) }> }"""
    assert simplified(parse(text), {"x": normal(2, 3), "n": np.array(2)}) == counted("Loop Mul Identity")


def test_large_results_and_shared_weights_are_not_folded():
    text = """g (float[100, 100] x) => (float[100, 100] y) {
        e = Expand(one, shape) t = Transpose(w) y = Sum(x, e, t, w) }"""
    model = parse(text, one=np.float32(2), shape=[100, 100], w=normal(100, 100))
    assert simplified(model) == counted("Expand Transpose Sum")


def test_equal_weights_merge_and_sliced_ones_are_stored_in_pieces():
    text = """g (float[100] x) => (float[100] y) {
        a = Gather(w, first) b = Gather(copy, second) y = Sum(x, a, b) }"""
    model = parse(text, w=normal(100, 100), copy=normal(100, 100), first=0, second=1)
    assert simplified(model) == counted("Sum")


def test_a_negative_size_wraps_round_in_an_unsigned_type():
    text = """g (float[n] x) => (int64[1] y) {
        s = Shape(x) d = Sub(s, nine) u = Cast<to = 12>(d) y = Cast<to = 7>(u) }"""
    assert simplified(parse(text, nine=[9]), {"x": normal(2)}) == counted("Shape Sub Cast Cast")
