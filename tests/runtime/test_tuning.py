import pytest
from gpu_cases import gpu_like
from graphs import assert_same, normal, parse, reference

import onnx_exec
from onnx_exec.runtime import tuning


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """The labels of what was timed. The kernels do run, but each is said to be faster than the last."""
    labels, time = [], tuning.Tuner.time

    def falling(tuner, kernels):
        assert time(tuner, kernels) > 0
        labels.append(kernels[-1].label)
        return 1 / len(labels)

    monkeypatch.setenv("ONNX_EXEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    monkeypatch.setattr(tuning.Tuner, "time", falling)
    return labels


def test_the_fastest_tiling_is_taken_and_remembered(cpu, timings):
    model = parse("g (float[24,16] x) => (y) { y = MatMul(x, w) }", w=normal(16, 40))
    feeds, device = {"x": normal(24, 16)}, gpu_like(cpu.handle, "portable")

    def label(**options):
        session = onnx_exec.InferenceSession(model, device, **options)
        assert_same(session.run(None, feeds), reference(model, feeds))
        return session.profile(feeds)[-1].detail

    by_rule = label()
    assert not timings
    assert label(tune=True) == label(tune=True) != by_rule
    assert timings == [by_rule, label(tune=True)]
