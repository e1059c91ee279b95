"""One small call of each operator that ONNX's suite does not reach, for `operator_table`."""

import numpy as np
from graphs import normal
from onnx import helper


def integers(*shape, dtype=np.uint8):
    return np.ones(shape, dtype)


SCALE, ZERO = np.float32(0.1), np.uint8(0)
GRID = [SCALE, ZERO]
ROW, TABLE, TOKENS, IMAGE = normal(4), normal(4, 4), normal(1, 2, 4), normal(1, 4, 2, 2)
QUANTISED_TABLE, QUANTISED_IMAGE = [integers(4, 4), *GRID], [integers(1, 4, 2, 2), *GRID]
WEIGHTS = {"coefficients": [1.0] * 4, "intercepts": [0.0]}
MACHINE = {"coefficients": [1.0, -1.0], "support_vectors": [1.0] * 8, "rho": [0.0]}
LEAF = {f"nodes_{name}": [0] for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")}
LEAF |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0]}
VOTE = {"treeids": [0], "nodeids": [0], "ids": [0], "weights": [1.0]}
GATES, GATE_GRID = integers(1, 4, 16), [np.float32([0.1]), np.uint8([0])]

# Domain, then operator names, then inputs and attributes.
PROBES = {
    "": {
        "MaxRoiPool": ([IMAGE, np.float32([[0, 0, 0, 1, 1]])], {"pooled_shape": [1, 1]}),
        "Multinomial RandomNormalLike RandomUniformLike Optional": ([TABLE], {}),
        "RandomNormal RandomUniform": ([], {"shape": [2]}),
        "SimplifiedLayerNormalization": ([TABLE, ROW], {}),
    },
    "ai.onnx.ml": {
        "CastMap": ([{1: 1.0}], {}),
        "CategoryMapper": ([np.array([1])], {"cats_int64s": [1], "cats_strings": ["a"]}),
        "DictVectorizer": ([{1: 1.0}], {"int64_vocabulary": [1]}),
        "FeatureVectorizer": ([TABLE], {"inputdimensions": [4]}),
        "Imputer": ([TABLE], {"imputed_value_floats": [1.0]}),
        "LinearClassifier": ([TABLE], {**WEIGHTS, "classlabels_ints": [0, 1]}),
        "LinearRegressor": ([TABLE], WEIGHTS),
        "Normalizer Scaler": ([TABLE], {}),
        "OneHotEncoder": ([TABLE], {"cats_int64s": [0, 1]}),
        "SVMClassifier": ([TABLE], {**MACHINE, "classlabels_ints": [0, 1], "vectors_per_class": [1, 1]}),
        "SVMRegressor": ([TABLE], {**MACHINE, "n_supports": 2}),
        "TreeEnsembleClassifier": (
            [TABLE],
            {**LEAF, **{f"class_{name}": x for name, x in VOTE.items()}, "classlabels_int64s": [0, 1]},
        ),
        "TreeEnsembleRegressor": (
            [TABLE],
            {**LEAF, **{f"target_{name}": x for name, x in VOTE.items()}, "n_targets": 1},
        ),
        "ZipMap": ([TABLE], {"classlabels_int64s": [0, 1, 2, 3]}),
    },
    "com.microsoft": {
        "Attention": ([TOKENS, normal(4, 12), normal(12)], {"num_heads": 2}),
        "BiasGelu FastGelu": ([TABLE, ROW], {}),
        "DequantizeLinear": (QUANTISED_TABLE, {}),
        "DynamicQuantizeLSTM": (
            [TOKENS, GATES, GATES, *[None] * 5, *GATE_GRID, *GATE_GRID],
            {"hidden_size": 4},
        ),
        "DynamicQuantizeMatMul": ([TABLE, *QUANTISED_TABLE], {}),
        "EmbedLayerNormalization": ([integers(1, 2, dtype=np.int32), None, TABLE, TABLE, None, ROW, ROW], {}),
        "FusedConv": ([IMAGE, IMAGE], {"activation": "Relu"}),
        "FusedGemm": ([TABLE, TABLE], {"activation": "Relu"}),
        "FusedMatMul TransposeMatMul": ([TABLE, TABLE], {}),
        "Gelu QuickGelu": ([TABLE], {}),
        "GroupNorm": ([IMAGE, ROW, ROW], {"groups": 2, "activation": 1, "channels_last": 0}),
        "GroupQueryAttention": (
            [TOKENS, TOKENS, TOKENS, None, None, np.int32([1]), np.int32(2)],
            {"num_heads": 2, "kv_num_heads": 2},
        ),
        "MatMulIntegerToFloat": ([integers(4, 4), integers(4, 4), SCALE, SCALE], {}),
        "MatMulNBits": ([normal(2, 16), integers(4, 1, 8), ROW], {"K": 16, "N": 4, "block_size": 16}),
        "MultiHeadAttention": ([TOKENS] * 3, {"num_heads": 2}),
        "NhwcMaxPool": (QUANTISED_IMAGE[:1], {"kernel_shape": [2, 2]}),
        "QAttention": ([integers(1, 2, 4), integers(4, 12), normal(12), SCALE, SCALE], {"num_heads": 2}),
        "QGemm": (QUANTISED_TABLE * 2, {}),
        "QLinearAdd QLinearMul QLinearConv": ([*QUANTISED_IMAGE * 2, *GRID], {}),
        "QLinearAveragePool": ([*QUANTISED_IMAGE, *GRID], {"kernel_shape": [2, 2]}),
        "QLinearConcat": ([*GRID, *QUANTISED_TABLE * 2], {"axis": 0}),
        "QLinearGlobalAveragePool QLinearLeakyRelu QLinearSigmoid": ([*QUANTISED_IMAGE, *GRID], {}),
        "QLinearSoftmax": ([*QUANTISED_TABLE, *GRID], {"opset": 13}),
        "QLinearWhere": ([TABLE > 0, *QUANTISED_TABLE * 2, *GRID], {}),
        "QuantizeLinear": ([TABLE, *GRID], {}),
        "RotaryEmbedding": ([TOKENS, np.array([[0, 1]]), normal(2, 2), normal(2, 2)], {}),
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": ([TOKENS, TOKENS, ROW], {}),
    },
}


def probes():
    """Pairs of a model and its inputs."""
    for domain, calls in PROBES.items():
        opsets = [helper.make_opsetid(domain, 1 if domain else 18)]
        for names, (inputs, attributes) in calls.items():
            feeds = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
            declared = [helper.make_empty_tensor_value_info(name) for name in [*feeds, "y"] if name]
            for name in names.split():
                node = helper.make_node(name, feeds, ["y"], domain=domain, **attributes)
                graph = helper.make_graph([node], name, declared[:-1], declared[-1:])
                yield helper.make_model(graph, opset_imports=opsets), [x for x in inputs if x is not None]
