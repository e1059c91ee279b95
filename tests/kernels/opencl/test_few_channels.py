"""Filters and colour transforms of images whose channels fill no vector."""

import numpy as np
import pytest
from graphs import assert_same, check, normal, parse, reference
from targets import variant_of

import onnx_exec


def image_model(nodes, channels, layout, kind="float", **weights):
    """`nodes` lead from NCHW `a` to NCHW `b`."""
    if layout == "nchw":
        return parse(f"g ({kind}[2,{channels},H,W] a) => (b) {{ {nodes} }}", **weights)
    nodes = f"a = Transpose<perm=[0,3,1,2]>(x)  {nodes}  y = Transpose<perm=[0,2,3,1]>(b)"
    return parse(f"g ({kind}[2,H,W,{channels}] x) => (y) {{ {nodes} }}", **weights)


def image(channels, layout, height, width):
    if layout == "nchw":
        return {"a": normal(2, channels, height, width)}
    return {"x": normal(2, height, width, channels)}


def outer(channels, height, width):
    return normal(channels, 1, height, 1) * normal(channels, 1, 1, width)


def labels(session, feeds):
    return " | ".join(step.detail for step in session.profile(feeds))


# The channels, the nodes, their weights, and what the kernel's label holds.
CASES = {
    "separable": (
        3,
        "c = Conv<group=3, pads=[2,4,1,0], strides=[2,1], dilations=[1,2]>(a, w, bias)  b = Relu(c)",
        {"w": outer(3, 5, 7), "bias": normal(3)},
        "by 1x7 after 5x1",
    ),
    "box": (
        4,
        "b = Conv<group=4, pads=[6,6,6,6]>(a, w)",
        {"w": np.full((4, 1, 13, 13), 1 / 169, "f")},
        "after",
    ),
    "grey": (1, 'b = Conv<auto_pad="SAME_LOWER">(a, w)', {"w": outer(1, 6, 6)}, "after"),
    "whole window": (5, "b = Conv<group=5, pads=[1,2,1,0]>(a, w)", {"w": normal(5, 1, 3, 3)}, "filter"),
    "two filters each": (2, "b = Conv<group=2, pads=[1,1,1,1]>(a, w)", {"w": normal(4, 1, 3, 3)}, ""),
    "pool": (
        3,
        "b = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,1], ceil_mode=1>(a)",
        {},
        "filter",
    ),
    "colours": (4, "b = Conv(a, w, bias)", {"w": normal(3, 4, 1, 1), "bias": normal(3)}, "colours"),
    "to grey": (3, "b = Conv(a, w)", {"w": normal(1, 3, 1, 1)}, "colours"),
    "gradients": (1, "b = Conv<pads=[1,1,1,1]>(a, w)", {"w": normal(2, 1, 3, 3)}, "colours"),
}


def check_sizes(name, layout, device):
    """The first size is compiled as numbers, and the others as symbols. The last is too narrow for a run."""
    channels, nodes, weights, label = CASES[name]
    model, feeds = image_model(nodes, channels, layout, **weights), image(channels, layout, 19, 157)
    session = check(model, feeds, device, atol=1e-4)
    assert label in labels(session, feeds)
    for size in [(9, 141), (7, 200), (22, 139), (8, 15)]:
        feeds = image(channels, layout, *size)
        assert_same(session.run(None, feeds), reference(model, feeds), atol=1e-4)


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)), ids=list(CASES))
def test_each_case_in_one_layout(cpu, number, name):
    check_sizes(name, ("nhwc", "nchw")[number % 2], cpu)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["own", "width4", "width16_on_buffers"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("name", CASES)
def test_each_case_on_every_target(cpu, name, layout, variant):
    check_sizes(name, layout, variant_of(cpu, variant))


def test_nan_and_infinity_stay_within_the_window(device):
    channels, nodes, weights, _ = CASES["box"]
    feeds = image(channels, "nhwc", 30, 70)
    feeds["x"][0, 9, 20, 1], feeds["x"][1, 29, 69, 2] = np.nan, np.inf
    model = image_model(nodes, channels, "nhwc", **weights)
    (y,) = check(model, feeds, device).run(None, feeds)
    assert (np.isnan(y).sum(), np.isinf(y).sum()) == (13 * 13, 7 * 7)


def test_a_half_precision_blur_is_rounded_once(device):
    weights = np.full((4, 1, 21, 21), 1 / 441, np.float16)
    model = image_model("b = Conv<group=4>(a, w)", 4, "nhwc", "float16", w=weights)
    (y,) = onnx_exec.InferenceSession(model, device).run(None, {"x": np.full((2, 24, 90, 4), 60000, "e")})
    np.testing.assert_array_equal(y, np.float16(60000 * 441 * float(weights.flat[0])))
