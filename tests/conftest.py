import os
from pathlib import Path

import pytest

import onnx_exec
from onnx_exec.runtime import segment


@pytest.fixture(params=onnx_exec.devices(), ids=lambda device: device.id)
def device(request):
    """NumPy, and each OpenCL device of this machine."""
    return request.param


@pytest.fixture
def opencl(device):
    if device.kind == "numpy":
        pytest.skip("needs an OpenCL device")
    return device


@pytest.fixture(scope="session")
def cpu():
    """One OpenCL CPU driver, for what all of them do alike. PoCL comes first, and compiles slowest."""
    found = [device for device in onnx_exec.devices() if device.kind == "cpu"]
    if not found:
        pytest.skip("needs an OpenCL CPU driver")
    return found[-1]


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless ONNX_EXEC_CACHE_DIR names one for them."""
    folder = os.environ.get("ONNX_EXEC_CACHE_DIR") or str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNX_EXEC_CACHE_DIR", folder)
        yield


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each segment that is compiled."""
    made, schedule = [], segment.schedule
    monkeypatch.setattr(segment, "schedule", lambda *args: made.append(args) or schedule(*args))
    return made


@pytest.fixture
def test_data():
    folder = os.environ.get("ONNX_EXEC_TEST_DATA")
    if not folder:
        pytest.skip("ONNX_EXEC_TEST_DATA is not set")
    return Path(folder)
