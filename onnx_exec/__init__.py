"""Runs and converts ONNX models, on generated OpenCL kernels or NumPy."""

import importlib
from typing import Any

from onnx_exec.custom import register_opencl_operator, register_operator
from onnx_exec.errors import (
    BuildError,
    ConversionError,
    DeviceError,
    Error,
    InputError,
    LimitError,
    ModelError,
    NumericError,
    UnsupportedError,
)
from onnx_exec.runtime.device import Device, DeviceTensor
from onnx_exec.runtime.discovery import devices
from onnx_exec.session import InferenceSession

__all__ = [
    "BuildError",
    "ConversionError",
    "Device",
    "DeviceError",
    "DeviceTensor",
    "Error",
    "InferenceSession",
    "InputError",
    "LimitError",
    "ModelError",
    "NumericError",
    "UnsupportedError",
    "devices",
    "register_opencl_operator",
    "register_operator",
]

_SUBMODULES = ("backend", "provider", "vision", "webnn")


def __getattr__(name: str) -> Any:
    """The other ways in load on first use."""
    if name == "convert":
        return importlib.import_module(f"{__name__}.converter").convert
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, "convert"})
