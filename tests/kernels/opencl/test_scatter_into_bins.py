import numpy as np
import pytest
from gpu_cases import gpu_like
from graphs import normal, parse

import onnx_exec

MODEL = """g (int64[N] at, float[N] weights, int32[N] steps, int64[N,1] rows, float[N,3] vectors)
    => (counts, sums, totals, table) {
    size = Shape(at)
    halves = Expand(half, size)
    counts = ScatterElements<reduction="add">(start, at, halves)
    sums = ScatterElements<reduction="add">(start, at, weights)
    totals = ScatterElements<reduction="add">(whole_start, at, steps)
    table = ScatterND<reduction="add">(table_start, rows, vectors)
}"""
START, WHOLE_START, TABLE_START = normal(37), np.arange(37, dtype=np.int32), normal(37, 3)


@pytest.fixture(params=["cpu", "gpu"])
def session(request, cpu):
    starts = {"start": START, "whole_start": WHOLE_START, "table_start": TABLE_START}
    device = cpu if request.param == "cpu" else gpu_like(cpu.handle, "small")
    return onnx_exec.InferenceSession(parse(MODEL, half=np.float32(0.5), **starts), device)


def feeds_of(length):
    at, steps = np.random.default_rng(length).integers(-37, 37, (2, length))
    return {
        "at": at,
        "weights": normal(length),
        "steps": steps,
        "rows": at[:, None],
        "vectors": normal(length, 3),
    }


def test_parts_add_up_and_bad_indices_are_refused(session):
    for length in (150_001, 70_003, 5):
        feeds = feeds_of(length)
        counts, sums, totals, table = session.run(None, feeds)

        def binned(weights, at=feeds["at"] % 37):
            return np.bincount(at, weights, 37)

        np.testing.assert_allclose(counts, START + binned(None) / 2, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(sums, START + binned(feeds["weights"]), atol=1e-3)
        np.testing.assert_array_equal(totals, WHOLE_START + binned(feeds["steps"]))
        np.testing.assert_allclose(
            table, TABLE_START + np.transpose([*map(binned, feeds["vectors"].T)]), atol=1e-3
        )

    feeds = feeds_of(70_003)
    assert sum(step.detail.startswith("histogram") for step in session.profile(feeds)) == 4
    np.testing.assert_array_equal(session.run(["sums"], feeds), session.run(["sums"], feeds))
    feeds["at"][-1] = 37
    with pytest.raises(onnx_exec.InputError, match="out of range"):
        session.run(None, feeds)
