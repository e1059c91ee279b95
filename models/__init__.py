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
    """The relative L2 error of one array, as `onnx_exec.accuracy` defines it."""
    # The exporters import this package in an environment that lacks what onnx_exec needs.
    from onnx_exec import accuracy

    return accuracy.relative_error(got, np.asarray(want))
