"""Our own OpenCL functions, on vectors and on the scalars that are left over."""

import math

import numpy as np
import pytest
from graphs import check, parse

import onnx_exec

SPECIAL = [np.nan, np.inf, -np.inf, 0, -0.0, 3e38, -3e38, 88.72, 88.73, 1e-30, -1e-30]


def test_exp_erf_and_tanh_against_float64(opencl):
    near_zero = np.geomspace(1e-12, 1, 5000)
    x = np.float32(
        [*SPECIAL, *np.linspace(-100, 100, 20001), *np.linspace(-10, 10, 50000), *near_zero, *SPECIAL]
    )
    model = parse(
        "g (float[N] x) => (float[N] a, float[N] b, float[N] c) { a = Exp(x)  b = Erf(x)  c = Tanh(x) }"
    )
    wide = x.astype(np.float64)
    with np.errstate(over="ignore"):
        want = np.float32([np.exp(wide), np.vectorize(math.erf)(wide), np.tanh(wide)])
    # Results below 2^-125 may become zero.
    session = check(model, {"x": x}, opencl, want, rtol=4e-7, atol=2.0**-124)
    if opencl.kind == "cpu":
        for got, exact in zip(session.run(["b", "c"], {"x": x}), want[1:]):
            assert np.nanmax(abs(got)) == 1
            assert abs(got - exact)[abs(exact) > 0.99].max() <= 2.0**-24


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gelu(x)",
        "a = Div(x, root)  e = Erf(a)  b = Add(e, one)  c = Mul(x, b)  y = Mul(c, half)",
        "a = Div(x, root)  e = Erf(a)  b = Add(one, e)  c = Mul(half, b)  y = Mul(x, c)",
    ],
)
def test_gelu_is_one_function_on_a_cpu(cpu, nodes):
    x = np.float32([np.nan, np.inf, 3e38, -3e38, *np.linspace(-12, 12, 50001)])
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = parse(f"g (float[N] x) => (float[N] y) {{ {nodes} }}", opset=20, **constants)
    want = np.float32([value / 2 * math.erfc(-value / 2**0.5) for value in x.tolist()])
    session = check(model, {"x": x}, cpu, [want], rtol=2e-7, atol=2.5e-7)
    assert "gelu_float" in session.profile({"x": x})[0].source


def test_sigmoid_against_float64(opencl):
    x = np.float32([*SPECIAL, *np.linspace(-80, 80, 50001)])
    with np.errstate(over="ignore"):
        want = np.float32(1 / (1 + np.exp(-x.astype(np.float64))))
    model = parse("g (float[N] x) => (float[N] y) { y = Sigmoid(x) }")
    check(model, {"x": x}, opencl, [want], rtol=2e-6, atol=2.0**-124)


def agree_with_numpy(operators, a, b, device):
    """Each operator on `a` and `b`, against the NumPy device."""
    nodes = "  ".join(f"y{n} = {operator}" for n, operator in enumerate(operators))
    kind = {"float32": "float", "float64": "double"}.get(a.dtype.name, a.dtype.name)
    outputs = ", ".join(f"y{n}" for n in range(len(operators)))
    model, feeds = parse(f"g ({kind}[N] a, {kind}[N] b) => ({outputs}) {{ {nodes} }}"), {"a": a, "b": b}
    check(model, feeds, device, onnx_exec.InferenceSession(model, "numpy").run(None, feeds), atol=0)


def all_pairs(values, dtype):
    return (part.ravel() for part in np.meshgrid(*[np.array(values, dtype)] * 2))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integers_wrap_and_never_trap(cpu, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = all_pairs([low, low + 1, -1 if low else 5, -7 if low else 9, 0, 1, 2, 3, high], dtype)
    names = ["Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod=1>", "Max", "Less", "BitwiseXor"]
    agree_with_numpy(
        [*(f"{name}(a, b)" for name in names), "Abs(a)", "Sign(a)", "Where(y7, a, b)"], a, b, cpu
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_nan_and_infinities_pass_through(cpu, dtype):
    a, b = all_pairs([np.nan, np.inf, -np.inf, 0, -2.5, 1, 6e4], dtype)
    binary = [f"{name}(a, b)" for name in ("Max", "Min", "Div", "Equal", "Mod<fmod=1>")]
    unary = [f"{name}(a)" for name in ("Relu", "Sigmoid", "Sign", "IsNaN", "IsInf", "Round", "Cast<to=9>")]
    agree_with_numpy([*binary, *unary, "ReduceMax(a)", "ReduceMin(b)", "ArgMax(y2)"], a, b, cpu)
