"""Races are sought with one launch per step only: Oclgrind takes the waits in a shared launch for races."""

import shutil

import gpu_cases
import pytest
import simulated
import template_cases
from programs import run_program

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
IN_ONE_LAUNCH = ("cpu_in_one_launch", "chains")


@pytest.fixture
def findings(tmp_path):
    def run(target, cases, fault="none"):
        # Oclgrind cannot run what the compiler makes of `restrict`, or a prefetch.
        options = "-Drestrict= -D__builtin_prefetch(...)="
        # The optimiser drops a load that nothing uses, and so hides one that is out of bounds.
        options += " -cl-opt-disable" * target.startswith("cpu")
        log, checks = tmp_path / "log", [] if target in IN_ONE_LAUNCH else ["--data-races"]
        oclgrind = [
            "oclgrind",
            *checks,
            "--local-mem-size",
            str(256 << 10),
            "--build-options",
            options,
            "--log",
            log,
        ]
        printed = run_program(
            simulated.__file__, target, fault, *cases, under=oclgrind, ONNX_EXEC_CACHE_DIR=str(tmp_path)
        )
        assert printed.split() == list(cases)
        return log.read_text()

    return run


@pytest.mark.parametrize("target", ["cpu", "cpu_in_one_launch"])
def test_cpu_templates(findings, target):
    assert findings(target, template_cases.CASES) == ""


@pytest.mark.parametrize(
    ("target", "cases"),
    [
        ("small", ["grouped", "gemm_of_inputs", "excite", "norm"]),
        ("chains", ["gemm_of_inputs"]),
        pytest.param("small", gpu_cases.CASES, marks=pytest.mark.slow),
        pytest.param("portable", gpu_cases.CASES, marks=pytest.mark.slow),
        pytest.param("chains", ["gemm", "norm", "excite"], marks=pytest.mark.slow),
    ],
)
def test_gpu_templates(findings, target, cases):
    assert findings(target, cases) == ""


@pytest.mark.parametrize(
    ("target", "case", "fault", "finding"),
    [
        ("cpu", "two_stages", "short_intermediate", "Invalid write"),
        ("cpu_in_one_launch", "two_stages", "short_intermediate", "Invalid write"),
        ("cpu_in_one_launch", "gemm", "late_weights", "Invalid read"),
        ("small", "gemm_of_inputs", "short_intermediate", "Invalid write"),
        ("small", "norm", "no_barriers", "data race"),
    ],
)
def test_a_planted_fault_is_found(findings, target, case, fault, finding):
    assert finding in findings(target, [case], fault)
