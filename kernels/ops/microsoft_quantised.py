"""The quantised operators that onnxruntime's quantiser and optimiser leave in files."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.activations import leaky_relu, sigmoid
from onnx_exec.kernels.ops.linear import transposed
from onnx_exec.kernels.ops.microsoft import plus
from onnx_exec.kernels.ops.pooling import average_pool, global_average_pool, max_pool
from onnx_exec.kernels.ops.quantised import (
    MICROSOFT,
    as_float,
    centred,
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    qlinear_conv,
    quantised,
    quantize_linear,
)
from onnx_exec.kernels.ops.recurrent import lstm
from onnx_exec.kernels.ops.registry import lookup, op


def _channels_first(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` of an image, which gains the attribute `channels_last`."""

    def either_layout(x: Array, *others: Array, channels_last: int = 0, **attributes: Any) -> Array:
        channels = -1 if channels_last else 1
        return np.moveaxis(function(np.moveaxis(x, channels, 1), *others, **attributes), 1, channels)

    return either_layout


def _in_floats(function: Callable[..., Array], operands: int = 1) -> Callable[..., Array]:
    """`function` on (values, scale, zero point) triples, followed by the result's scale and zero point."""

    def qlinear(*inputs: Array, **attributes: Any) -> Array:
        floats = [dequantize_linear(*inputs[3 * n : 3 * n + 3]) for n in range(operands)]
        scale, zero_point = (*inputs[3 * operands :], None)[:2]
        return quantised(function(*floats, **attributes) / scale, zero_point, inputs[0].dtype)

    return qlinear


for _name, _function in {
    "QLinearAdd": _in_floats(np.add, 2),
    "QLinearMul": _in_floats(np.multiply, 2),
    "QLinearSigmoid": _in_floats(sigmoid),
    "QLinearLeakyRelu": _in_floats(leaky_relu),
    "QLinearAveragePool": _in_floats(_channels_first(average_pool)),
    "QLinearGlobalAveragePool": _in_floats(_channels_first(global_average_pool)),
    "QLinearConv": _channels_first(qlinear_conv),
}.items():
    op(_name, domain=MICROSOFT)(_function)


@op("NhwcMaxPool", domain=MICROSOFT)
def nhwc_max_pool(x: Array, **attributes: Any) -> Array:
    return _channels_first(max_pool)(x, channels_last=1, **attributes)


@op("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(*inputs: Array, axis: int = -1, **attributes: int) -> Array:
    """The attribute `opset` says which Softmax it was. Naming it here would bring the node's own opset."""
    softmax = lookup("", "Softmax", attributes["opset"])
    assert softmax is not None
    return _in_floats(softmax.function)(*inputs, axis=axis)


@op("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Array, *inputs: Array) -> Array:
    return _in_floats(lambda a, b: np.where(condition, a, b), 2)(*inputs)


@op("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Array, zero_point: Array, *inputs: Array, axis: int) -> Array:
    return _in_floats(lambda *parts: np.concatenate(parts, axis), len(inputs) // 3)(
        *inputs, scale, zero_point
    )


@op("QGemm", domain=MICROSOFT)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    bias: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = plus(matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero), bias)
    y = as_float(sums) * (alpha * a_scale * b_scale)
    return y if y_scale is None else quantize_linear(y, y_scale, y_zero)


@op("MatMulIntegerToFloat", domain=MICROSOFT, widen=True)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    return plus(as_float(matmul_integer(a, b, a_zero, b_zero)) * (a_scale * b_scale), bias)


@op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    codes, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@op("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *others: Array, **attributes: Any) -> Array:
    """Only the weights are quantised here. onnxruntime also rounds the input and the state to 8 bits."""
    *optional, w_scale, w_zero, r_scale, r_zero = others

    def floats(codes: Array, scale: Array, zero_point: Array) -> Array:
        shape = (codes.shape[0], 1, -1)
        return transposed(as_float(centred(codes, zero_point.reshape(shape))) * scale.reshape(shape))

    return lstm(x, floats(w, w_scale, w_zero), floats(r, r_scale, r_zero), *optional, **attributes)
