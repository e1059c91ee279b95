import pytest

import onnx_exec
from onnx_exec.errors import DeviceError
from onnx_exec.runtime import discovery
from onnx_exec.runtime.device import Device
from onnx_exec.runtime.discovery import NUMPY, select


class Stub(Device):
    def __init__(self, identifier, kind, name, works=True):
        self.id, self.kind, self.name, self.works = identifier, kind, name, works

    def check_works(self):
        if not self.works:
            raise DeviceError(f"{self.name} cannot run a kernel")


BROKEN, GPU = Stub("old", "gpu", "Old Card", works=False), Stub("new", "gpu", "New Card")
CPU = Stub("pocl", "cpu", "A CPU with a GPU in it")


@pytest.fixture
def machine(monkeypatch):
    found = []
    monkeypatch.delenv("ONNX_EXEC_DEVICE", raising=False)
    monkeypatch.setattr(discovery, "_opencl_devices", lambda: found)
    discovery._warn_once.cache_clear()
    return found


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        (None, GPU),
        ("auto", GPU),
        ("gpu", GPU),
        ("cpu", CPU),
        (" PoCL ", CPU),
        ("new c", GPU),
        ("numpy", NUMPY),
    ],
)
def test_the_best_match_that_works(machine, wanted, chosen):
    machine += [BROKEN, GPU, CPU]
    assert select(wanted) is chosen


def test_the_variable_sets_only_the_default(machine, monkeypatch):
    machine += [GPU, CPU]
    monkeypatch.setenv("ONNX_EXEC_DEVICE", "cpu")
    assert (select(), select("auto")) == (CPU, GPU)


@pytest.mark.parametrize("wanted", ["old", "gpu", BROKEN])
def test_a_device_asked_for_is_never_swapped(machine, wanted):
    machine += [BROKEN, CPU]
    with pytest.raises(DeviceError, match="Old Card cannot run"):
        select(wanted)


def test_no_match_lists_what_there_is(machine):
    machine.append(CPU)
    with pytest.raises(DeviceError, match=r"'gpu'.*pocl \(cpu.*numpy"):
        select("gpu")


def test_without_a_working_driver_auto_says_once_how_to_get_one(machine, caplog):
    machine.append(BROKEN)
    assert select() is select() is NUMPY
    assert caplog.text.count("pocl-opencl-icd") == 1


def test_each_real_device_is_found_by_its_id():
    found = onnx_exec.devices()
    assert [select(device.id) for device in found] == found
    assert found[-1] is NUMPY
