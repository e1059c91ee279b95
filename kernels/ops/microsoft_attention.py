"""onnxruntime's fused forms of attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size
from onnx_exec.kernels.ops.attention import (
    after_past,
    attend,
    band_masks,
    length_mask,
    merge_heads,
    rotary_embedding,
    split_heads,
)
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.microsoft import plus
from onnx_exec.kernels.ops.microsoft_quantised import matmul_integer_to_float
from onnx_exec.kernels.ops.quantised import MICROSOFT
from onnx_exec.kernels.ops.registry import op


def _refuse(**features: Any) -> None:
    """Raise if any of these attributes is set, or any of these inputs is given."""
    used = [name for name, x in features.items() if (x != 0 if isinstance(x, int) else x is not None)]
    if used:
        raise ValueError(
            f"{', '.join(used)} is not supported; use the model from before onnxruntime fused it"
        )


def _kept_keys(mask: Array, batch: Size, keys: Size) -> Array:
    """From lengths, from ends followed by starts, or from a mask of ones and zeros."""
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    if mask.ndim == 1 and mask.size == batch:
        return length_mask(keys, mask)
    if mask.ndim == 1 and mask.size == 2 * batch:
        ends, starts = np.split(mask, 2)
        return length_mask(keys, ends) & ~length_mask(keys, starts)
    raise ValueError(f"a mask of shape {mask.shape} is not supported")


def _masked_attention(
    q: Array,
    k: Array,
    v: Array,
    padding: Array | None,
    bias: Array | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Array:
    queries, keys = q.shape[2], k.shape[2]
    masks = [] if bias is None else [bias]
    if padding is not None:
        kept = _kept_keys(padding, q.shape[0], keys)
        masks.append(np.where(kept, np.float32(0), np.float32(mask_filter_value)))
    if unidirectional:
        masks += band_masks(queries, keys, xp.from_sizes(keys - queries), right=0)
    return merge_heads(attend(q, k, v, masks, scale or None)[0])


def _self_attention(
    projected: Array,
    padding: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    outputs: int,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> Array:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    cuts = np.cumsum(qkv_hidden_sizes[:2]).tolist() if qkv_hidden_sizes else 3
    q, k, v = (split_heads(part, num_heads) for part in np.split(projected, cuts, 2))
    if past is not None:
        k, v = after_past(past[0], k), after_past(past[1], v)
    y = _masked_attention(q, k, v, padding, bias, **attributes)
    return (y, np.stack([k, v])) if outputs > 1 else y


@op("Attention", domain=MICROSOFT)
def fused_attention(
    x: Array,
    w: Array,
    bias: Array | None = None,
    padding: Array | None = None,
    past: Array | None = None,
    score_bias: Array | None = None,
    past_length: Array | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> Array:
    projected = plus(xp.matmul(x, w), bias)
    return _self_attention(projected, padding, past, score_bias, outputs=outputs, **attributes)


@op("QAttention", domain=MICROSOFT, widen=True)
def quantised_attention(
    x: Array,
    w: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    padding: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    past: Array | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> Array:
    projected = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(projected, padding, past, None, outputs=outputs, **attributes)


@op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    padding: Array | None = None,
    score_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Array, Array, Array]:
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)

    def unstacked(x: Array) -> list[Array]:
        """From [batch, position, head, part, feature]."""
        return [x[:, :, :, part].reshape(*x.shape[:2], -1) for part in range(x.shape[3])]

    parts = unstacked(query) if key is None else [query, *(unstacked(key) if value is None else [key, value])]
    if bias is not None:
        # Keys and values that come split into heads are a cache, which has its bias already.
        width = parts[0].shape[2]
        biases = bias[:width], bias[width : 2 * width], bias[2 * width :]
        parts = [part + own if part.ndim == 3 else part for part, own in zip(parts, biases)]
    q, k, v = (split_heads(part, num_heads) for part in parts)
    k, v = after_past(past_key, k), after_past(past_value, v)
    return _masked_attention(q, k, v, padding, score_bias, **attributes), k, v


def _rotated(x: Array, cos: Array, sin: Array, positions: Array, **attributes: Any) -> Array:
    """The cache's width says how many features turn."""
    width = 2 * cos.shape[1]
    y = rotary_embedding(wide(x), wide(cos), wide(sin), positions, rotary_embedding_dim=width, **attributes)
    return y.astype(x.dtype, copy=False)


@op("RotaryEmbedding", domain=MICROSOFT)
def fused_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Array:
    """A single position is that of the first token."""
    _refuse(is_packed_batching=is_packed_batching, scale=None if scale == 1 else scale)
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + xp.arange(x.shape[-2])
    if rotary_embedding_dim:
        cos, sin = cos[:, : rotary_embedding_dim // 2], sin[:, : rotary_embedding_dim // 2]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return _rotated(x, cos, sin, positions, interleaved=interleaved, num_heads=heads)


def _appended(past: Array | None, new: Array, starts: Array, total: Size) -> Array:
    """The cache, grown to hold `total` positions, with each batch's new ones written from its start."""
    past = new[:, :, :0] if past is None else past
    capacity, count = sizes.maximum(past.shape[2], total), new.shape[2]
    offsets = (xp.arange(capacity, np.int32) - starts[:, None])[:, None, :, None]
    rows = np.minimum(np.maximum(offsets[..., 0], 0), xp.from_sizes(count - 1, np.int32))
    placed = xp.index(new, (xp.arange(new.shape[0])[:, None, None], xp.arange(new.shape[1])[:, None], rows))
    placed = np.where(offsets < xp.from_sizes(count, np.int32), placed, np.zeros((), new.dtype))
    grown = xp.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)])
    return np.where(offsets < 0, grown, placed)


@op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    score_bias: Array | None = None,
    *later_inputs: Array | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    **_for_later_inputs: Any,
) -> tuple[Array, Array, Array]:
    names = "head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"
    _refuse(**dict(zip(names, later_inputs)), smooth_softmax=smooth_softmax == 1)
    _refuse(sliding_window_cache=sliding_window_cache)
    if key is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = np.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    queries, total, lengths = q.shape[2], total_length.item(), last_positions.reshape(-1) + 1
    # A first prompt starts at zero, however much of it is padding.
    starts = np.maximum(lengths - xp.from_sizes(queries, np.int32), 0)
    if do_rotary:
        positions = starts[:, None] + xp.arange(queries, np.int32) if positions is None else positions
        q, k = (_rotated(x, cos, sin, positions, interleaved=rotary_interleaved) for x in (q, k))
    k, v = _appended(past_key, k, starts, total), _appended(past_value, v, starts, total)

    left = local_window_size - 1 if local_window_size > 0 else -1
    masks = [length_mask(total, lengths), *band_masks(queries, total, starts, left, 0 if causal else -1)]
    masks += [] if score_bias is None else [score_bias]
    used = np.s_[:, :, :total]
    y, _ = attend(q, xp.index(k, used), xp.index(v, used), masks, scale or None, softcap)
    return merge_heads(y), k, v
