"""Runs and converts ONNX models, on generated OpenCL kernels or NumPy."""

import importlib
import sys
from types import ModuleType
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

_LAZY = ("backend", "convert", "provider", "vision", "webnn")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(f"{__name__}.{name}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `convert` would otherwise hide the function of that name.
        is_convert_module = name == "convert" and isinstance(value, ModuleType)
        super().__setattr__(name, value.convert if is_convert_module else value)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle, which Dask and joblib send functions with, knows only plain modules.
        return importlib.import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Package
