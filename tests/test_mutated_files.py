"""A damaged model gives a result or an onnx_exec.Error. ONNX_EXEC_MUTATIONS=20000 asks for a long run."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest
from graphs import normal, parse
from programs import run_program

import onnx_exec

COUNT = int(os.environ.get("ONNX_EXEC_MUTATIONS", 600))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_mutated_files():
    lines = run_program(Path(__file__).with_name("mutations.py"), 0, COUNT).splitlines()
    outcomes = dict(line.split(" ", 1) for line in lines)
    assert len(outcomes) == COUNT
    assert {seed: text for seed, text in outcomes.items() if text not in ("result", "refused")} == {}
    counts = Counter(outcomes.values())
    assert min(counts["result"], counts["refused"]) > COUNT / 10


def test_a_transpose_of_more_axes_than_its_input_has():
    model = parse("g (float[3,5] x) => (float[?,?,?] y) { y = Transpose<perm=[0,2,1]>(x) }")
    with pytest.raises(onnx_exec.Error, match="Transpose"):
        onnx_exec.InferenceSession(onnx_exec.convert(model), "numpy").run(None, {"x": normal(3, 5)})
