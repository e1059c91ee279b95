"""Finds the devices and picks one. No driver starts until this is asked to."""

import contextlib
import functools
import importlib.metadata
import logging
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator

from onnx_exec.errors import DeviceError
from onnx_exec.runtime.device import Device

NUMPY = Device()
_KINDS = ("gpu", "accelerator", "cpu", "numpy")
_NO_DRIVER = (
    "No working OpenCL driver was found, so onnx_exec runs on NumPy. Install your GPU's driver, PoCL "
    "(apt install pocl-opencl-icd), or Intel's CPU runtime (pip install intel-opencl-rt intel-cmplr-lib-rt)."
)
_lock = threading.Lock()


def devices() -> list[Device]:
    """Every device, best first. NumPy is always the last."""
    with _lock:
        return [*_opencl_devices(), NUMPY]


def select(wanted: str | Device | None = None) -> Device:
    """The device for "auto", "gpu", "cpu", "numpy", an id or a part of a name."""
    if isinstance(wanted, Device):
        return _working([wanted])
    name = (wanted or os.environ.get("ONNX_EXEC_DEVICE") or "auto").strip().lower()
    if name == "numpy":
        return NUMPY
    found = devices()
    if name == "auto":
        if (device := _working(found)) is NUMPY:
            _warn_once()
        return device
    matches = [device for device in found if name in (device.id, device.kind)]
    matches = matches or [device for device in found if name not in _KINDS and name in device.name.lower()]
    if not matches:
        listed = "; ".join(f"{device.id} ({device.kind}: {device.name})" for device in found)
        raise DeviceError(f"No device matches {name!r}. This machine has: {listed}.")
    return _working(matches)


def _working(candidates: list[Device]) -> Device:
    """The first that can really build and run a kernel."""
    for device in candidates:
        device.check_process()
        try:
            device.check_works()
        except DeviceError:
            if device is candidates[-1]:
                raise
        else:
            break
    return device


@functools.cache
def _warn_once() -> None:
    logging.getLogger("onnx_exec").warning(_NO_DRIVER)


@functools.cache
def _opencl_devices() -> list[Device]:
    _offer_intel_runtime()
    # PoCL would compile each program again for its work-group size, which gains our kernels nothing.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    with _pinned_pocl():
        return _enumerate()


def _enumerate() -> list[Device]:
    import pyopencl as cl

    from onnx_exec.runtime.opencl import OpenCLDevice

    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found: list[Device] = []
    taken: Counter[str] = Counter()
    # A driver that is registered twice is listed twice.
    for platform in {platform.int_ptr: platform for platform in platforms}.values():
        try:
            handles = platform.get_devices()
        except cl.Error:
            continue
        for handle in handles:
            kind = (
                "gpu"
                if handle.type & cl.device_type.GPU
                else "cpu"
                if handle.type & cl.device_type.CPU
                else "accelerator"
            )
            stem = (
                "pocl"
                if "pocl" in platform.vendor.lower()
                else re.split(r"\W", platform.name.lower())[0] or "opencl"
            )
            taken[stem] += 1
            found.append(
                OpenCLDevice(handle, stem if taken[stem] == 1 else f"{stem}:{taken[stem] - 1}", kind)
            )
    return sorted(found, key=_rank)


def _rank(device: Device) -> tuple[int, bool, bool]:
    """A GPU with memory of its own comes before one in the processor, and PoCL before other CPU drivers."""
    return _KINDS.index(device.kind), device.handle.host_unified_memory, not device.id.startswith("pocl")  # type: ignore[attr-defined]


def _offer_intel_runtime() -> None:
    """Point the loader at Intel's runtime from PyPI, whose own .icd file holds a wrong path."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return
    wanted = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"
    for file in files:
        if file.name == wanted:
            os.environ.setdefault("OCL_ICD_FILENAMES", os.path.normpath(file.locate()))


@contextlib.contextmanager
def _pinned_pocl() -> Iterator[None]:
    """Have PoCL pin the threads that it starts meanwhile. Unpinned, they often wake on one core.

    It pins thread n to core n, so all cores must be ours. A child process may have fewer, and so
    must not inherit the setting.
    """
    all_ours = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count()
    if not all_ours or "POCL_AFFINITY" in os.environ:
        yield
        return
    os.environ["POCL_AFFINITY"] = "1"
    try:
        yield
    finally:
        del os.environ["POCL_AFFINITY"]
