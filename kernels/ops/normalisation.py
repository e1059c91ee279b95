"""Normalisations. Statistics are at least float32, whatever `stash_type` allows."""

from typing import Any

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.shapes import axis_index
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Window
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.pooling import spatial_axes
from onnx_exec.kernels.ops.registry import op
from onnx_exec.kernels.ops.windows import per_channel


def standardise(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """`x` with zero mean and unit variance over `axes`, then its mean and its inverse deviation."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    inverse_deviation = inverse_rms(centred, axes, epsilon)
    return centred * inverse_deviation, mean, inverse_deviation


def inverse_rms(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    return 1 / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)


def _trailing_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(axis_index(axis, x.ndim), x.ndim))


def _batch_normalise(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    factor = wide(scale) / np.sqrt(wide(variance) + epsilon)
    factor, mean, bias = (
        per_channel(wide(values), x.ndim) if values.ndim == 1 else wide(values)
        for values in (factor, mean, bias)
    )
    return ((wide(x) - mean) * factor + bias).astype(x.dtype, copy=False)


@op("BatchNormalization", 14)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array:
    """In training, the running statistics follow, and then the batch's own, which old opsets give out."""
    if not training_mode:
        return _batch_normalise(x, scale, bias, mean, variance, epsilon)
    axes = (0, *range(1 + mean.ndim, x.ndim))
    current = wide(x).mean(axes), wide(x).var(axes)
    running = [
        (wide(old) * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), current)
    ]
    y = _batch_normalise(x, scale, bias, *current, epsilon)
    return y, *running, *(statistic.astype(mean.dtype) for statistic in current)


@op("BatchNormalization")
def batch_normalization_by_outputs(
    *inputs: Array, outputs: int, epsilon: float = 1e-5, momentum: float = 0.9, **_: Any
) -> Array:
    """Asking for statistics means training. The parameters' own shape says what `spatial` does."""
    return batch_normalization(*inputs, epsilon=epsilon, momentum=momentum, training_mode=outputs > 1)


@op("InstanceNormalization", widen=True)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y, *_ = standardise(x, spatial_axes(x), epsilon)
    return y * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@op("GroupNormalization", 18, widen=True)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    """Scale and bias are per channel from opset 21, and per group before."""
    batch, channels, *spatial = x.shape
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"{channels} channels do not divide into {num_groups} groups")
    grouped = x.reshape(batch, num_groups, channels // num_groups, *spatial)
    y, *_ = standardise(grouped, spatial_axes(grouped), epsilon)
    shape = (num_groups, -1, *[1] * len(spatial))
    return (y * scale.reshape(shape) + bias.reshape(shape)).reshape(x.shape)


@op("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    """Standard from opset 17; onnxruntime's optimiser writes it into older files too."""
    y, mean, inverse_deviation = standardise(wide(x), _trailing_axes(x, axis), epsilon)
    y = y * wide(scale) if bias is None else y * wide(scale) + wide(bias)
    stash = dtypes.from_onnx(stash_type)
    return y.astype(x.dtype, copy=False), mean.astype(stash), inverse_deviation.astype(stash)


@op("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    """onnxruntime's name for RMSNormalization, which it writes into the standard domain."""
    inverse = inverse_rms(wide(x), _trailing_axes(x, axis), epsilon)
    return (wide(x) * inverse * wide(scale)).astype(scale.dtype, copy=False), inverse.astype(np.float32)


@op("RMSNormalization", 23)
def rms_normalization(x: Array, scale: Array, **attributes: Any) -> Array:
    return simplified_layer_normalization(x, scale, **attributes)[0]


@op("LpNormalization", widen=True)
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise ValueError(f"p is {p}, not 1 or 2")
    norm = abs(x).sum(axis, keepdims=True) if p == 1 else np.sqrt((x * x).sum(axis, keepdims=True))
    return x / np.where(norm == 0, 1, norm)


@op("MeanVarianceNormalization", 9, widen=True)
def mean_variance_normalization(x: Array, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    axes = tuple(axes) or None
    centred = x - x.mean(axes, keepdims=True)
    return centred / (np.sqrt((centred * centred).mean(axes, keepdims=True)) + epsilon)


@op("LRN", widen=True)
def lrn(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    rows = (x * x).reshape(x.shape[0], 1, x.shape[1], sizes.product(x.shape[2:]))
    window = Window((size, 1), (1, 1), (1, 1), (((size - 1) // 2, size // 2), (0, 0)))
    return x / (bias + alpha / size * xp.pool(rows, "add", window).reshape(x.shape)) ** beta
