"""ONNX's own backend suite."""

import pytest

from onnx_exec import conformance
from onnx_exec.runtime.discovery import select

ONE_DRAW = "It expects one particular random draw, which the standard does not define."
KNOWN_FAILURES = {
    f"test_bernoulli{variant}{form}": ONE_DRAW
    for variant in ("", "_double", "_seed")
    for form in ("", "_expanded")
} | {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the part of a ceil_mode window that overhangs the padding. onnxruntime agrees with us."
    ),
    "test_attention_4d_causal_fp16_expanded": "It rounds each step of Softmax to float16, and we round once.",
}


def run(cases, device):
    """Fails unless exactly the known failures fail."""
    assert cases
    results = [conformance.run_case(case, device) for case in cases]
    failures = {result.name: result.failure for result in results if result.failure}
    assert {name: why for name, why in failures.items() if name not in KNOWN_FAILURES} == {}
    for name in KNOWN_FAILURES.keys() & {case.name for case in cases}:
        assert "Not equal to tolerance" in failures.get(name, ""), f"{name} no longer fails as listed"
    return results


def test_node_and_simple_cases_on_numpy():
    results = run(conformance.cases(["node", "simple"]), select("numpy"))
    assert set(KNOWN_FAILURES) <= {result.name for result in results}
    assert not any(result.on_device for result in results)


def test_a_slice_on_opencl(opencl):
    results = run(conformance.cases(["node"], sample=60), opencl)
    assert sum(result.on_device for result in results) >= 40


@pytest.mark.slow
def test_node_and_simple_cases_on_opencl(opencl):
    results = run(conformance.cases(["node", "simple"]), opencl)
    assert sum(result.on_device for result in results if result.kind == "node") >= 1500


@pytest.mark.slow
def test_real_models(device):
    cases = conformance.cases(["real"])
    if device.kind == "numpy":
        # Its 1,000 logits of 9e9 must be equal to the last bit, which depends on the order of BLAS's sums.
        cases = [case for case in cases if case.name != "test_squeezenet"]
    run(cases, device)


def test_a_sample_follows_its_seed():
    def names(seed):
        return [case.name for case in conformance.cases(["simple"], sample=5, seed=seed)]

    assert len(names(0)) == 5
    assert names(0) == names(0) != names(1)
