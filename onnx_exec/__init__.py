"""Runs and converts ONNX models, on generated OpenCL kernels or NumPy."""

from onnx_exec.custom import register_operator
from onnx_exec.errors import Error
from onnx_exec.runtime.discovery import devices
from onnx_exec.session import InferenceSession

__all__ = ["Error", "InferenceSession", "devices", "register_operator"]
