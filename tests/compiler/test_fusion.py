"""Which operators share a step, as `profile` shows it."""

import numpy as np
import pytest
from graphs import check, normal, parse

IMAGE = {"x": normal(1, 16, 6, 5)}
FILTERS = normal(16, 16, 1, 1, scale=0.2)
RESIDUAL = parse(
    """g (float[1,16,6,5] x) => (float[?,?,?,?] y) {
        a = Conv(x, w)  b = Relu(a)  c = Conv(b, w)  d = Add(c, x)  y = Relu(d)
    }""",
    w=FILTERS,
)


def steps(model, feeds, device, **options):
    return [" ".join(step.operators) for step in check(model, feeds, device, **options).profile(feeds)]


def test_elementwise_work_joins_the_convolution_before_it(cpu):
    assert steps(RESIDUAL, IMAGE, cpu) == ["Conv Relu", "Conv Add Relu"]


def test_without_fusion_each_operator_is_a_step(cpu):
    assert steps(RESIDUAL, IMAGE, cpu, fuse=False) == ["Conv", "Relu", "Conv", "Add", "Relu"]


@pytest.mark.parametrize("fuse", [True, False])
def test_without_packing_the_kernels_differ_and_the_result_does_not(cpu, fuse):
    packed, plain = (check(RESIDUAL, IMAGE, cpu, fuse=fuse, pack=pack) for pack in (True, False))
    assert packed.profile(IMAGE)[0].source != plain.profile(IMAGE)[0].source


def test_flatten_between_a_convolution_and_a_gemm_copies_nothing(cpu):
    model = parse(
        "g (float[1,16,6,5] x) => (y) { a = Conv(x, w)  b = Flatten(a)  y = Gemm<transB=1>(b, v) }",
        w=FILTERS,
        v=normal(10, 480, scale=0.05),
    )
    assert steps(model, IMAGE, cpu) == ["Conv", "Gemm"]


def test_convolutions_write_straight_into_their_concatenation(cpu):
    model = parse(
        """g (float[1,16,6,5] x) => (float[?,?,?,?] y) {
            a = Conv(x, w)  b = Conv(x, v)  c = Relu(b)  y = Concat<axis=1>(a, c)
        }""",
        w=FILTERS,
        v=normal(7, 16, 1, 1),
    )
    assert steps(model, IMAGE, cpu) == ["Conv", "Conv Relu"]


def test_a_spelled_out_norm_is_one_step(cpu):
    model = parse(
        """g (float[5,37] x) => (float[?,?] y) {
            mean = ReduceMean(x, last)  centred = Sub(x, mean)  squares = Mul(centred, centred)
            variance = ReduceMean(squares, last)  deviation = Sqrt(variance)  y = Div(centred, deviation)
        }""",
        last=[-1],
    )
    assert steps(model, {"x": normal(5, 37)}, cpu) == ["ReduceMean Sub Mul ReduceMean Sqrt Div"]


def test_attention_is_one_step(cpu):
    model = parse("""g (float[2,9,4] q, float[2,4,9] k, float[2,9,4] v, float[9] mask) => (float[?,?,?] y) {
        a = MatMul(q, k)  b = Add(a, mask)  c = Softmax(b)  y = MatMul(c, v)
    }""")
    feeds = {"q": normal(2, 9, 4), "k": normal(2, 4, 9), "v": normal(2, 9, 4, seed=1), "mask": normal(9)}
    assert steps(model, feeds, cpu) == ["MatMul Add Softmax MatMul"]


def test_a_long_chain_of_shuffles_keeps_its_index_expressions_short(cpu):
    shuffles = "".join(
        f"a{n} = Reshape(x{n}, s{n % 3})  b{n} = Transpose<perm=[1,2,0]>(a{n})  x{n + 1} = Neg(b{n})  "
        for n in range(15)
    )
    model = parse(
        f"g (float[210] x0) => (float[?,?,?] x15) {{ {shuffles} }}",
        s0=[2, 15, 7],
        s1=[3, 7, 10],
        s2=[5, 3, 14],
    )
    feeds = {"x0": normal(210)}
    assert len(check(model, feeds, cpu).profile(feeds)[0].source) < 40_000


def test_float32_weights_are_not_rounded_for_a_float16_input(cpu):
    model = parse(
        "g (float16[3,40] x) => (float[?,?] y) { a = Cast<to=1>(x)  y = MatMul(a, w) }", w=normal(40, 20)
    )
    check(model, {"x": normal(3, 40, dtype=np.float16)}, cpu, rtol=1e-5)


def test_running_sums_are_not_stored_narrow(cpu):
    model = parse(
        """g (float[1,4096] x, int64[1,4096] at) => (float[?,?] y, float[?,?] z) {
            sums = CumSum(x, one)  y = MatMul(sums, w)
            bins = ScatterElements<axis=1, reduction="add">(x, at, x)  z = MatMul(bins, w)
        }""",
        one=1,
        w=np.eye(4096, 8, dtype=np.float32) + np.eye(4096, 8, -4088, np.float32),
    )
    feeds = {"x": np.ones((1, 4096), np.float32), "at": np.zeros((1, 4096), np.int64)}
    check(model, feeds, cpu, precision="fp16", rtol=2e-3)


def test_a_growing_concatenation_is_never_copied(cpu):
    model = parse(
        """g (float[1,16,6,5] x) => (y) {
            a = Conv(x, w)  b = Conv(a, w)  ab = Concat<axis=1>(a, b)
            c = Conv(ab, w2)  abc = Concat<axis=1>(a, b, c)  y = Conv(abc, w3)
        }""",
        w=FILTERS,
        w2=normal(16, 32, 1, 1, scale=0.2),
        w3=normal(16, 48, 1, 1, scale=0.2),
    )
    assert steps(model, IMAGE, cpu) == ["Conv"] * 4


def test_a_group_norm_between_convolutions_reads_whole_vectors(cpu):
    model = parse(
        """g (float[1,16,6,5] x) => (y) {
            a = Conv(x, w)  b = Reshape(a, groups)  c = InstanceNormalization(b, ones, ones)
            d = Reshape(c, image)  e = Relu(d)  y = Conv<pads=[1,1,1,1]>(e, v)
        }""",
        w=FILTERS,
        v=normal(2, 16, 3, 3, scale=0.1),
        groups=[1, 2, -1],
        image=[1, 16, 6, 5],
        ones=np.ones(2, np.float32),
    )
    details = [step.detail for step in check(model, IMAGE, cpu).profile(IMAGE)]
    assert "reduce 2 over 30x8" in details
    assert "elementwise 30x2x8" in details
