"""A damaged model gives a result or an onnx_exec.Error. ONNX_EXEC_MUTATIONS=20000 asks for a long run."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from graphs import normal, parse

import onnx_exec

COUNT = int(os.environ.get("ONNX_EXEC_MUTATIONS", 600))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_mutated_files():
    command = [sys.executable, Path(__file__).with_name("mutations.py"), "0", str(COUNT)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    outcomes = dict(line.split(" ", 1) for line in process.stdout.splitlines())
    assert len(outcomes) == COUNT, f"seed {len(outcomes)} ended the process: {process.stderr[-2000:]}"
    assert {seed: text for seed, text in outcomes.items() if text not in ("result", "refused")} == {}
    counts = Counter(outcomes.values())
    assert min(counts["result"], counts["refused"]) > COUNT / 10


def test_a_transpose_of_more_axes_than_its_input_has():
    model = parse("g (float[3,5] x) => (float[?,?,?] y) { y = Transpose<perm=[0,2,1]>(x) }")
    with pytest.raises(onnx_exec.Error, match="Transpose"):
        onnx_exec.InferenceSession(onnx_exec.convert(model), "numpy").run(None, {"x": normal(3, 5)})
