import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def oclgrind(tmp_path):
    """Runs a program on Oclgrind's device, which must find no fault. Returns the words that it printed."""
    if not shutil.which("oclgrind"):
        pytest.skip("needs Oclgrind")

    def run(program):
        log = tmp_path / "log"
        # Oclgrind cannot run what the compiler makes of `restrict`, or a prefetch.
        checks = ["--data-races", "--build-options", "-Drestrict= -D__builtin_prefetch(...)=", "--log", log]
        paths = {"PYTHONPATH": os.pathsep.join(sys.path), "ONNX_EXEC_CACHE_DIR": str(tmp_path)}
        command = ["oclgrind", *checks, sys.executable, program]
        result = subprocess.run(command, env={**os.environ, **paths}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert log.read_text() == ""
        return result.stdout.split()

    return run
