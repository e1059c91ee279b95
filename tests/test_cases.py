"""Small models of the kinds that break engines, each in ONNX's test layout with a case.json."""

import json
import os
from pathlib import Path

import onnx
import pytest
from graphs import assert_same
from onnx import numpy_helper

import onnx_exec

FOLDER = os.environ.get("ONNX_EXEC_TEST_DATA")
NAMES = sorted(path.name for path in Path(FOLDER, "cases").iterdir()) if FOLDER else ["all"]


def tensors(folder, role):
    count = len(list(folder.glob(f"{role}_*.pb")))
    return [onnx.load_tensor(folder / f"{role}_{n}.pb") for n in range(count)]


@pytest.mark.parametrize("name", NAMES)
def test_case(name, device, test_data):
    folder = test_data / "cases" / name
    case = json.loads((folder / "case.json").read_text())
    precision = None if case["precision"] == "fp32" else case["precision"]
    session = onnx_exec.InferenceSession(folder / "model.onnx", device, precision, small_work_on_host=False)
    data_sets = sorted(folder.glob("test_data_set_*"))
    assert data_sets
    for data in data_sets:
        feeds = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors(data, "input")}
        want = [numpy_helper.to_array(tensor) for tensor in tensors(data, "output")]
        assert_same(session.run(None, feeds), want, case["rtol"], case["atol"])
    if device.kind != "numpy":
        assert {step.engine for step in session.profile(feeds)} <= {"opencl"}
