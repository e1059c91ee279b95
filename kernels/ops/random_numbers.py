"""The random operators and Dropout. They draw on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.registry import op

Random = Callable[[float | None], np.random.Generator]


def _typed(values: Any, dtype: int | None, like: Array = None) -> Array:
    return np.asarray(values).astype(dtypes.from_onnx(dtype) if dtype else like.dtype)


@op("RandomNormal")
@op("RandomNormalLike")
def random_normal(
    like: Array = None,
    *,
    random: Random,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    like = xp.full(shape, 0, np.float32) if like is None else like
    return _typed(mean + scale * random(seed).standard_normal(like.shape), dtype, like)


@op("RandomUniform")
@op("RandomUniformLike")
def random_uniform(
    like: Array = None,
    *,
    random: Random,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    like = xp.full(shape, 0, np.float32) if like is None else like
    return _typed(random(seed).uniform(low, high, like.shape), dtype, like)


@op("Bernoulli", 15)
def bernoulli(chance: Array, *, random: Random, dtype: int | None = None, seed: float | None = None) -> Array:
    return _typed(random(seed).random(chance.shape) < chance.astype(np.float64), dtype, chance)


@op("Multinomial", 7)
def multinomial(
    logits: Array, *, random: Random, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Array:
    draws = random(seed).random((logits.shape[0], sample_size))
    bounds = xp.softmax(logits.astype(np.float64), 1).cumsum(1)
    classes = [np.searchsorted(row, draw * row[-1], side="right") for row, draw in zip(bounds, draws)]
    return _typed(classes, dtype).reshape(draws.shape)


@op("Dropout", 12)
def dropout(
    x: Array,
    ratio: Array = None,
    training: Array = None,
    *,
    random: Random,
    seed: int | None = None,
) -> tuple[Array, Array]:
    dropped = 0.0
    if training is not None and training.item():
        dropped = 0.5 if ratio is None else float(ratio.item())
    if dropped == 0:
        return x, xp.full(x.shape, True, bool)
    if not 0 < dropped < 1:
        raise ValueError(f"the ratio must be in [0, 1), not {dropped}")
    kept = random(seed).random(x.shape) >= dropped
    return (wide(x) * kept / (1 - dropped)).astype(x.dtype), kept


@op("Dropout")
def inference_dropout(x: Array, *, opset: int, **ignored: Any) -> tuple[Array, Array]:
    """Before opset 12 a model cannot ask for training. Before opset 10 the mask has the data's type."""
    return x, xp.full(x.shape, 1, bool if opset >= 10 else x.dtype)
