"""From a classifier's scores to its likeliest classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_exec.errors import InputError
from onnx_exec.ir import dtypes


class Prediction(NamedTuple):
    class_index: int
    label: str
    probability: float


def scores_among(outputs: Sequence[Any], labels: Sequence[str] | None) -> np.ndarray:
    """Of one item's outputs, the first that has a score for each label, or else the first of numbers."""
    tensors = [x for x in outputs if isinstance(x, np.ndarray) and x.size and x.dtype != dtypes.STRING]
    if not tensors:
        raise InputError("Classes come from an output that is a tensor of scores, and the model has none.")
    return next((x for x in tensors if x.size == len(labels or ())), tensors[0])


def check_label_count(classes: int, labels: Sequence[str]) -> None:
    if classes != len(labels) or not labels:
        hint = " Perhaps one of them has a background class or a heading first."
        raise InputError(
            f"The model scores {classes} classes, but there are {len(labels)} labels. "
            f"Give one label a line, in the model's order.{hint * (abs(classes - len(labels)) == 1)}"
        )


def top_classes(scores: np.ndarray, labels: Sequence[str] | None, count: int = 5) -> list[Prediction]:
    """The likeliest classes of one item. Scores go through softmax unless they are probabilities already."""
    values = np.asarray(scores, np.float64).ravel()
    if labels is not None:
        check_label_count(len(values), labels)
    if not np.isfinite(values.max()):
        raise InputError(
            "The model's scores hold NaN or infinity. Check the input, or use check_finite to find the step."
        )
    if scores.dtype in (np.uint8, np.int8):
        # A quantised softmax counts in steps of 1/256, up from the type's lowest value.
        steps = (values - np.iinfo(scores.dtype).min) / 256
        values = steps if steps.sum() <= 1.1 else values
    if values.min() < 0 or values.max() > 1:
        values = np.exp(values - values.max())
        values /= values.sum()
    best = np.argsort(-values, kind="stable")[:count].tolist()
    return [Prediction(index, labels[index] if labels else "", float(values[index])) for index in best]
