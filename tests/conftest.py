import os
from pathlib import Path

import pytest

import onnx_exec


@pytest.fixture(params=onnx_exec.devices(), ids=lambda device: device.id)
def device(request):
    """NumPy, and each OpenCL device of this machine."""
    return request.param


@pytest.fixture
def test_data():
    folder = os.environ.get("ONNX_EXEC_TEST_DATA")
    if not folder:
        pytest.skip("ONNX_EXEC_TEST_DATA is not set")
    return Path(folder)
