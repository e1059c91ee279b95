"""The tree ensembles of ai.onnx.ml, on the host. All rows descend all trees together, a level at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.ml_features import ml_op, strings_or_integers
from onnx_exec.kernels.ops.ml_linear import feature_rows, transformed

# In the order in which TreeEnsemble numbers them.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_MEMBER, _LEAF = 6, 7


@dataclass
class _Forest:
    """Arrays with an entry per node. A reference to leaf `n` is written `~n`."""

    roots: np.ndarray
    features: np.ndarray
    modes: np.ndarray
    splits: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    missing_is_true: np.ndarray
    # Node and value of each set member, as the real and imaginary parts of one number.
    members: np.ndarray = field(default_factory=lambda: np.empty(0))

    def leaves(self, rows: np.ndarray) -> np.ndarray:
        """The leaf that each row reaches in each tree."""
        places = np.tile(self.roots, (len(rows), 1))
        for _ in range(len(self.modes) + 1):
            row, tree = np.nonzero(places >= 0)
            if not len(row):
                return ~places
            nodes = places[row, tree]
            passed = self._test(nodes, rows[row, self.features[nodes]])
            places[row, tree] = np.where(passed, self.if_true[nodes], self.if_false[nodes])
        raise ValueError("a tree has a cycle")

    def _test(self, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        passed, modes = np.isnan(values) & self.missing_is_true[nodes], self.modes[nodes]
        for mode in np.flatnonzero(np.bincount(modes)):
            if mode == _MEMBER:
                passed |= np.isin(nodes + 1j * values, self.members)
            else:
                passed |= (modes == mode) & _COMPARISONS[mode](values, self.splits[nodes])
        return passed


def _aggregate(
    leaves: np.ndarray, voters: np.ndarray, targets: Any, weights: Any, count: int, function: str
) -> np.ndarray:
    """Combine the votes of the leaves reached. Vote `n` is `weights[n]`, from `voters[n]` to `targets[n]`."""
    combine = {"SUM": np.add, "AVERAGE": np.add, "MIN": np.fmin, "MAX": np.fmax}[function]
    known, places = np.unique(voters, return_inverse=True)
    # The last row is for leaves that have no vote.
    votes = np.full((len(known) + 1, count), 0.0 if combine is np.add else np.nan)
    combine.at(votes, (places, targets), weights)
    reached = np.where(np.isin(leaves, known), np.searchsorted(known, leaves), -1)
    scores = np.stack([combine.reduce(column[reached], 1) for column in votes.T], 1)
    return np.where(np.isnan(scores), 0, scores) / (leaves.shape[1] if function == "AVERAGE" else 1)


def _missing_is_true(attributes: dict[str, Any]) -> np.ndarray:
    flags = attributes.get("nodes_missing_value_tracks_true") or [0] * len(attributes["nodes_modes"])
    return np.array(flags, bool)


@ml_op("TreeEnsemble", 5)
def tree_ensemble(
    x: Array, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **attributes: Any
) -> Array:
    def children(side: str) -> np.ndarray:
        ids = np.array(attributes[f"nodes_{side}nodeids"])
        return np.where(attributes[f"nodes_{side}leafs"], ~ids, ids)

    modes, values = attributes["nodes_modes"], attributes.get("membership_values", np.empty(0))
    ends = np.isnan(values)
    forest = _Forest(
        np.array(attributes["tree_roots"]),
        np.array(attributes["nodes_featureids"]),
        modes,
        attributes["nodes_splits"],
        children("true"),
        children("false"),
        _missing_is_true(attributes),
        np.flatnonzero(modes == _MEMBER)[ends.cumsum()[~ends]] + 1j * values[~ends],
    )
    leaves, weights = forest.leaves(np.asarray(x)), attributes["leaf_weights"]
    votes = np.arange(len(weights)), attributes["leaf_targetids"], weights
    scores = _aggregate(leaves, *votes, n_targets, _AGGREGATES[aggregate_function])
    return transformed(scores, _TRANSFORMS[post_transform]).astype(x.dtype)


def _numbers(attributes: dict[str, Any], name: str) -> np.ndarray:
    return np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), np.float64)


def _older_scores(x: Array, attributes: dict[str, Any], prefix: str, count: int, function: str) -> np.ndarray:
    """The older operators list leaves among the nodes, and refer to a node by its tree and id."""
    trees, ids = np.array(attributes["nodes_treeids"]), np.array(attributes["nodes_nodeids"])
    codes = {name: code for code, name in enumerate([*_MODES, "LEAF"])}
    modes = np.array([codes[name] for name in attributes["nodes_modes"]])
    keys = (trees << 32) + ids
    order = np.argsort(keys)

    def children(side: str) -> np.ndarray:
        wanted = np.where(modes == _LEAF, keys, (trees << 32) + attributes[f"nodes_{side}nodeids"])
        found = order.take(np.searchsorted(keys, wanted, sorter=order), mode="clip")
        if (keys[found] != wanted).any():
            raise ValueError("a branch leads to a node that its tree does not have")
        return np.where(modes[found] == _LEAF, ~found, found)

    roots = np.unique(trees, return_index=True)[1]
    forest = _Forest(
        np.where(modes[roots] == _LEAF, ~roots, roots),
        np.array(attributes["nodes_featureids"]),
        modes,
        _numbers(attributes, "nodes_values"),
        children("true"),
        children("false"),
        _missing_is_true(attributes),
    )
    rows = feature_rows(np.asarray(x), x.dtype if dtypes.is_float(x.dtype) else np.float32)
    voters = (np.array(attributes[f"{prefix}_treeids"]) << 32) + attributes[f"{prefix}_nodeids"]
    votes = voters, attributes[f"{prefix}_ids"], _numbers(attributes, f"{prefix}_weights")
    return _aggregate(keys[forest.leaves(rows)], *votes, count, function)


@ml_op("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Array,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Array:
    scores = _older_scores(x, attributes, "target", n_targets, aggregate_function)
    base = _numbers(attributes, "base_values")
    return transformed(scores + base if base.size else scores, post_transform).astype(np.float32)


@ml_op("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Array,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[Array, Array]:
    labels = strings_or_integers(classlabels_strings, classlabels_int64s)
    scores = _older_scores(x, attributes, "class", len(labels), "SUM")
    base = _numbers(attributes, "base_values")
    if len(labels) == 2 and len(set(attributes["class_ids"])) == 1:
        # The one score is that of the second class: a probability if it can be, or else a margin.
        score = scores.sum(1) + base[-1:].sum()
        is_probability = post_transform == "NONE" and (_numbers(attributes, "class_weights") >= 0).all()
        scores = np.stack([1 - score if is_probability else -score, score], 1)
    elif base.size:
        scores = scores + base
    return labels[scores.argmax(1)], transformed(scores, post_transform).astype(np.float32)
