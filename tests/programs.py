"""Runs a helper of the tests as a program, for what needs a process of its own."""

import os
import subprocess
import sys


def run_program(path, *arguments, under=(), **variables):
    """What it printed. It can import what the tests can, and must succeed."""
    command = [*under, sys.executable, path, *map(str, arguments)]
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1", **variables}
    process = subprocess.run(command, env={**os.environ, **own}, capture_output=True, text=True)
    assert process.returncode == 0, f"{process.stdout[-500:]}\n{process.stderr[-3000:]}"
    return process.stdout
