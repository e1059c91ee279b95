"""When a plan is reused, and when another is made."""

import numpy as np
import pytest
from graphs import assert_same, normal, parse, reference

import onnx_exec
from onnx_exec.runtime import segment


def run_all(model, device, calls):
    session = onnx_exec.InferenceSession(model, device, small_work_on_host=False)
    for feeds in calls:
        feeds = {name: np.asarray(x) for name, x in feeds.items()}
        assert_same(session.run(None, feeds), reference(model, feeds))
        assert {step.engine for step in session.profile(feeds)} <= {"opencl"}
    return session


def test_a_changed_size_compiles_once_more_and_then_never(cpu, plans):
    model = parse(
        "g (float[B,N,8] x) => (float[?,?,?] y) { a = MatMul(x, w)  y = Softmax<axis=1>(a) }", w=normal(8, 8)
    )
    run_all(model, cpu, [{"x": normal(2, n, 8)} for n in (5, 5, 9, 2, 3, 16, 17, 300, 5)])
    assert len(plans) == 2


def test_sizes_that_changed_together_may_part(cpu, plans):
    model = parse("g (float[N,M] x) => (float[?,?] y) { y = Transpose(x) }")
    run_all(model, cpu, [{"x": normal(*shape)} for shape in [(3, 3), (4, 4), (4, 5), (7, 2), (6, 6)]])
    assert len(plans) == 3


@pytest.mark.parametrize(
    ("declared", "nodes", "values"),
    [
        ("int64[2] p", "a = Reshape(x, p)  y = Transpose(a)", [[4, 6], [3, 8], [12, 2], [0, -1], [4, 6]]),
        ("int64[1] p", "y = ReduceSum(x, p)", [[0], [1], [-1], [0]]),
        ("int64[1] p", "end = Add(p, p)  y = Slice(x, p, end)", [[1], [2], [3], [5], [6], [1]]),
        ("float[2] p", 'y = Resize(x, "", p)', np.float32([[1, 2], [1, 3], [2, 0.5], [1, 4]])),
        (
            "bool p",
            """y = If(p) <
                then_branch = a () => (float[?,?] b) { b = Neg(x) },
                else_branch = c () => (float[?,?] d) { d = Transpose(x) }
            >""",
            [True, False, True],
        ),
    ],
    ids=["shape", "axes", "computed_range", "scales", "branch"],
)
def test_the_same_shapes_with_other_values(cpu, declared, nodes, values):
    model = parse(f"g (float[6,4] x, {declared}) => (float[?,?] y) {{ {nodes} }}")
    run_all(model, cpu, [{"x": normal(6, 4), "p": p} for p in values])


def test_data_is_no_guard(cpu, plans):
    model = parse(
        "g (float[6] x, int64[2] at, float low) => (float[?] y) { a = Gather(x, at)  y = Clip(a, low) }"
    )
    run_all(model, cpu, [{"x": normal(6), "at": [n, -n], "low": np.float32(-n)} for n in range(4)])
    assert len(plans) == 1


def test_a_computed_size_of_one_broadcasts(cpu):
    model = parse(
        """g (float[N,3] x, float[5,3] other) => (float[?,?] y) {
            rest = Slice(x, zero, end, zero, four)  y = Add(rest, other)
        }""",
        zero=[0],
        four=[4],
        end=[2**31],
    )
    run_all(model, cpu, [{"x": normal(n, 3), "other": normal(5, 3)} for n in (2, 3, 4, 17, 19)])


@pytest.mark.parametrize("lengths", [(6, 7, 3, 2, 9), (6, 3, 7)])
def test_a_computed_size_may_reach_zero(cpu, lengths):
    model = parse(
        """g (float[N,4] x) => (float[?,?] rest, float[?,?] sums, float[?,?] product, float[?,?] joined) {
            rest = Slice(x, one, end)  sums = ReduceSum(rest, zero)
            turned = Transpose(rest)  product = MatMul(turned, rest)  joined = Concat<axis=0>(rest, x)
        }""",
        zero=[0],
        one=[1],
        end=[-2],
    )
    run_all(model, cpu, [{"x": normal(n, 4)} for n in lengths])


def test_attention_to_no_keys(cpu):
    model = parse("""g (float[5,4] q, float[N,4] v) => (y) {
        k = Transpose(v)  scores = MatMul(q, k)  weights = Softmax(scores)  y = MatMul(weights, v)
    }""")
    run_all(model, cpu, [{"q": normal(5, 4), "v": normal(0, 4)}])


def test_arithmetic_on_sizes_has_64_bits(cpu):
    model = parse(
        "g (int64[N] x) => (int64[?] y) { n = Shape(x)  large = Mul(n, factor)  y = Add(x, large) }",
        factor=[2**30 + 1],
    )
    run_all(model, cpu, [{"x": np.arange(n)} for n in (3, 4, 50)])


def test_plans_are_bounded_and_dropped_ones_come_back(cpu, plans, monkeypatch):
    monkeypatch.setattr(segment, "MAX_VARIANTS", 2)
    model = parse("g (float[2,3,4] x, int64[1] axes) => (float[?,?,?] y) { y = ReduceMax(x, axes) }")
    run_all(model, cpu, [{"x": normal(2, 3, 4), "axes": [axis]} for axis in (0, 1, 0, -1, 1, 0)])
    assert len(plans) == 4


def test_plans_share_one_copy_of_the_weights(cpu, plans):
    weights = normal(256, 256, scale=0.1)
    model = parse("g (float[N,256] x) => (float[?,?] y) { a = MatMul(x, w)  y = MatMul(a, w) }", w=weights)
    session = run_all(model, cpu, [{"x": normal(n, 256)} for n in (24, 25)])
    assert len(plans) == 2
    assert weights.nbytes <= session.device_bytes < 1.5 * weights.nbytes


def test_a_plan_for_changing_sizes_also_serves_small_ones(cpu, plans):
    model = parse("g (float[N] x) => (float[?] y) { y = Concat<axis=0>(x, x, x) }")
    session = onnx_exec.InferenceSession(model, cpu)
    for length in (100, 200, 50, 10):
        x = normal(length)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.tile(x, 3))
    assert len(plans) == 2
