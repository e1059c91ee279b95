"""Real pretrained models and real inputs, for the demo, the tests and the benchmarks."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from models.cache import Unavailable, cached
from models.catalog import MODELS, labels
from models.images import PHOTOGRAPH, Size

__all__ = ["NAMES", "PHOTOGRAPH", "Unavailable", "fetch", "inputs", "labels", "relative_error"]

NAMES = tuple(MODELS)


def fetch(name: str) -> Path:
    """Return the model's file, downloading or exporting it on first use. May raise `Unavailable`."""
    model = MODELS[name]
    return cached(name + model.suffix, model.recipe)


def inputs(name: str, batch: int = 1, **sizes: Size) -> dict[str, np.ndarray]:
    """Return a feed for the model. Text models take `length=`, and PP-OCR takes `size=(height, width)`."""
    return MODELS[name].inputs(batch, **sizes)


def relative_error(got: ArrayLike, want: ArrayLike) -> float:
    """The L2 norm of the difference over that of `want`. Unequal shapes are an error, never broadcast."""
    actual, expected = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {actual.shape}, want {expected.shape}")
    scale = max(float(np.linalg.norm(expected.ravel())), 1e-30)
    error = float(np.linalg.norm((actual - expected).ravel())) / scale
    # NaN would slip through max() over several outputs.
    return np.inf if np.isnan(error) else error
