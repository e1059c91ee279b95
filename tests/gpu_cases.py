"""Small graphs for the GPU templates, at sizes that fill no tile, and the devices to run them on."""

import functools
from typing import NamedTuple

import numpy as np
from graphs import normal, parse, reference
from template_cases import weights

import onnx_exec
from onnx_exec.kernels.opencl.target import Target
from onnx_exec.runtime.opencl import OpenCLDevice

EMULATED = frozenset({"mma", "emulated"})
TARGETS = {
    "portable": Target(256, 6, 4),
    "small": Target(64, 2, 4, local_bytes=1 << 13),
    "ampere": Target(256, 6, 4, local_bytes=48 << 10, features=EMULATED),
    "hopper": Target(256, 1, 4, local_bytes=128 << 10, features=EMULATED | {"wgmma"}),
    "chains": Target(256, 6, 4, local_bytes=128 << 10, features=EMULATED | {"wgmma", "chains"}),
}
# The error allowed, as a share of the largest result.
TOLERANCES = {None: 2e-5, "fp16": 3e-3, "bf16": 3e-2}


class Case(NamedTuple):
    # The shape of x, in which N changes from call to call.
    shape: tuple
    nodes: str
    weights: dict


CASES = {
    "gemm": Case(
        ("N", 13),
        "a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, v)  y = Add(c, bias)",
        {"w": weights(264, 13).T, "v": weights(37, 264).T, "bias": normal(37)},
    ),
    "conv": Case(
        (2, 3, "N", 9),
        "a = Conv<pads=[1,1,1,1]>(x, w)  b = Conv<pads=[1,0,1,1], strides=[2,1]>(a, v, bias)  "
        "c = Conv(b, u)  y = Add(b, c)",
        {
            "w": weights(24, 3, 3, 3),
            "v": weights(40, 24, 3, 2),
            "bias": normal(40),
            "u": weights(40, 40, 1, 1),
        },
    ),
    "same": Case(
        ("N", 8, 6, 7),
        "a = Conv(x, w)  b = Conv<pads=[1,0,2,3], dilations=[1,2]>(a, v)  y = Conv(b, u)",
        {"w": weights(128, 8, 1, 1), "v": weights(24, 128, 3, 2), "u": weights(8, 24, 1, 1)},
    ),
    "grouped": Case((1, 16, "N"), "y = Conv<group=2, pads=[1,1]>(x, w)", {"w": weights(12, 8, 3)}),
    "gemm_of_inputs": Case(
        (2, "N", 5), "a = Transpose<perm=[0,2,1]>(x)  b = MatMul(x, a)  y = MatMul(b, x)", {}
    ),
    "excite": Case(
        (2, 8, "N", 5),
        "a = Conv(x, w)  b = Conv<group=24, pads=[1,1,1,1]>(a, v)  c = GlobalAveragePool(b)  d = Sigmoid(c)  "
        "e = Mul(b, d)  f = Conv(e, u)  y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(f)",
        {"w": weights(24, 8, 1, 1), "v": weights(24, 1, 3, 3), "u": weights(6, 24, 1, 1)},
    ),
    "block": Case(
        ("N", 16, 13, 6),
        "a = Conv(x, w, bias)  b = Relu(a)  c = Conv<group=40, pads=[1,0,2,1], strides=[2,1]>(b, v)  "
        "y = Conv(c, u)",
        {
            "w": weights(40, 16, 1, 1),
            "bias": normal(40),
            "v": weights(40, 1, 3, 3),
            "u": weights(8, 40, 1, 1),
        },
    ),
    "stem": Case(
        ("N", 3, 21, 18),
        "a = Conv<pads=[2,2,2,2], strides=[2,2]>(x, w)  b = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)  "
        "y = Conv(b, u)",
        {"w": weights(16, 3, 5, 5), "u": weights(8, 16, 1, 1)},
    ),
    "norm": Case(
        ("N", 48),
        "a = LayerNormalization(x, scale)  b = Transpose(a)  c = Softmax(b)  y = Erf(c)",
        {"scale": normal(48)},
    ),
    "normed": Case(
        (1, "N", 96),
        "a = LayerNormalization(x, scale, bias)  b = MatMul(a, w)  c = Relu(b)  d = MatMul(c, v)  "
        "y = Add(d, a)",
        {"scale": normal(96), "bias": normal(96, seed=1), "w": weights(40, 96).T, "v": weights(96, 40).T},
    ),
    "long_rows": Case((2, "N", 1201), "a = ReduceMean(x, axes)  y = Sub(x, a)", {"axes": [1, 2]}),
    "attention": Case(
        (2, "N", 40),
        "k = Transpose<perm=[0,2,1]>(x)  a = MatMul(x, k)  b = Mul(a, scale)  "
        "c = Softmax(b)  y = MatMul(c, x)",
        {"scale": np.float32(0.03)},
    ),
    "heads": Case(
        (1, "N", 16),
        "a = MatMul(x, wq)  b = Add(a, bias)  c = Reshape(b, split)  d = Transpose<perm=[0,2,1,3]>(c)  "
        "q = Mul(d, scale)  e = MatMul(x, wk)  f = Reshape(e, split)  k = Transpose<perm=[0,2,3,1]>(f)  "
        "g = MatMul(x, wv)  h = Add(g, bias)  i = Reshape(h, split)  v = Transpose<perm=[0,2,1,3]>(i)  "
        "j = ReduceMean<keepdims=0>(x, last)  l = MatMul(q, k)  m = Add(l, j)  p = Softmax(m)  "
        "y = MatMul(p, v)",
        {
            **{name: normal(16, 80, seed=n) / 4 for n, name in enumerate(["wq", "wk", "wv"])},
            "bias": normal(80),
            "scale": np.float32(0.2),
            "split": [1, -1, 2, 40],
            "last": [2],
        },
    ),
    "activations": Case(
        ("N", 16),
        "a = MatMul(x, w)  b = Mul(a, root)  c = Erf(b)  d = Add(c, one)  e = Mul(a, d)  f = Mul(e, half)  "
        "g = MatMul(f, w)  h = Sigmoid(g)  i = Mul(g, h)  y = MatMul(i, w)",
        {
            "w": normal(16, 16) / 2,
            "root": np.float32(0.5**0.5),
            "one": np.float32(1),
            "half": np.float32(0.5),
        },
    ),
}


@functools.cache
def gpu_like(handle, name):
    return OpenCLDevice(handle, name, "gpu", TARGETS[name])


def check_case(case, device, precision, lengths):
    """Returns the kernels' labels. The first length is compiled as a number, and the second as a symbol."""
    model = parse(f"g (float[{','.join(map(str, case.shape))}] x) => (y) {{ {case.nodes} }}", **case.weights)
    session = onnx_exec.InferenceSession(model, device, precision, small_work_on_host=False)
    for length in lengths:
        feeds = {"x": normal(*(length if size == "N" else size for size in case.shape))}
        (got,), (want,) = session.run(None, feeds), reference(model, feeds)
        np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCES[precision] * abs(want).max())
    steps = session.profile(feeds)
    assert {step.engine for step in steps} == {"opencl"}
    return " | ".join(step.detail for step in steps)
