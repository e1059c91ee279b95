"""Graphs, types, symbolic sizes and traced tensors."""

from onnx_exec.ir import numpy_api  # noqa: F401  (teaches Tensor the NumPy functions)
