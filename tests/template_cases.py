"""One small graph for each CPU template, at sizes that fill no vector, block or panel."""

from typing import NamedTuple

import numpy as np
from graphs import assert_same, normal, parse, reference

import onnx_exec


class Case(NamedTuple):
    # What the label of one of its kernels holds.
    template: str
    # The shape of x, in which N changes from call to call.
    shape: tuple
    nodes: str
    weights: dict


def weights(*shape):
    return normal(*shape, scale=np.prod(shape[1:]) ** -0.5)


CASES = {
    "elementwise": Case(
        "elementwise",
        (3, "N", 19),
        "a = Pad(x, pads)  b = Transpose<perm=[2,0,1]>(a)  c = Gather(b, at)  y = Relu(c)",
        {"pads": [0, 1, 2, 0, 0, 1], "at": [20, -1, 3]},
    ),
    "transpose": Case("transpose", (2, 19, "N", 15), "a = Tanh(x)  y = Transpose<perm=[0,2,3,1]>(a)", {}),
    "interleave": Case("interleave", (2, 3, "N", 7), "a = Abs(x)  y = Transpose<perm=[0,2,3,1]>(a)", {}),
    "along_rows": Case("reduce", (3, "N", 7), "a = Flatten(x)  y = Softmax(a)", {}),
    "across_rows": Case("reduce", ("N", 21), "y = ReduceMax(x, axes)", {"axes": [0]}),
    "two_stages": Case("reduce", ("N", 6007), "y = ReduceMean(x)", {}),
    "scan": Case("serial", ("N", 37), "y = CumSum(x, axis)", {"axis": 0}),
    "gemm": Case("gemm", ("N", 13), "a = MatMul(x, w)  y = Relu(a)", {"w": weights(13, 37)}),
    "gemm_in_uneven_blocks": Case("gemm", ("N", 67), "y = MatMul(x, w)", {"w": weights(67, 29) / 2}),
    "gemm_of_inputs": Case("gemm", (2, "N", 5), "a = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, a)", {}),
    "conv": Case(
        "gemm", (1, 9, "N", 6), "y = Conv<pads=[1,0,1,1], strides=[2,1]>(x, w)", {"w": weights(19, 9, 3, 2)}
    ),
    "taps_in_the_padding": Case(
        "gemm", (1, 9, "N", 7), "y = Conv<pads=[9,1,9,1], dilations=[9,1]>(x, w)", {"w": weights(5, 9, 3, 2)}
    ),
    "narrow_groups": Case(
        "gemm", (1, 24, "N"), "y = Conv<group=12, pads=[1,0]>(x, w)", {"w": weights(24, 2, 2)}
    ),
    "winograd": Case(
        "winograd", (1, 37, "N", 11), "y = Conv<pads=[1,1,1,1]>(x, w)", {"w": weights(67, 37, 3, 3)}
    ),
    "stencil": Case("stencil", (2, 9, "N"), "y = MaxPool<kernel_shape=[3], pads=[1,1], strides=[2]>(x)", {}),
    "stencil_of_one_column": Case(
        "stencil", ("N", 9, 1), "y = Conv<group=9, pads=[2,2]>(x, w)", {"w": weights(9, 1, 5)}
    ),
    "band": Case(
        "stencil", (1, 33, "N", 3), "y = Conv<group=33, pads=[4,1,4,0]>(x, w)", {"w": weights(33, 1, 8, 2)}
    ),
    "band_after_gemm": Case(
        "after gemm",
        (1, 9, "N", 5),
        "a = Conv(x, w)  b = Relu(a)  y = Conv<group=33, pads=[1,1,1,1], strides=[2,2]>(b, v)",
        {"w": weights(33, 9, 1, 1), "v": weights(33, 1, 3, 3)},
    ),
    "filter": Case(
        "filter",
        (1, 2, "N", 131),
        "a = Conv<group=2, pads=[1,0,1,0]>(x, w)  y = Conv<group=2, pads=[0,1,0,0]>(a, v)",
        {"w": weights(2, 1, 3, 1), "v": weights(2, 1, 1, 2)},
    ),
    "colours": Case("colours", ("N", 67, 3), "y = MatMul(x, w)", {"w": weights(3, 3)}),
    "attention": Case(
        "attention",
        (2, "N", 5),
        "k = Transpose<perm=[0,2,1]>(x)  a = MatMul(x, k)  b = Softmax(a)  y = MatMul(b, x)",
        {},
    ),
}


def check_case(case, device, lengths):
    """The first length is compiled as a number, the second as a symbol, and the others reuse that."""
    declared = ",".join(map(str, case.shape))
    model = parse(f"g (float[{declared}] x) => (y) {{ {case.nodes} }}", **case.weights)
    session = onnx_exec.InferenceSession(model, device, small_work_on_host=False)
    for call, length in enumerate(lengths):
        feeds = {"x": normal(*(length if size == "N" else size for size in case.shape))}
        assert_same(session.run(None, feeds), reference(model, feeds), atol=3e-5)
        if call < 2:
            labels = [step.detail for step in session.profile(feeds) if step.engine == "opencl"]
            assert any(case.template in label for label in labels), labels
