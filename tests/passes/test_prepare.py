import numpy as np
import pytest
from graphs import assert_same, normal, parse, reference

from onnx_exec.conversion.trial import Trial
from onnx_exec.converters.load import load_model
from onnx_exec.interpreter.folding import held_bytes
from onnx_exec.ir.verify import verify
from onnx_exec.passes import prepare
from onnx_exec.samples import sample_inputs

WEIGHTS = {
    "w": normal(4, 2, 3, 3),
    "matrix": normal(4, 4),
    "gamma": normal(4, seed=1),
    "beta": normal(4, seed=2),
    "mean": normal(4, seed=3),
    "variance": abs(normal(4, seed=4)),
    "per_channel": normal(4, 1, 1),
    "border": np.array([0, 0, 1, 2, 0, 0, 0, 1]),
    "one": np.float32(1),
    "last": np.array([-1]),
    "yes": np.array(True),
}
NORM = "BatchNormalization<epsilon = 0.1>(a, gamma, beta, mean, variance)"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"a = Conv<group = 2>(x, w, beta) y = {NORM}", "Conv"),
        (f"a = ConvTranspose<group = 2>(x, w) y = {NORM}", "ConvTranspose"),
        (f"a = Gemm<beta = 0.5, alpha = 2.0>(rows, matrix, beta) y = {NORM}", "Gemm"),
        (f"a = Gemm<transB = 1>(rows, matrix) y = {NORM}", "Gemm"),
        ("a = Conv<group = 2>(x, w) b = Div(a, per_channel) y = Sub(b, per_channel)", "Conv"),
        ("a = Conv<group = 2>(x, w) y = Sub(per_channel, a)", "Conv Sub"),
        ("a = Conv<group = 2>(x, w) y = Mul(a, gamma)", "Conv Mul"),
        (f"a = Conv<group = 2>(x, w) b = {NORM} y = Add(a, b)", "Conv BatchNormalization Add"),
        ("p = Pad(x, border) y = Conv<group = 2, pads = [1, 0, 1, 0]>(p, w)", "Conv"),
        ("p = Pad(x, border, one) y = Conv<group = 2>(p, w)", "Pad Conv"),
        ('p = Pad<mode = "edge">(x, border) y = Conv<group = 2>(p, w)', "Pad Conv"),
        ("t = Transpose<perm = [0, 2, 3, 1]>(x) u = Transpose<perm = [0, 3, 1, 2]>(t) y = Neg(u)", "Neg"),
        ("t = Transpose<perm = [0, 2, 3, 1]>(x) y = Transpose<perm = [0, 2, 3, 1]>(t)", "Transpose"),
        ("d = Dropout(x) i = Identity(d) m = Mul(one, i) e = Exp(one) y = Add(m, e)", "Add"),
        (
            """y = If(yes) <then_branch = t () => (a) { e = Exp(one) a = Add(x, e) },
                            else_branch = e () => (b) { b = Neg(x) }>""",
            "Add",
        ),
        (
            """m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) l = Log(s)
            y = Sub(d, l)""",
            "LogSoftmax",
        ),
    ],
)
def test_rewrites_keep_the_results(body, left):
    model = parse(f"g (float[1, 4, 6, 6] x, float[3, 4] rows) => (y) {{ {body} }}", **WEIGHTS)
    graph = load_model(model).graph
    feeds = sample_inputs(graph)
    prepare(graph)
    verify(graph)
    assert [node.op for node in graph.nodes] == left.split()
    assert_same(Trial(graph).run(feeds), reference(model, feeds))


def test_a_large_broadcast_stays_lazy():
    text = "g () => (y) { e = Expand(one, shape) y = Add(e, e) }"
    graph = load_model(parse(text, one=np.float32(1), shape=np.array([100_000, 100_000]))).graph
    prepare(graph)
    (add,) = graph.nodes
    assert held_bytes(add.inputs[0].const) == 4


def test_random_numbers_and_failing_nodes_are_not_folded():
    text = "g () => (y, z) { y = RandomUniformLike(c) z = Gather(c, far) }"
    graph = load_model(parse(text, c=normal(3), far=np.array(9))).graph
    prepare(graph)
    assert [node.op for node in graph.nodes] == ["RandomUniformLike", "Gather"]


def test_batch_norm_does_not_fold_into_a_gemm_whose_channels_are_not_last():
    text = f"g (float[2, 4, 4] x) => (y) {{ a = Gemm(x, matrix) y = {NORM} }}"
    graph, feeds = load_model(parse(text, 29, **WEIGHTS)).graph, {"x": normal(2, 4, 4)}
    prepare(graph)
    assert_same(Trial(graph).run(feeds), reference(parse(text.replace("Gemm", "MatMul"), **WEIGHTS), feeds))
