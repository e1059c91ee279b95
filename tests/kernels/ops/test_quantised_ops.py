import numpy as np
from graphs import normal
from node_lists import assert_refused, check_nodes, floats


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def test_long_integer_sums_are_exact(device):
    a, b = codes(2, 3, 4096) | 128, codes(4096, 5, dtype=np.int8) | 64
    rows, columns = np.arange(3, dtype=np.uint8), np.arange(-128, -123, dtype=np.int8)
    want = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    nodes = "y = MatMulInteger(a, b, rows, columns)"
    check_nodes(nodes, {"a": a}, device, [want], b=b, rows=rows, columns=columns)


def test_convolution_pads_with_the_zero_point_and_scales_each_channel(device):
    nodes = """
        a = QLinearConv<pads=[1, 1, 1, 1], group=2>(x, step, zero, w, steps, w_zero, step, zero, bias)
        b = ConvInteger<pads=[1, 0, 1, 2], group=2>(x, w, zero, w_zero)
    """
    constants = {"step": np.float32(0.5), "steps": floats(1, 2, 3, 4) / 1024, "w": codes(4, 2, 3, 3)}
    constants |= {"zero": np.uint8(120), "w_zero": np.uint8(131), "bias": np.arange(4, dtype=np.int32) * 999}
    check_nodes(nodes, {"x": codes(1, 4, 5, 5)}, device, **constants)


def test_the_last_block_may_be_short(device):
    nodes = """
        q = QuantizeLinear<block_size=2, axis=-1>(x, scales, zeros)
        y = DequantizeLinear<block_size=2, axis=-1>(q, scales, zeros)
    """
    constants = {"scales": abs(normal(2, 3)) / 50, "zeros": codes(2, 3, dtype=np.int8)}
    check_nodes(nodes, {"x": normal(2, 5)}, device, opset=21, **constants)


def test_dynamic_quantisation_of_zeros(device):
    check_nodes("y, scale, zero = DynamicQuantizeLinear(x)", {"x": floats(0, 0, 0)}, device)


def test_scales_must_fit_the_axis():
    assert_refused(r"shape \[3\], not \[2\]", "y = QuantizeLinear(x, s)", {"x": normal(2, 3)}, s=floats(1, 2))


def test_packed_blocks_that_cannot_be_decoded():
    node = 'y = DequantizePacked<format="gguf:{}", shape=[32]>(x)'
    assert_refused("takes 18 bytes, not 17", node.format("q4_0"), {"x": codes(17)}, opset=29)
    assert_refused("cannot decode", node.format("q8_1"), {"x": codes(36)}, opset=29)
