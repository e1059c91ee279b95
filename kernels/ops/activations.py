"""Activation functions: the elementwise ones, and the softmax family."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onnx_exec.ir.shapes import axis_index
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.arithmetic import align
from onnx_exec.kernels.ops.generators import positions
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.shapes import flatten


@op("Relu")
def relu(x: Array) -> Array:
    return np.maximum(x, np.zeros((), x.dtype))


@op("LeakyRelu", widen=True)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


@op("PRelu", 7, widen=True)
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * slope, x)


@op("PRelu", widen=True)
def prelu_by_channel(x: Array, slope: Array) -> Array:
    return prelu(x, align(slope, x.ndim, 1) if slope.ndim == 1 and x.ndim > 1 else slope)


@op("ThresholdedRelu", widen=True)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@op("Shrink", 9, widen=True)
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype, copy=False)


@op("Elu", widen=True)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@op("Selu", widen=True)
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * elu(x, alpha=alpha)


@op("Celu", 12, widen=True)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@op("Sigmoid", widen=True)
def sigmoid(x: Array) -> Array:
    return xp.sigmoid(x)


@op("HardSigmoid", widen=True)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(x * alpha + beta, 0, 1)


@op("HardSwish", 14, widen=True)
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@op("Swish", 24, widen=True)
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@op("Softplus", widen=True)
def softplus(x: Array) -> Array:
    """log(1 + exp(x)), in a form that does not overflow."""
    return relu(x) + np.log1p(np.exp(-np.absolute(x)))


@op("Softsign", widen=True)
def softsign(x: Array) -> Array:
    return x / (1 + np.absolute(x))


@op("Mish", 18, widen=True)
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@op("Gelu", 20, widen=True)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "none":
        return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    raise ValueError(f"approximate must be none or tanh, not {approximate!r}")


@op("Softmax", 13, widen=True)
def softmax(x: Array, *, axis: int = -1) -> Array:
    return xp.softmax(x, axis_index(axis, x.ndim))


@op("LogSoftmax", 13, widen=True)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """The largest term, exactly 1, stays out of the sum, so a confident class keeps its tiny logarithm."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    is_top = shifted == 0
    ties = is_top.astype(x.dtype).sum(axis, keepdims=True) - 1
    others = np.where(is_top, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(ties + others)


@op("Hardmax", 13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    if x.shape[axis] == 0:
        return x
    return (positions(x.shape, axis) == x.argmax(axis, keepdims=True)).astype(x.dtype)


def _over_trailing_axes(function: Callable[..., Array], x: Array, /, *, axis: int = 1) -> Array:
    """Before opset 13, the softmax family takes all the axes from `axis` on as one."""
    if axis_index(axis, x.ndim) == x.ndim - 1:
        return function(x)
    return function(flatten(x, axis=axis)).reshape(x.shape)


for _name, _function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    op(_name, widen=True)(partial(_over_trailing_axes, _function))
