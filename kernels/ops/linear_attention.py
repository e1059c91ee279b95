"""The operators of linear-attention layers, which carry a state from call to call."""

import numpy as np

from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.arrays.recurrence import time_steps
from onnx_exec.kernels.ops.activations import sigmoid
from onnx_exec.kernels.ops.attention import after_past, merge_heads, split_heads
from onnx_exec.kernels.ops.convolution import conv
from onnx_exec.kernels.ops.registry import op

# Whether each update rule takes a decay, and a beta.
UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@op("CausalConvWithState", 27, widen=True)
def causal_conv_with_state(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    if activation not in ("none", "silu", "swish"):
        raise ValueError(f"activation is {activation!r}, not none, silu or swish")
    history = (w.shape[2] - 1) * dilation
    if past is not None and past.shape[2] != history:
        raise ValueError(f"past_state of shape {past.shape} should hold {history} samples")
    samples = xp.pad(x, [(0, 0), (0, 0), (history, 0)]) if past is None else after_past(past, x)
    y = conv(samples, w, bias, group=int(w.shape[0]), dilations=[dilation])
    return y if activation == "none" else y * sigmoid(y), xp.index(samples, np.s_[:, :, x.shape[2] :])


@op("LinearAttention", 27)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    outputs: int,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
) -> tuple[Array, ...]:
    if UPDATE_RULES.get(update_rule) != (decay is not None, beta is not None):
        raise ValueError(f"update_rule {update_rule!r} does not fit the presence of decay and beta")
    heads, output_heads = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    if heads % kv_num_heads or output_heads % heads or output_heads % q_num_heads:
        raise ValueError(
            f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads do not share evenly"
        )
    q = np.repeat(split_heads(query.astype(np.float32), q_num_heads), output_heads // q_num_heads, 1)
    k = np.repeat(split_heads(key.astype(np.float32), kv_num_heads), heads // kv_num_heads, 1)
    v = split_heads(value.astype(np.float32), heads)
    batch, _, length, key_width = k.shape
    q = q.reshape(batch, heads, output_heads // heads, length, key_width) * (scale or int(key_width) ** -0.5)
    kept = None if decay is None else np.exp(split_heads(decay.astype(np.float32), heads))
    rates = None if beta is None else split_heads(beta.astype(np.float32), beta.shape[2])

    shape = (batch, heads, key_width, v.shape[3])
    state = xp.full(shape, 0, np.float32) if past is None else past.astype(np.float32)
    rows = [xp.full([batch, output_heads, 0, v.shape[3]], 0, np.float32)]
    trajectory = [xp.full([batch, 0, *shape[1:]], 0, np.float32)]
    for step in time_steps(length, query, key, value, past, decay, beta):
        if kept is not None:
            state = state * kept[:, :, step, :, None]
        update = v[:, :, step, None]
        if rates is not None:
            update = rates[:, :, step, None] * (update - xp.matmul(k[:, :, step, None], state))
        state = state + k[:, :, step, :, None] * update
        rows.append(xp.matmul(q[:, :, :, step], state).reshape(batch, output_heads, 1, v.shape[3]))
        if outputs > 2:
            trajectory.append(state[:, None])

    state_type = query.dtype if past is None else past.dtype
    y = merge_heads(np.concatenate(rows, 2)).astype(query.dtype)
    return y, state.astype(state_type), np.concatenate(trajectory, 1).astype(state_type)
