"""The fused float operators that onnxruntime's optimiser leaves in files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.activations import gelu, swish
from onnx_exec.kernels.ops.convolution import conv
from onnx_exec.kernels.ops.linear import gemm, transposed
from onnx_exec.kernels.ops.normalisation import (
    group_normalization,
    layer_normalization,
    simplified_layer_normalization,
)
from onnx_exec.kernels.ops.quantised import MICROSOFT
from onnx_exec.kernels.ops.recurrent import named_activation
from onnx_exec.kernels.ops.registry import op


def plus(x: Array, addend: Array | None) -> Array:
    return x if addend is None else x + addend


@op("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Array:
    y = plus(conv(x, w, bias, **attributes), residual)
    if activation == "Clip":
        low, high = activation_params
        return np.clip(y, low, high)
    parameters = {"alpha": list(activation_params[:1]), "beta": list(activation_params[1:])}
    return named_activation(activation, **parameters)(y) if activation else y


@op("FusedGemm", domain=MICROSOFT)
def fused_gemm(*inputs: Array, activation: str = "", **attributes: Any) -> Array:
    parameters = {
        name: [attributes.pop(f"activation_{name}")]
        for name in ("alpha", "beta", "gamma")
        if f"activation_{name}" in attributes
    }
    y = gemm(*inputs, **attributes)
    return named_activation(activation, **parameters)(y) if activation else y


@op("TransposeMatMul", domain=MICROSOFT)
@op("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    a, b = np.moveaxis(a, 0, -2) if transBatchA else a, np.moveaxis(b, 0, -2) if transBatchB else b
    y = xp.matmul(transposed(a) if transA else a, transposed(b) if transB else b, dtypes.widened(a.dtype))
    return (y if alpha == 1 else y * alpha).astype(a.dtype, copy=False)


@op("Gelu", domain=MICROSOFT, widen=True)
@op("BiasGelu", domain=MICROSOFT, widen=True)
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(plus(x, bias))


@op("FastGelu", domain=MICROSOFT, widen=True)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(plus(x, bias), approximate="tanh")


@op("QuickGelu", domain=MICROSOFT, widen=True)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return swish(x, alpha=alpha)


@op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = plus(x, bias) + skip
    return *layer_normalization(total, scale, shift, epsilon=epsilon), total


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = plus(x, bias) + skip
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return y, np.zeros_like(inverse), inverse, total


@op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    tokens: Array,
    segments: Array | None,
    token_table: Array,
    position_table: Array,
    segment_table: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    """The normalised embeddings, how many tokens each row of the mask keeps, and the embeddings' sum."""
    positions = xp.arange(tokens.shape[1]) if positions is None else positions
    total = xp.take(token_table, tokens, 0) + xp.take(position_table, positions, 0)
    if segments is not None:
        total = total + xp.take(segment_table, segments, 0)
    lengths = xp.full(tokens.shape[:1], 0, np.int32) if mask is None else (mask == 1).sum(1, dtype=np.int32)
    return layer_normalization(total, scale, shift, epsilon=epsilon)[0], lengths, total


@op("GroupNorm", domain=MICROSOFT, widen=True)
def group_norm(
    x: Array,
    scale: Array,
    shift: Array,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Array:
    channels = -1 if channels_last else 1
    y = group_normalization(np.moveaxis(x, channels, 1), scale, shift, num_groups=groups, epsilon=epsilon)
    return np.moveaxis(swish(y) if activation else y, 1, channels)
