"""Elementwise activation functions."""

import numpy as np

from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op


@op("Relu", 6)
def relu(x: Array) -> Array:
    return np.maximum(x, np.zeros((), x.dtype))


@op("Sigmoid", 6, widen=True)
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))
