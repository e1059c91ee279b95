"""The linear and support-vector models of ai.onnx.ml, and the score transforms that trees use too.

The standard says little about two-class models. There we follow onnxruntime, which converters target.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.ml_features import ml_op, strings_or_integers

Floats = Sequence[float]


def _probit(chance: float) -> float:
    return NormalDist().inv_cdf(chance) if 0 < chance < 1 else {0.0: -np.inf, 1.0: np.inf}.get(chance, np.nan)


def transformed(scores: Array, post_transform: str) -> Array:
    match post_transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return xp.sigmoid(scores)
        case "SOFTMAX":
            return xp.softmax(scores, -1)
        case "SOFTMAX_ZERO":
            zero = abs(scores) <= 1e-7
            return np.where(zero, 0, xp.softmax(np.where(zero, -np.inf, scores), -1))
        case "PROBIT":
            return np.vectorize(_probit, [scores.dtype])(np.asarray(scores))
    raise ValueError(f"post_transform {post_transform!r} is unknown")


def feature_rows(x: Array, dtype: Any = np.float32) -> Array:
    return (x[None] if x.ndim == 1 else x).astype(dtype, copy=False)


def _table(numbers: Floats, rows: int) -> np.ndarray:
    return np.array(numbers, np.float32).reshape(rows, -1)


@ml_op("LinearRegressor")
def linear_regressor(
    x: Array,
    *,
    coefficients: Floats,
    intercepts: Floats = (0,),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Array:
    scores = xp.matmul(feature_rows(x), _table(coefficients, targets).T) + _table(intercepts, 1)
    return transformed(scores, post_transform)


@ml_op("LinearClassifier")
def linear_classifier(
    x: Array,
    *,
    coefficients: Floats,
    intercepts: Floats = (0,),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    labels = strings_or_integers(classlabels_strings, classlabels_ints)
    targets = len(coefficients) // x.shape[-1]
    scores = linear_regressor(x, coefficients=coefficients, intercepts=intercepts, targets=targets)
    if targets == 1 and len(labels) == 2:
        winners = (scores[:, 0] > 0).astype(np.int64)
        scores = np.concatenate([1 - scores if post_transform == "NONE" else -scores, scores], 1)
    else:
        winners = scores.argmax(1)
    return xp.take(labels, winners, 0), transformed(scores, post_transform)


def _kernel(
    x: Array, support_vectors: Floats, kernel_type: str = "LINEAR", kernel_params: Floats = (0, 0, 0)
) -> Array:
    """The kernel of each row with each support vector."""
    x, (gamma, constant, degree) = feature_rows(x), kernel_params
    vectors = _table(support_vectors, len(support_vectors) // x.shape[1])
    if kernel_type == "RBF":
        # Centred, so that features far from zero do not cancel in the expanded square.
        x, vectors = x - vectors.mean(0), vectors - vectors.mean(0)
    products = xp.matmul(x, vectors.T)
    match kernel_type:
        case "LINEAR":
            return products
        case "POLY":
            return (gamma * products + constant) ** degree
        case "SIGMOID":
            return np.tanh(gamma * products + constant)
        case "RBF":
            distances = (x * x).sum(1, keepdims=True) - 2 * products + (vectors * vectors).sum(1)
            return np.exp(-gamma * distances)
    raise ValueError(f"kernel_type {kernel_type!r} is unknown")


@ml_op("SVMRegressor")
def svm_regressor(
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    **kernel: Any,
) -> Array:
    features = _kernel(x, **kernel) if n_supports else x
    scores = linear_regressor(features, coefficients=coefficients, intercepts=rho[:1])
    if one_class:
        return np.where(scores > 0, np.float32(1), np.float32(-1))
    return transformed(scores, post_transform)


def _coupled(chances: np.ndarray, classes: int) -> np.ndarray:
    """Class probabilities from those of each pair: the second method of Wu, Lin and Weng (2004)."""
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(chances), classes, classes))
    beats[:, first, second], beats[:, second, first] = chances, 1 - chances
    quadratic = np.eye(classes) * (beats * beats).sum(1)[:, None] - beats * beats.swapaxes(1, 2)
    # Adding a matrix of ones keeps the minimum on the simplex, and makes the system regular.
    solution = np.linalg.solve(quadratic + 1, np.ones((classes, 1)))[..., 0]
    return (solution / solution.sum(1, keepdims=True)).astype(np.float32)


@ml_op("SVMClassifier")
def svm_classifier(
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
    **kernel: Any,
) -> tuple[Array, Array]:
    """One against one, as libsvm does it. Without support vectors, one linear score per class."""
    labels = strings_or_integers(classlabels_strings, classlabels_ints)
    classes = len(labels)
    if not sum(vectors_per_class):
        scores = linear_regressor(x, coefficients=coefficients, intercepts=rho[:1], targets=classes)
        return xp.take(labels, scores.argmax(1), 0), transformed(scores, post_transform)
    first, second = (side[:, None] for side in np.triu_indices(classes, 1))
    owners, duals = np.repeat(np.arange(classes), vectors_per_class), _table(coefficients, classes - 1)
    weights = duals[second[:, 0] - 1] * (owners == first) + duals[first[:, 0]] * (owners == second)
    scores = xp.matmul(_kernel(x, **kernel), weights.T) + _table(rho, 1)
    votes = (np.where(scores[..., None] > 0, first, second) == np.arange(classes)).sum(1)
    if prob_a:
        chances = transformed(-(scores * _table(prob_a, 1) + _table(prob_b, 1)), "LOGISTIC")
        scores = _coupled(np.asarray(chances, np.float64).clip(1e-7, 1 - 1e-7), classes)
    elif classes == 2:
        scores = np.concatenate([-scores, scores], 1)
    return xp.take(labels, votes.argmax(1), 0), transformed(scores, post_transform)
