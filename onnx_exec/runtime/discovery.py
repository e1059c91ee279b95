"""Finds the devices and picks one. No driver starts until this is asked to."""

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from onnx_exec.errors import DeviceError
from onnx_exec.runtime.device import Device
from onnx_exec.runtime.locks import Lock

if TYPE_CHECKING:
    import pyopencl as cl

    from onnx_exec.runtime.opencl import OpenCLDevice

NUMPY = Device()
_KINDS = ("gpu", "accelerator", "cpu", "numpy")
_NO_DRIVER = (
    "No working OpenCL driver was found, so onnx_exec runs on NumPy. Install your GPU's driver, PoCL "
    "(apt install pocl-opencl-icd), or Intel's CPU runtime (pip install intel-opencl-rt intel-cmplr-lib-rt)."
)
_lock = Lock()


def devices() -> list[Device]:
    """Every device, best first. NumPy is always the last."""
    return [*_opencl_devices(), NUMPY]


def select(wanted: str | Device | None = None) -> Device:
    """The device for "auto", "gpu", "cpu", "numpy", an id or a part of a name."""
    if isinstance(wanted, Device):
        return _first_working([wanted]) or wanted
    name = (wanted or os.environ.get("ONNX_EXEC_DEVICE") or "auto").strip().lower()
    if name == "numpy":
        return NUMPY
    if name == "auto":
        if (found := _first_working(itertools.chain(_opencl_devices(), [NUMPY]))) is NUMPY:
            _warn_once()
    else:
        found = _first_working(device for device in _opencl_devices() if name in (device.id, device.kind))
    if found is None and name not in _KINDS:
        found = _first_working(device for device in devices() if name in device.name.lower())
    if found is None:
        listed = "; ".join(f"{device.id} ({device.kind}: {device.name})" for device in devices())
        raise DeviceError(f"No device matches {name!r}. This machine has: {listed}.")
    return found


def _first_working(candidates: Iterable[Device]) -> Device | None:
    """The first that can really build and run a kernel. If they all fail, the last one's error is raised."""
    failure = None
    for device in candidates:
        device.check_process()
        try:
            device.check_works()
            return device
        except DeviceError as error:
            failure = error
    if failure:
        raise failure
    return None


@functools.cache
def _warn_once() -> None:
    logging.getLogger("onnx_exec").warning(_NO_DRIVER)


def _opencl_devices() -> Iterator[Device]:
    """Intel's runtime from PyPI ranks last and takes 85 MB, so it starts only when its turn comes."""
    for group in _registered_devices, _devices_from_pypi:
        with _lock:
            found = group()
        yield from found


@functools.cache
def _registered_devices() -> list["OpenCLDevice"]:
    import pyopencl as cl

    # PoCL would compile each program again for its work-group size, which gains our kernels nothing.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    with _pinned_pocl():
        try:
            return _devices_of(cl.get_platforms(), [])
        except cl.Error:
            return []


@functools.cache
def _devices_from_pypi() -> list["OpenCLDevice"]:
    """Its .icd file holds a wrong path, so it is asked for its platform as the ICD loader would ask."""
    import pyopencl as cl

    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
        path = next(file.locate() for file in files if file.name in ("intelocl64.dll", "libintelocl.so"))
        find = ctypes.CDLL(os.path.normpath(path)).clGetExtensionFunctionAddress
    except (importlib.metadata.PackageNotFoundError, StopIteration, OSError):
        return []
    find.restype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
    platform = ctypes.c_void_p()
    find(b"clIcdGetPlatformIDsKHR")(1, ctypes.byref(platform), None)
    platforms = [cl.Platform.from_int_ptr(platform.value)] if platform.value else []
    return _devices_of(platforms, _registered_devices())


def _devices_of(platforms: Sequence["cl.Platform"], known: list["OpenCLDevice"]) -> list["OpenCLDevice"]:
    """Those that are not `known`, best first. A driver that is registered twice is listed twice."""
    import pyopencl as cl

    from onnx_exec.runtime.opencl import OpenCLDevice

    kinds = {cl.device_type.GPU: "gpu", cl.device_type.CPU: "cpu"}
    found = list(known)
    for platform in platforms:
        stem = (
            "pocl"
            if "pocl" in platform.vendor.lower()
            else re.split(r"\W", platform.name.lower())[0] or "opencl"
        )
        with contextlib.suppress(cl.Error):
            for handle in platform.get_devices():
                if all(device.handle != handle for device in found):
                    kind = next((kind for bit, kind in kinds.items() if handle.type & bit), "accelerator")
                    number = sum(device.id.partition(":")[0] == stem for device in found)
                    found.append(OpenCLDevice(handle, f"{stem}:{number}" if number else stem, kind))
    return sorted(found[len(known) :], key=_rank)


def _rank(device: "OpenCLDevice") -> tuple[int, bool, bool]:
    """A GPU with memory of its own comes before one in the processor, and PoCL before other CPU drivers."""
    return _KINDS.index(device.kind), device.handle.host_unified_memory, not device.id.startswith("pocl")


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
