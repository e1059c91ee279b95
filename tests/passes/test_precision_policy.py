import numpy as np
import pytest
from graphs import normal, parse

from onnx_exec.converters.load import load_model
from onnx_exec.passes import prepare

WEIGHTS = {
    "w": normal(4, 4),
    "huge": normal(4, 4, scale=1e6),
    "lowest": np.float32(-3e38),
    "half": np.float32(0.5),
    "tiny": np.float32(1e-12),
}


@pytest.mark.parametrize(
    ("body", "marked"),
    [
        pytest.param(
            "a = MatMul(x, w) r = Relu(a) s = Add(r, x) t = Transpose(s) b = MatMul(t, w) y = Sigmoid(b)",
            "x a r s t",
            id="activations but not outputs",
        ),
        pytest.param(
            """q = MatMul(x, w) scores = MatMul(q, x) scaled = Mul(scores, half) m = Mul(mask, lowest)
            masked = Add(scaled, m) p = Softmax(masked) y = MatMul(p, x)""",
            "x q p",
            id="scores and masks",
        ),
        pytest.param(
            """a = MatMul(x, w) square = Mul(a, a) mean = ReduceMean(square) safe = Add(mean, tiny)
            root = Sqrt(safe) n = Div(a, root) y = MatMul(n, w)""",
            "x a n",
            id="statistics",
        ),
        pytest.param("p = Cast<to = 1>(ids) a = MatMul(p, w) y = Add(a, x)", "", id="positions"),
        pytest.param("a = MatMul(x, w) y = Sin(a)", "", id="angles"),
        pytest.param("e = Gather(w, ids) y = Add(e, x)", "e", id="embeddings"),
        pytest.param(
            "a = MatMul(x, w) t = Expand(w, ids) c = Concat<axis = 0>(t, a) y = Add(c, x)",
            "x a c",
            id="a class token joins the activations",
        ),
        pytest.param("a = MatMul(x, huge) y = Add(a, x)", "", id="weights that do not fit"),
        pytest.param("a = MatMul(x, w) y, s, z = DynamicQuantizeLinear(a)", "", id="quantisers"),
        pytest.param(
            "a = MatMul(x, w) n = ReduceSum<keepdims = 0>(a) y = Range(half, n, half)", "", id="lengths"
        ),
    ],
)
def test_marks(body, marked):
    text = f"g (float[4, 4] x, float[4] mask, int64[4] ids) => (y) {{ {body} }}"
    graph = load_model(parse(text, **WEIGHTS)).graph
    prepare(graph, "fp16")
    assert [value.name for value in (*graph.inputs, *graph.producers()) if value.storage] == marked.split()
