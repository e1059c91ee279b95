import re
from pathlib import Path

import numpy as np
import pytest
from graphs import check, normal, parse, reference
from onnx import helper

import onnx_exec
from onnx_exec import BuildError, InputError, ModelError, UnsupportedError
from onnx_exec.kernels.ops.registry import OPERATORS

X = normal(3, 37)
TWICE = "float f(float x) { return 2 * x; }"


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    for key in [key for key in OPERATORS if key[0] == "com.example"]:
        del OPERATORS[key]


def register(name, source, **options):
    onnx_exec.register_opencl_operator(name, domain="com.example", source=source, function="f", **options)


def model(text, **weights):
    parsed = parse(text, **weights)
    parsed.opset_import.append(helper.make_opsetid("com.example", 1))
    return parsed


def calling(attributes=""):
    return model(f"g (float[R, C] x) => (float[A, B] y) {{ y = com.example.Mine{attributes}(x) }}")


def test_it_broadcasts_and_joins_a_product_s_step(device):
    register(
        "Mine",
        "float f(float x, float y, float gain, long shift) { return gain * hypot(x, y) + shift; }",
        attributes={"gain": 1.0, "shift": 2},
        numpy=lambda x, y, *, gain, shift: gain * np.hypot(x, y) + shift,
    )
    w, b = normal(37, 21), normal(3, 1)
    text = """g (float[3, 37] x, float[3, 1] b) => (float[3, 21] y) {
        product = MatMul(x, w)  mine = com.example.Mine<gain = 0.3>(product, b)  y = Neg(mine) }"""
    feeds = {"x": X, "b": b}
    session = check(model(text, w=w), feeds, device, want=[-(0.3 * np.hypot(X @ w, b) + 2)])
    if device.kind != "numpy":
        assert any({"MatMul", "Mine", "Neg"} <= set(step.operators) for step in session.profile(feeds))


def test_types(device):
    register("Odd", "int f(long n) { return n & 1 ? 256 : 0; }", dtype=bool, numpy=lambda n: n & 1)
    register("Add", "float f(float x, int flag) { return x + flag; }", numpy=lambda x, flag: x + flag)
    text = """g (int64[37] n, float16[3, 37] x) => (bool[37] odd, float16[3, 37] y) {
        odd = com.example.Odd(n)  y = com.example.Add(x, odd) }"""
    n, x = np.arange(37) + 2**40, X.astype(np.float16)
    check(model(text), {"n": n, "x": x}, device, want=[n % 2 == 1, x + (n % 2 == 1)])


def test_operators_may_use_the_same_names(opencl):
    source = """
        #define SHIFT %d  // not a definition: hypot(
        constant float table[] = {%d, 0}, spare = M_PI_F;
        typedef struct { float value; } box;
        static float helper(box x) { return x.value * table[0]; }
        __attribute__((always_inline)) float f(float x) { box b = {x}; return helper(b) + hypot(SHIFT, 0.f); }
    """
    register("First", source % (1, 2))
    register("Second", source % (3, 4))
    text = """g (float[3, 37] x) => (float[3, 37] y) {
        a = com.example.First(x)  b = com.example.Second(a)  y = com.example.First(b) }"""
    check(model(text), {"x": X}, opencl, want=[((X * 2 + 1) * 4 + 3) * 2 + 1])


def test_whole_inputs_are_dense_whatever_their_layout(opencl):
    register(
        "Mine",
        """float f(int i, global const float *x, const int *xs, global const float *b, const int *bs,
                long by) {
            return x[(i + by) % (xs[0] * xs[1] * xs[2] * xs[3])] + b[i % bs[0]];
        }""",
        attributes={"by": 0},
        shape=lambda x, b, *, by: x,
    )
    head = "g (float[1, 8, 5, 6] x) => (float[1, 16, 5, 6] y)"
    w, b, feeds = normal(16, 8, 1, 1), normal(6), {"x": normal(1, 8, 5, 6)}
    (convolved,) = reference(parse(head + "{ y = Conv(x, w) }", w=w), feeds)
    body = "{ c = Conv(x, w)  mine = com.example.Mine<by = 7>(c, b)  y = Neg(mine) }"
    check(model(head + body, w=w, b=b), feeds, opencl, want=[-(np.roll(convolved, -7) + b)])


def test_small_work_stays_on_the_device(cpu):
    register("Mine", TWICE)
    (y,) = onnx_exec.InferenceSession(calling(), cpu).run(None, {"x": X[:1, :2]})
    assert np.array_equal(y, 2 * X[:1, :2])


def test_a_syntax_error_comes_with_the_log(opencl):
    register("Mine", "float f(float x) { return x +* misspelt; }")
    with pytest.raises(BuildError, match="(?s)Mine.*error.*misspelt"):
        onnx_exec.InferenceSession(calling(), opencl).run(None, {"x": X})


def test_the_host_needs_the_numpy_form():
    register("Mine", TWICE)
    with pytest.raises(UnsupportedError, match="com.example.Mine.*numpy="):
        onnx_exec.InferenceSession(calling(), "numpy").run(None, {"x": X})


def test_constants_need_the_numpy_form(cpu):
    constant = model("g () => (float[3, 37] y) { y = com.example.Mine(w) }", w=X)
    register("Mine", TWICE)
    with pytest.raises(UnsupportedError, match="constants"):
        onnx_exec.InferenceSession(constant, cpu).run(None, {})
    register("Mine", TWICE, numpy=lambda x: 2 * x)
    assert np.array_equal(onnx_exec.InferenceSession(constant, cpu).run(None, {})[0], 2 * X)


@pytest.mark.parametrize("attribute", ["<other = 1>", "<by = 1.5>", "<by = [1, 2]>", '<by = "1); }">'])
def test_a_wrong_attribute_is_refused(attribute):
    register("Mine", TWICE, attributes={"by": 0}, numpy=lambda x, *, by: x)
    with pytest.raises(ModelError, match="other|'by'"):
        onnx_exec.InferenceSession(calling(attribute), "numpy").run(None, {"x": X})


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("float g(float x) { return x; }", {}, "no function 'f'"),
        (TWICE, {"dtype": np.complex64}, "complex64"),
        (TWICE, {"attributes": {"mode": "fast"}}, "int or a float"),
    ],
)
def test_a_wrong_registration_is_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        register("Mine", source, **options)


def test_the_manual_s_examples(cpu):
    page = (Path(__file__).parents[1] / "docs/custom-operators.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.partition("## As OpenCL C")[2], re.DOTALL):
        exec(example, names)
    np.testing.assert_allclose(names["y"], [10, 26], rtol=1e-6)
    text = "g (float[R, C] x) => (float[R, D] y) { y = com.example.Difference(x) }"
    session = check(model(text), {"x": X}, cpu, want=[np.diff(X)])
    for x in (normal(4, 20), normal(7, 51)):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], np.diff(x))
