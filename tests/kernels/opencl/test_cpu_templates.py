import os
import shutil
import subprocess
import sys

import pytest
import template_cases
from targets import VARIANTS, variant_of
from template_cases import CASES, check_case

LENGTHS = (23, 19, 2, 5, 16, 17, 71)


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)), ids=list(CASES))
def test_each_template_on_one_target(cpu, number, name):
    check_case(CASES[name], variant_of(cpu, list(VARIANTS)[number % len(VARIANTS)]), LENGTHS)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CASES)
def test_each_template_on_every_target_and_driver(opencl, name, variant):
    if opencl.kind != "cpu":
        pytest.skip("these are a CPU's templates")
    check_case(CASES[name], variant_of(opencl, variant), LENGTHS)


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
def test_oclgrind_finds_no_access_out_of_bounds_and_no_race(tmp_path):
    log = tmp_path / "log"
    # Oclgrind cannot run what the compiler makes of `restrict`, or a prefetch.
    checks = ["--data-races", "--build-options", "-Drestrict= -D__builtin_prefetch(...)=", "--log", log]
    command = ["oclgrind", *checks, sys.executable, template_cases.__file__]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "ONNX_EXEC_CACHE_DIR": str(tmp_path),
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == list(CASES), result.stderr
    assert log.read_text() == ""
