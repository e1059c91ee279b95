import numpy as np
import pytest
from graphs import assert_same, normal, parse, reference

import onnx_exec

BELL = np.exp(-(np.arange(-3, 4) ** 2) / 4)
SOBEL = np.outer([1, 4, 6, 4, 1], [-1, -2, 0, 2, 1])


def nearly(kernel):
    kernel = kernel.astype(float)
    kernel[0, 0] *= 1.0001
    return kernel


@pytest.mark.parametrize(
    ("kernels", "passes"),
    [
        ([np.outer(BELL, BELL), np.ones((7, 7))], 2),
        ([SOBEL, np.zeros((5, 5))], 2),
        ([np.ones((3, 3))] * 2, 1),
        ([SOBEL, nearly(SOBEL)], 1),
        ([np.eye(5)] * 2, 1),
    ],
    ids=["gaussian and box", "sobel and zeros", "too small", "nearly", "diagonal"],
)
def test_only_outer_products_are_split(kernels, passes):
    nodes = "y = Conv<group=2, pads=[1,2,3,0], strides=[2,3], dilations=[1,2]>(x, w, bias)"
    model = parse(
        f"g (float[1,2,17,23] x) => (y) {{ {nodes} }}", w=np.float32(kernels)[:, None], bias=normal(2)
    )
    session, feeds = onnx_exec.InferenceSession(model, "numpy"), {"x": normal(1, 2, 17, 23)}
    assert [step.operators for step in session.profile(feeds)] == [("Conv",)] * passes
    assert_same(session.run(None, feeds), reference(model, feeds))
