"""Linear quantisation, and products of quantised tensors."""

from typing import Any

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.shapes import axis_index
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.casts import convert, wide
from onnx_exec.kernels.ops.convolution import add_bias, convolve
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.windows import along, per_channel

MICROSOFT = "com.microsoft"
# A convolution of so few channels is quicker in float32, whose sums of so many products of bytes are exact.
FEW_CHANNELS, EXACT_DEPTH = 4, 2**24 // 255**2


def as_float(x: Array) -> Array:
    return convert(x, dtypes.FLOAT32)


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point per tensor, axis or block, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_index(axis, x.ndim)
    shape = [x.shape[axis]]
    if block_size:
        shape = [sizes.ceil_div(size, block_size) if n == axis else size for n, size in enumerate(x.shape)]
    if list(parameter.shape) != shape:
        raise ValueError(f"scales and zero points should have shape {shape}, not {list(parameter.shape)}")
    if not block_size:
        return along(parameter, axis, x.ndim)
    return xp.index(np.repeat(parameter, block_size, axis), (*[slice(None)] * axis, slice(x.shape[axis])))


def quantised(steps: Array, zero_point: Array | None, dtype: np.dtype, saturate: bool = True) -> Array:
    """A float number of steps from the zero point, rounded and saturated to `dtype`."""
    integer = dtypes.is_integer(dtype)
    steps = np.rint(steps) if integer else steps
    steps = steps if zero_point is None else steps + as_float(zero_point)
    if integer:
        steps = np.clip(steps, dtypes.extreme(dtype, highest=False), dtypes.extreme(dtype, highest=True))
    return convert(steps, dtype, saturate)


def centred(x: Array, zero_point: Array | None) -> Array:
    """`x` less its zero point: as int16 if they are integers of at most 8 bits, and otherwise as float32."""
    dtype = dtypes.INT16 if dtypes.is_integer(x.dtype) and x.dtype.itemsize == 1 else dtypes.FLOAT32
    return convert(x, dtype) if zero_point is None else convert(x, dtype) - convert(zero_point, dtype)


@op("QuantizeLinear", domain=MICROSOFT)
@op("QuantizeLinear", 10)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else np.dtype(np.uint8)
    if zero_point is not None:
        dtype, zero_point = zero_point.dtype, _spread(zero_point, x, axis, block_size)
    division = dtypes.from_onnx(precision) if precision else scale.dtype
    if division not in (dtypes.FLOAT16, dtypes.BFLOAT16):
        division = dtypes.FLOAT32
    steps = convert(x, division) / _spread(convert(scale, division), x, axis, block_size)
    return quantised(wide(steps), zero_point, dtype, bool(saturate))


@op("DequantizeLinear", domain=MICROSOFT)
@op("DequantizeLinear", 10)
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    steps = as_float(x)
    if zero_point is not None:
        steps = steps - as_float(_spread(zero_point, x, axis, block_size))
    y = steps * _spread(as_float(scale), x, axis, block_size)
    return convert(y, dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear", 11)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero_point = quantised(-low / scale, None, np.dtype(np.uint8))
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _per_row(parameter: Array | None) -> Array | None:
    """A vector of parameters for a product's left operand has one for each row."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None]


@op("MatMulInteger", 10)
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    """Float8 operands, which QLinearMatMul allows, give float32 sums."""
    b = centred(b, b_zero)
    if (a.dtype, b.dtype) == (dtypes.UINT8, dtypes.INT16) and a_zero is not None and min(a.ndim, b.ndim) > 1:
        # With the zero point taken out of the product, a CPU can multiply the bytes as they are.
        offsets = convert(_per_row(a_zero), dtypes.INT32) * b.sum(-2, np.int32, keepdims=True)
        return xp.matmul(centred(a, None), b, np.int32) - offsets
    a = centred(a, _per_row(a_zero))
    return xp.matmul(a, b, np.int32 if a.dtype == b.dtype == dtypes.INT16 else np.float32)


@op("QLinearMatMul", 10)
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    factor = wide(_per_row(a_scale)) * wide(b_scale) / wide(_per_row(y_scale))
    return quantised(as_float(matmul_integer(a, b, a_zero, b_zero)) * factor, _per_row(y_zero), y_zero.dtype)


@op("ConvInteger", 10)
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attributes: Any
) -> Array:
    w = centred(w, None if w_zero is None else _spread(w_zero, w, 0))
    group, depth = attributes.get("group", 1), sizes.product(w.shape[1:])
    if w.shape[1] <= (FEW_CHANNELS if group == 1 else 1) and depth <= EXACT_DEPTH:
        steps = as_float(x) if x_zero is None else as_float(x) - as_float(x_zero)
        return convolve(steps, as_float(w), np.float32, **attributes).astype(np.int32)
    if x.dtype != dtypes.UINT8 or x_zero is None or x_zero.size != 1:
        return convolve(centred(x, x_zero), w, np.int32, **attributes)
    # As in MatMulInteger, the zero point is taken out of the product. It is then what pads the image.
    offsets = convert(x_zero, dtypes.INT32) * w.sum(tuple(range(1, w.ndim)), np.int32)
    fill = x_zero if xp.is_traced(x_zero) or x_zero.any() else None
    return convolve(x, w, np.int32, fill, **attributes) - per_channel(offsets, x.ndim)


@op("QLinearConv", 10)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    sums = add_bias(conv_integer(x, w, x_zero, w_zero, **attributes), bias)
    return quantised(as_float(sums) * per_channel(x_scale * w_scale / y_scale, x.ndim), y_zero, y_zero.dtype)
