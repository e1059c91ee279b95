import numpy as np
import pytest
from graphs import normal, parse

from onnx_exec.converters.load import load_model
from onnx_exec.interpreter.infer import infer


def inferred(inputs, body, **weights):
    graph = load_model(parse(f"g ({inputs}) => (y) {{ {body} }}", **weights)).graph
    infer(graph)
    return graph.outputs[0].dtype, graph.outputs[0].shape


@pytest.mark.parametrize(
    ("inputs", "body", "dtype", "shape"),
    [
        ("float[n, 3, h, 8] x", "y = Conv(x, w)", "float32", ("n", 4, None, 6)),
        ("float[n, 6] x", "s = Shape(x) f = Flatten<axis = 0>(x) y = Reshape(f, s)", "float32", ("n", 6)),
        ("float[n, 1] x, float[m, 5] z", "y = Less(x, z)", "bool", (None, 5)),
        ("float[n, 4] x", "i = NonZero(x) y = Transpose(i)", "int64", (None, None)),
        ("float[n, 4] x", "r = RandomNormalLike(x) y = Relu(r)", "float32", ("n", 4)),
        ("float[n, 4] x, int64[1] k", "s = Concat<axis = 0>(k, two) y = Reshape(x, s)", "float32", (None, 2)),
        ("float[n, 1] x", "s = Squeeze(x) y = Neg(s)", "float32", None),
        ("float[n] x, int64[r] s", "z = Reshape(x, s) y = Shape(z)", "int64", (None,)),
    ],
)
def test_types_and_shapes(inputs, body, dtype, shape):
    assert inferred(inputs, body, w=normal(4, 3, 3, 3), two=np.array([2])) == (dtype, shape)


def test_branches_give_what_they_have_in_common():
    body = """y = If(c) <then_branch = t () => (a) { a = Neg(x) },
                         else_branch = e () => (b) { b = Concat<axis = 1>(x, x) }>"""
    assert inferred("float[n, 2] x, bool c", body) == ("float32", ("n", None))


@pytest.mark.parametrize(
    ("opset", "x", "shape"), [(13, "x", (None, None)), (29, "x", None), (29, "z", (None,) * 3)]
)
def test_a_gemm_gives_a_matrix_only_before_opset_29(opset, x, shape):
    text = f"g (float[] x, float[n, m, 3] z, float[k, 4] c) => (y) {{ y = Gemm({x}, w, c) }}"
    graph = load_model(parse(text, opset, w=normal(3, 4))).graph
    infer(graph)
    assert graph.outputs[0].shape == shape
