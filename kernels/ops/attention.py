"""Softmax attention and rotary embeddings. Heads are laid out [batch, head, position, feature]."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.linear import transposed
from onnx_exec.kernels.ops.registry import op


def split_heads(x: Array, heads: int | None) -> Array:
    """From [batch, position, head * feature]. A tensor of rank 4 is split already."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads:
        raise ValueError(f"shape {x.shape} does not split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Array) -> Array:
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def after_past(past: Array | None, new: Array) -> Array:
    return new if past is None else np.concatenate([past, new], 2)


class HeadGroups:
    """Query heads that share a key head get an axis of their own, so keys and values only broadcast."""

    def __init__(self, query_heads: Size, key_heads: Size) -> None:
        if query_heads % key_heads:
            raise ValueError(f"{query_heads} query heads cannot share {key_heads} key heads evenly")
        self.query_heads, self.key_heads = query_heads, key_heads

    def split(self, x: Array) -> Array:
        if self.query_heads == self.key_heads:
            return x
        batch, heads, *rest = (1,) * (4 - x.ndim) + x.shape
        groups = (1, 1) if heads == 1 else (self.key_heads, heads // self.key_heads)
        return x.reshape(batch, *groups, *rest)

    def join(self, x: Array) -> Array:
        return x.reshape(x.shape[0], self.query_heads, *x.shape[-2:])


def _scaled_scores(q: Array, k: Array, scale: float | None) -> Array:
    scores = xp.matmul(q, transposed(k), dtypes.widened(q.dtype))
    return scores * (int(q.shape[-1]) ** -0.5 if scale is None else scale)


def attend(
    q: Array,
    k: Array,
    v: Array,
    masks: Sequence[Array] = (),
    scale: float | None = None,
    softcap: float = 0.0,
) -> tuple[Array, list[Array]]:
    """The attended values, and the scores when scaled, capped, masked and normalised.

    A boolean mask says which keys take part, and any other is added. A query with no key gives zeros.
    """
    groups = HeadGroups(q.shape[1], k.shape[1])
    scaled = _scaled_scores(groups.split(q), groups.split(k), scale)
    masked = capped = np.tanh(scaled / softcap) * softcap if softcap else scaled
    allowed = []
    for mask in map(groups.split, masks):
        if mask.dtype == dtypes.BOOL:
            masked = np.where(mask, masked, -np.inf)
        else:
            mask = mask.astype(masked.dtype, copy=False)
            masked, mask = masked + mask, mask != -np.inf
        allowed.append(mask.reshape(mask.shape or 1))
    if masked.shape != scaled.shape:
        raise ValueError(f"a mask does not broadcast to scores of shape {groups.join(scaled).shape}")
    weights = xp.softmax(masked, -1)
    y = xp.matmul(weights, wide(groups.split(v)))
    if masks:
        has_keys = functools.reduce(np.logical_and, allowed).any(-1, keepdims=True)
        y, weights = np.where(has_keys, y, 0), np.where(has_keys, weights, 0)
    y = y.astype(q.dtype, copy=False)
    return groups.join(y), [groups.join(stage) for stage in (scaled, capped, masked, weights)]


def band_masks(queries: Size, keys: Size, offset: Array, left: int = -1, right: int = -1) -> list[Array]:
    """Which keys lie at most `left` before and `right` after each query; -1 sets no limit.

    `offset` is the position of the first query: a scalar tensor, or one per batch.
    """
    positions = xp.arange(queries, np.int32)[:, None] + offset.astype(np.int32).reshape(-1, 1, 1, 1)
    columns = xp.arange(keys, np.int32)
    masks = [columns >= positions - left] if left >= 0 else []
    return [*masks, columns <= positions + right] if right >= 0 else masks


def length_mask(keys: Size, lengths: Array) -> Array:
    """Which keys lie within each batch's length."""
    return xp.arange(keys, lengths.dtype) < lengths.reshape(-1, 1, 1, 1)


def _padded_mask(mask: Array, keys: Size) -> Array:
    """A mask that is too short shuts out the keys that it lacks."""
    if mask.ndim == 0 or mask.shape[-1] == keys:
        return mask
    if mask.shape[-1] > keys:
        raise ValueError(f"a mask of shape {mask.shape} is longer than the {keys} keys")
    pads = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
    if mask.dtype == dtypes.BOOL:
        return xp.pad(mask, pads, False)
    return xp.pad(mask.astype(np.float32), pads, -np.inf)


@op("Attention", 23)
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    outputs: int,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Array, ...]:
    """The softmax is in float32 for narrow inputs, whatever `softmax_precision` allows."""
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    q = split_heads(query, q_num_heads)
    k = after_past(past_key, split_heads(key, kv_num_heads))
    v = after_past(past_value, split_heads(value, kv_num_heads))
    queries, keys = q.shape[2], k.shape[2]

    masks = [] if mask is None else [_padded_mask(mask, keys)]
    offset = xp.from_sizes(0 if past_key is None else past_key.shape[2])
    if lengths is not None:
        masks.append(length_mask(keys, lengths))
        offset = lengths - xp.from_sizes(queries) if past_key is None else offset
    masks += band_masks(queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)

    y, stages = attend(q, k, v, masks, scale, softcap)
    y = merge_heads(y) if query.ndim == 3 else y
    return (y, k, v, stages[qk_matmul_output_mode].astype(q.dtype)) if outputs > 3 else (y, k, v)


@op("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    score_mod: Callable[[Array], list[Array]] | None = None,
    prob_mod: Callable[[Array], list[Array]] | None = None,
    softmax_precision: int | None = None,
) -> Array:
    groups = HeadGroups(q.shape[1], k.shape[1])
    scores = groups.join(_scaled_scores(groups.split(q), groups.split(k), scale))
    precision = dtypes.from_onnx(softmax_precision) if softmax_precision else scores.dtype
    if score_mod:
        (scores,) = score_mod(scores.astype(precision))
    weights = xp.softmax(wide(scores), -1)
    if prob_mod:
        (weights,) = prob_mod(weights.astype(precision))
    weights = wide(weights)
    y = xp.matmul(groups.split(weights), groups.split(v).astype(weights.dtype))
    return groups.join(y).astype(q.dtype)


@op("RotaryEmbedding", 23, widen=True)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if cos.shape[-1] * 2 != width:
        raise ValueError(f"a cache of shape {cos.shape} cannot rotate {width} features")
    if positions is not None:
        cos, sin = xp.take(cos, positions, 0), xp.take(sin, positions, 0)
    cos, sin = cos[:, None], sin[:, None]
    if interleaved:
        real, imaginary = heads[..., 0:width:2], heads[..., 1:width:2]
    else:
        real, imaginary = heads[..., : width // 2], heads[..., width // 2 : width]
    pairs = np.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1 if interleaved else -2)
    y = np.concatenate([pairs.reshape(*heads.shape[:3], width), heads[..., width:]], -1)
    return merge_heads(y) if x.ndim == 3 else y
