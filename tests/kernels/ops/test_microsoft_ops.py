"""The com.microsoft operators, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import check, normal, parse, reference
from node_lists import assert_refused, check_nodes, ints, model_of
from onnxruntime import quantization

import onnx_exec

TOKENS = normal(2, 3, 16)


def microsoft(nodes):
    return nodes.replace("= ", "= com.microsoft.")


def lengths(*values):
    return np.array(values, np.int32)


def test_fused_products_and_activations(device):
    nodes = """
        a = FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(x, w, bias)
        b = FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w, bias, a)
        c = FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1>(m, m, bias)
        d = FusedMatMul<transA=1, transBatchA=1, transBatchB=1, alpha=0.5>(x, x)
        e = Gelu(x) f = BiasGelu(x, bias) g = FastGelu(x, bias) h = QuickGelu<alpha=1.2>(x)
    """
    feeds = {"x": normal(2, 3, 5, 4), "m": normal(4, 6)}
    check_nodes(microsoft(nodes), feeds, device, w=normal(4, 3, 3, 3), bias=normal(4))


def test_fused_normalisations(device):
    nodes = """
        a, "", "", a_sum = SkipLayerNormalization(x, skip, scale, shift, bias)
        b, "", "", b_sum = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, scale, bias)
        c, kept, c_sum = EmbedLayerNormalization(ids, mask, table, table, table, scale, shift, mask)
    """
    feeds = {"x": TOKENS, "skip": normal(2, 3, 16, seed=1), "ids": lengths([4, 0, 2], [1, 3, 3])}
    feeds["mask"] = lengths([1, 1, 1], [1, 1, 0])
    vectors = {name: normal(16, seed=seed) for seed, name in enumerate(["scale", "shift", "bias"])}
    model = model_of(microsoft(nodes), feeds, table=normal(5, 16), **vectors)
    check(model, feeds, device)


def test_attention_with_each_kind_of_mask(device):
    nodes = """
        a = Attention<num_heads=2>(x, w, bias, ends)
        b = Attention<num_heads=2, scale=0.2>(x, w, bias, spans)
        c = Attention<num_heads=4, qkv_hidden_sizes=[12, 12, 24]>(x, w, bias, mask, "", scores)
        d, present = Attention<num_heads=2, unidirectional=1>(x, w, bias, "", past)
        e = MultiHeadAttention<num_heads=4>(x, x, x, bias, mask, scores)
        f, k, v = MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, bias, "", "", cache, cache)
        g = MultiHeadAttention<num_heads=2>(x, cache, cache, bias)
    """
    feeds = {"x": TOKENS, "ends": lengths(3, 2), "spans": lengths(3, 2, 1, 0), "scores": normal(1, 4, 3, 3)}
    feeds |= {
        "mask": lengths([1, 1, 0], [0, 1, 1]),
        "past": normal(2, 2, 2, 4, 8),
        "cache": normal(2, 2, 4, 8),
    }
    check_nodes(microsoft(nodes), feeds, device, w=normal(16, 48, scale=0.3), bias=normal(48))


def test_rotary_embeddings(device):
    nodes = """
        a = RotaryEmbedding(x, start, cos, sin)
        b = RotaryEmbedding<interleaved=1, num_heads=1, rotary_embedding_dim=8>(x, positions, cos, sin)
    """
    feeds = {"x": TOKENS, "start": ints(2), "positions": ints([0, 1, 2], [5, 3, 4])}
    check_nodes(microsoft(nodes), feeds, device, cos=np.cos(normal(8, 4)), sin=np.sin(normal(8, 4)))


@pytest.mark.parametrize(("queries", "cached", "last"), [(3, 0, (2, 2)), (1, 4, (4, 2)), (1, 8, (4, 2))])
def test_group_query_attention_fills_its_cache(device, queries, cached, last):
    heads = "num_heads=4, kv_num_heads=2"
    nodes = f"""
        a, a_k, a_v = GroupQueryAttention<{heads}, softcap=3.0>(q, k, v, past, past, last, total)
        b, b_k, b_v = GroupQueryAttention<{heads}, do_rotary=1, local_window_size=2>
            (packed, "", "", past, past, last, total, cos, sin)
    """
    widths = {"q": 64, "k": 32, "v": 32, "packed": 128}
    feeds = {name: normal(2, queries, width, seed=seed) for seed, (name, width) in enumerate(widths.items())}
    feeds |= {"past": normal(2, 2, cached, 16), "last": lengths(*last)}
    angles = normal(8, 8)
    constants = {"total": np.int32(max(last) + 1), "cos": np.cos(angles), "sin": np.sin(angles)}
    check_nodes(microsoft(nodes), feeds, device, **constants)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("rows", [1, 3])
def test_block_quantised_weights(device, bits, rows):
    product = f"MatMulNBits<K=40, N=5, bits={bits}, block_size=16>"
    nodes = f'a = {product}(x, w, scales) b = {product}(x, w, scales, zeros, "", bias)'
    random = np.random.default_rng(bits)
    constants = {"scales": normal(5, 3, scale=2.0**-bits), "bias": normal(5)}
    constants["w"] = random.integers(0, 256, (5, 3, 2 * bits), np.uint8)
    constants["zeros"] = random.integers(0, 256, (5, -(-3 * bits // 8)), np.uint8)
    check_nodes(microsoft(nodes), {"x": normal(2, rows, 40)}, device, **constants)


def test_one_row_leaves_quantised_weights_packed(cpu):
    nodes = microsoft("y = MatMulNBits<K=512, N=256, bits=4, block_size=32>(x, w, scales)")
    w, feeds = np.random.default_rng(0).integers(0, 256, (256, 16, 16), np.uint8), {"x": normal(1, 512)}
    session = check(model_of(nodes, feeds, w=w, scales=normal(256, 16, scale=0.01)), feeds, cpu)
    assert session.device_bytes < 1.5 * w.nbytes


def test_an_unsupported_feature_is_named():
    nodes = microsoft("y = Attention<num_heads=2, do_rotary=1>(x, w)")
    assert_refused("do_rotary is not supported", nodes, {"x": TOKENS}, w=normal(16, 48))


def network():
    text = """g (float[2, 3, 8, 8] x) => (float[2, 10] y, float[2, 4, 12] z) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w, bias) leaky = LeakyRelu(c) gate = Sigmoid(leaky)
        gated = Mul(leaky, gate) summed = Add(gated, leaky) joined = Concat<axis=1>(summed, gate)
        pooled = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(joined)
        means = GlobalAveragePool(pooled) flat = Flatten(means)
        dense = Gemm<transB=1>(flat, matrix, offsets) squashed = Sigmoid(dense) y = Softmax(squashed)
        rows = Reshape(pooled, shape) product = MatMul(rows, projection) z = Add(product, shift)
    }"""
    weights = {"w": normal(4, 3, 3, 3, scale=0.3), "bias": normal(4), "matrix": normal(10, 8)}
    weights |= {
        "offsets": normal(10),
        "shape": ints(2, 4, 32),
        "projection": normal(32, 12),
        "shift": normal(12),
    }
    return parse(text, **weights), {"x": normal(2, 3, 8, 8)}


def optimised(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    return onnx.load(target)


def assert_close(model, feeds, device, operators, tolerance):
    assert operators <= {node.op_type for node in model.graph.node}
    session = onnx_exec.InferenceSession(model, device, small_work_on_host=False)
    for got, want in zip(session.run(None, feeds), reference(model, feeds), strict=True):
        assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)
    assert device.kind == "numpy" or {step.engine for step in session.profile(feeds)} == {"opencl"}


def test_what_the_optimiser_writes(device, tmp_path):
    model, feeds = network()
    fused = optimised(model.SerializeToString(), tmp_path / "fused.onnx")
    assert_close(fused, feeds, device, {"FusedConv", "FusedGemm"}, 1e-5)


def test_what_the_static_quantiser_writes(device, tmp_path):
    model, feeds = network()

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    path = tmp_path / "quantised.onnx"
    form = {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(model, path, Calibration(), per_channel=True, reduce_range=True, **form)
    names = [
        "Conv",
        "LeakyRelu",
        "Sigmoid",
        "Mul",
        "Add",
        "Concat",
        "AveragePool",
        "GlobalAveragePool",
        "Softmax",
    ]
    assert_close(onnx.load(path), feeds, device, {"QGemm", *(f"QLinear{name}" for name in names)}, 1e-2)


def test_what_the_dynamic_quantiser_writes(device, tmp_path):
    text = """g (float[2, 3, 16] x) => (float[2, 3, 16] y, float[2, 3, 16] z, float[2, 1, 3, 4] h) {
        product = MatMul(x, square) y = Add(product, shift)
        z = com.microsoft.Attention<num_heads=2>(y, merged, bias)
        h = LSTM<hidden_size=4>(x, w, r)
    }"""
    shapes = {"square": (16, 16), "shift": (16,), "merged": (16, 48), "bias": (48,), "w": (1, 16, 16)}
    weights = {name: normal(*shape, scale=0.3) for name, shape in shapes.items()}
    path = tmp_path / "quantised.onnx"
    quantization.quantize_dynamic(parse(text, r=normal(1, 16, 4), **weights), path, reduce_range=True)
    operators = {"DynamicQuantizeMatMul", "QAttention", "DynamicQuantizeLSTM"}
    assert_close(optimised(path, tmp_path / "fused.onnx"), {"x": TOKENS}, device, operators, 2e-2)
