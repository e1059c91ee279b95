"""Winograd's error against float64, for each number of points."""

import itertools

import numpy as np
import pytest
from graphs import normal, parse
from numpy.lib.stride_tricks import sliding_window_view

from onnx_exec import InferenceSession
from onnx_exec.kernels.opencl.cpu import winograd
from onnx_exec.kernels.opencl.cpu.toom_cook import Scheme, schemes

CHANNELS, GROUPS = 42, 2


def convolved(x, w, axes):
    """In float64, with a border of two."""
    rank = len(axes)
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *[(2, 2)] * rank])
    windows = sliding_window_view(x, [(a.kernel - 1) * a.dilation + 1 for a in axes], range(2, 2 + rank))
    steps = [a.stride for a in axes] + [a.dilation for a in axes]
    windows = windows[:, :, *(slice(None, None, step) for step in steps)]
    summed = [1, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank)
    pairs = zip(np.split(windows, GROUPS, 1), np.split(w, GROUPS), strict=True)
    return np.concatenate([np.moveaxis(np.tensordot(a, b, summed), -1, 1) for a, b in pairs], 1)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), list(itertools.product([2, 3, 7, 11], [1, 2, 5], [1, 3]))
)
def test_every_scheme_is_the_convolution(kernel, stride, dilation):
    x, w = normal(500, dtype=np.float64), normal(kernel, dtype=np.float64)
    for scheme in schemes(kernel, stride, dilation):
        first = scheme.first_output(4)
        parts, points = np.ogrid[: scheme.parts, : scheme.points]
        inputs = scheme.for_inputs @ x[scheme.source(first, parts, points)].T
        got = scheme.for_sums @ (inputs * (scheme.for_weights @ w)).sum(1)
        outputs = first + scheme.gap * np.arange(scheme.outputs)
        np.testing.assert_allclose(
            got, x[outputs[:, None] * stride + np.arange(kernel) * dilation] @ w, atol=1e-7
        )


@pytest.mark.parametrize(("precision", "limit"), [(None, 3e-6), ("fp16", 4e-3)])
@pytest.mark.parametrize(
    "axes",
    [
        (Scheme(3, 1, 1, 6, 3), Scheme(3, 1, 1, 6, 3)),
        (Scheme(7, 1, 3, 8, 4),),
        (Scheme(3, 2, 1, 4, 2), Scheme(3, 2, 1, 8, 2)),
        (Scheme(2, 1, 2), Scheme(3, 1, 1, 4, 3), Scheme(5, 1, 1, 6, 3)),
    ],
    ids=["3x3", "dilated", "strided", "volume"],
)
def test_relative_error(cpu, monkeypatch, axes, precision, limit):
    monkeypatch.setattr(winograd, "choose", lambda *_: axes)
    strides, dilations = [a.stride for a in axes], [a.dilation for a in axes]
    attributes = f"group={GROUPS}, {strides=}, {dilations=}, pads={[2] * 2 * len(axes)}"
    w = normal(38, CHANNELS // GROUPS, *(a.kernel for a in axes), scale=0.1)
    shape = ", ".join(["N", str(CHANNELS), *"HWD"[: len(axes)]])
    session = InferenceSession(
        parse(f"g (float[{shape}] x) => (y) {{ y = Conv<{attributes}>(x, w) }}", w=w), cpu, precision
    )
    for side in 19, 26:
        # Like what follows a ReLU, these have a mean, which is the harder case.
        x = abs(normal(2, CHANNELS, *[side] * len(axes)))
        (got,), want = session.run(None, {"x": x}), convolved(x, w, axes)
        assert np.linalg.norm(got - want) / np.linalg.norm(want) < limit
    assert any(step.detail.startswith("winograd") for step in session.profile({"x": x}))
