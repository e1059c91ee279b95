"""The W3C Web Neural Network API in Python: build a graph without a file, and run it on any device."""

from onnx_exec.webnn.builder import MLGraphBuilder, MLOperand
from onnx_exec.webnn.context import ML, MLContext
from onnx_exec.webnn.resources import MLGraph, MLTensor

__all__ = ["ML", "MLContext", "MLGraph", "MLGraphBuilder", "MLOperand", "MLTensor"]
