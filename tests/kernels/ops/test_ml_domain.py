"""The ai.onnx.ml operators that ONNX's suite leaves out, against onnxruntime."""

import numpy as np
import pytest
from graphs import assert_same, normal, reference
from onnx import TensorProto, helper

import onnx_exec
from onnx_exec.errors import ModelError

X = normal(12, 3)
GAPS = np.where(normal(12, 3, seed=1) > 1, np.nan, X)
WORDS = np.array([["b", "z"], ["a", "b"]], object)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX"]
# A tree of depth two, a stump, and a lone leaf.
TREES = {
    "nodes_treeids": [0, 0, 0, 0, 0, 1, 1, 1, 2],
    "nodes_nodeids": [0, 1, 2, 3, 4, 0, 1, 2, 0],
    "nodes_modes": ["BRANCH_LEQ", "BRANCH_GT", "LEAF", "LEAF", "LEAF", "BRANCH_LT", "LEAF", "LEAF", "LEAF"],
    "nodes_featureids": [0, 1, 0, 0, 0, 2, 0, 0, 0],
    "nodes_values": [0.1, -0.2, 0, 0, 0, 0.3, 0, 0, 0],
    "nodes_truenodeids": [1, 3, 0, 0, 0, 1, 0, 0, 0],
    "nodes_falsenodeids": [2, 4, 0, 0, 0, 2, 0, 0, 0],
    "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 1, 0, 0, 0],
}


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


def votes(prefix, ids, weights):
    lists = {"treeids": [0, 0, 0, 1, 1, 2], "nodeids": [2, 3, 4, 1, 2, 0], "ids": ids, "weights": weights}
    return {**TREES, **{f"{prefix}_{name}": value for name, value in lists.items()}}


def model_of(op, inputs, attributes, version=3):
    def declare(name, x):
        if isinstance(x, dict):
            key = TensorProto.STRING if isinstance(next(iter(x)), str) else TensorProto.INT64
            kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
            return helper.make_value_info(name, kind)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)

    outputs = ["label", "scores"] if op.endswith("Classifier") else ["y"]
    node = helper.make_node(op, inputs, outputs, domain="ai.onnx.ml", **attributes)
    declared = [declare(*item) for item in inputs.items()]
    graph = helper.make_graph([node], op, declared, map(helper.make_empty_tensor_value_info, outputs))
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def run(op, inputs, attributes, version=3):
    feeds = {f"x{n}": x for n, x in enumerate(inputs)}
    model = model_of(op, feeds, attributes, version)
    return onnx_exec.InferenceSession(model, "numpy").run(None, feeds), reference(model, feeds)


def agree(op, *inputs, version=3, atol=1e-5, **attributes):
    assert_same(*run(op, inputs, attributes, version), atol=atol)


def test_numeric_features():
    agree("Scaler", X, offset=floats(3), scale=floats(3, 1))
    agree("Scaler", np.arange(6).reshape(2, 3), offset=[1.5], scale=[2.0])
    agree("Imputer", GAPS, imputed_value_floats=floats(3), replaced_value_float=np.nan)
    agree("Imputer", np.arange(6).reshape(2, 3), imputed_value_int64s=[9], replaced_value_int64=4)
    agree("FeatureVectorizer", X, X, inputdimensions=[2, 5])
    agree("ArrayFeatureExtractor", X[0], np.array([[2], [0]]))
    for norm in ["MAX", "L1", "L2"]:
        agree("Normalizer", np.insert(X, 0, 0, axis=0), norm=norm)


def test_categories():
    pairs = {"cats_strings": ["a", "b"], "cats_int64s": [7, 3]}
    agree("CategoryMapper", WORDS, **pairs)
    agree("CategoryMapper", np.array([3, 4, 7]), default_string="?", **pairs)
    agree("LabelEncoder", WORDS, classes_strings=["a", "b"], version=1)
    names = {"keys_floats": [np.nan, 2], "values_strings": ["gap", "two"]}
    agree("LabelEncoder", np.float32([1, np.nan, 2]), version=4, **names)
    agree("OneHotEncoder", WORDS, cats_strings=["a", "b"])
    agree("OneHotEncoder", np.float32([3.5, 7, 1]), cats_int64s=[7, 3])


def test_maps():
    agree("DictVectorizer", {"b": 1.5, "z": 2.0}, string_vocabulary=["a", "b"])
    agree("CastMap", {3: 1.5, 1: -2.5}, cast_to="TO_INT64")
    agree("CastMap", {3: 1.5, 1: -2.5}, cast_to="TO_STRING")
    agree("CastMap", {3: 1.5, 1: -2.5}, map_form="SPARSE", max_map=5)
    ours, theirs = run("ZipMap", [X], {"classlabels_strings": ["a", "b", "c"]})
    assert ours == theirs


@pytest.mark.parametrize("transform", [*TRANSFORMS, "SOFTMAX_ZERO"])
def test_linear_models(transform):
    weights = {"coefficients": floats(9), "intercepts": floats(3), "post_transform": transform}
    agree("LinearRegressor", X, targets=3, **weights)
    agree("LinearClassifier", X, classlabels_strings=["a", "b", "c"], **weights)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_linear_classifier_with_one_score(transform):
    weights = {"coefficients": floats(3), "intercepts": [0.1], "post_transform": transform}
    agree("LinearClassifier", X, classlabels_ints=[4, 9], **weights)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    machine = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 2], "support_vectors": floats(15)}
    agree("SVMRegressor", X, n_supports=5, coefficients=floats(5), rho=[0.2], **machine)
    agree("SVMRegressor", X, n_supports=5, coefficients=floats(5), rho=[0.2], one_class=1, **machine)
    two = {"classlabels_ints": [0, 1], "vectors_per_class": [3, 2], "coefficients": floats(5), "rho": [0.2]}
    three = {"classlabels_ints": [5, 6, 7], "vectors_per_class": [2, 1, 2], "coefficients": floats(10)}
    agree("SVMClassifier", X, **two, **machine)
    agree("SVMClassifier", X, rho=floats(3), **three, **machine)
    # libsvm's iteration, which onnxruntime uses, stops within 0.005 of the solution that we compute.
    agree("SVMClassifier", X, prob_a=[-1.5], prob_b=[0.1], atol=5e-3, **two, **machine)
    platt = {"prob_a": floats(3, 1), "prob_b": floats(3, 2)}
    agree("SVMClassifier", X, rho=floats(3), atol=5e-3, **platt, **three, **machine)


def test_support_vector_machines_without_vectors():
    agree("SVMRegressor", X, coefficients=floats(3), rho=[0.2], kernel_params=[0.0, 0, 0])
    weights = {"coefficients": floats(9), "rho": [0.2], "kernel_params": [0.0, 0, 0]}
    agree("SVMClassifier", X, classlabels_ints=[5, 6, 7], **weights)


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(function):
    forest = votes("target", [0, 1, 0, 0, 0, 1], floats(6))
    agree(
        "TreeEnsembleRegressor",
        GAPS,
        n_targets=2,
        aggregate_function=function,
        base_values=floats(2),
        **forest,
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_tree_classifier(transform):
    forest = votes("class", [0, 1, 2, 1, 0, 2], floats(6))
    labels = {"classlabels_strings": ["a", "b", "c"], "post_transform": transform}
    agree("TreeEnsembleClassifier", GAPS, base_values=floats(3), **labels, **forest)


def test_two_class_trees_with_one_score():
    margins, chances = (
        votes("class", [0] * 6, floats(6)),
        votes("class", [0] * 6, [0.1, 0.4, 0, 0.3, 0, 0.05]),
    )
    agree("TreeEnsembleClassifier", X, classlabels_int64s=[0, 1], **chances)
    boosted = {"post_transform": "LOGISTIC", "base_values": [0.3]}
    agree("TreeEnsembleClassifier", X, classlabels_int64s=[0, 1], **boosted, **margins)
    agree("TreeEnsembleClassifier", X, classlabels_int64s=[0, 1], **margins)


@pytest.mark.parametrize(("child", "message"), [(0, "cycle"), (8, "does not have")])
def test_broken_trees_are_refused(child, message):
    forest = {**votes("target", [0] * 6, floats(6)), "nodes_truenodeids": [child, 3, 0, 0, 0, 1, 0, 0, 0]}
    model = model_of("TreeEnsembleRegressor", {"x": X}, {"n_targets": 1, **forest})
    with pytest.raises(ModelError, match=message):
        onnx_exec.InferenceSession(model, "numpy").run(None, {"x": X})
