"""Convolutions and pools."""

import numpy as np
import pytest
from graphs import normal
from node_lists import assert_refused, check_nodes, floats


def test_convolutions_pad_stride_and_group(device):
    nodes = """
        a = Conv<auto_pad="SAME_UPPER", strides=[2, 3], group=2>(x, w, bias)
        b = Conv<auto_pad="SAME_LOWER", strides=[2, 1], group=2>(x, w)
        c = Conv<auto_pad="VALID", dilations=[2, 1], group=2>(x, w)
        d = Conv<pads=[0, 3, 2, 1], group=2>(x, w, bias)
    """
    check_nodes(nodes, {"x": normal(2, 4, 8, 7)}, device, w=normal(6, 2, 3, 2), bias=normal(6))


def test_transposed_convolutions(device):
    nodes = """
        a = ConvTranspose<strides=[2, 3], group=2, pads=[1, 0, 3, 1]>(x, w, bias)
        b = ConvTranspose<strides=[3, 2], dilations=[2, 3], output_padding=[2, 1], pads=[5, 0, 0, 0]>(x, w)
        c = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER", group=4>(x, w)
        d = ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)
        e = ConvTranspose<strides=[2, 2], output_shape=[10, 8]>(x, w)
        f = ConvTranspose<strides=[4, 5]>(x, w)
    """
    check_nodes(nodes, {"x": normal(2, 4, 5, 4)}, device, w=normal(4, 3, 3, 2), bias=normal(6))


@pytest.mark.parametrize("spatial", [(6,), (3, 4, 2)])
def test_transposed_convolution_with_weights_fed_at_run_time(device, spatial):
    rank = len(spatial)
    nodes = f"y = ConvTranspose<strides={[2] * rank}, dilations={[3] * rank}, pads={[1] * 2 * rank}>(x, w)"
    check_nodes(nodes, {"x": normal(1, 2, *spatial), "w": normal(2, 3, *[2] * rank)}, device)


def test_pools_in_ceil_mode_start_no_window_in_the_padding(device):
    window = "kernel_shape=[3, 2], strides=[3, 2], pads=[1, 1, 2, 1], ceil_mode=1"
    nodes = f"""
        a = AveragePool<{window}>(x)
        b = AveragePool<{window}, count_include_pad=1>(x)
        c = AveragePool<{window}, dilations=[2, 3]>(x)
        d = AveragePool<{window}, dilations=[2, 3], count_include_pad=1>(x)
        e = MaxPool<{window}>(x)
        f = LpPool<{window}, p=3>(x)
        g = AveragePool<kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_LOWER">(x)
    """
    check_nodes(nodes, {"x": normal(1, 3, 8, 7)}, device, opset=19)


def test_indices_of_maxima_count_planes_and_take_the_first_tie(device):
    nodes = """
        a, rows = MaxPool<kernel_shape=[2, 3], pads=[1, 1, 1, 1], dilations=[2, 1]>(x)
        b, columns = MaxPool<kernel_shape=[2, 2], strides=[2, 1], storage_order=1>(x)
        c, where = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        d = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(c, where)
    """
    check_nodes(nodes, {"x": np.rint(normal(2, 3, 4, 6))}, device)


def test_global_pools(device):
    check_nodes("a = GlobalMaxPool(x) b = GlobalLpPool<p=3>(x)", {"x": normal(2, 3, 4, 5)}, device)


def test_a_float16_average_does_not_overflow(device):
    x = np.full((1, 1, 4), 60000, np.float16)
    want = [floats(60000).astype(np.float16).reshape(1, 1, 1)] * 2
    check_nodes("a = AveragePool<kernel_shape=[4]>(x) b = GlobalAveragePool(x)", {"x": x}, device, want)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Conv<kernel_shape=[2, 2]>(x, w)", "kernel_shape"),
        ("y = Conv<pads=[1, 1]>(x, w)", "need 4 pads"),
        ('y = Conv<auto_pad="SAME">(x, w)', "auto_pad"),
        ("y = Conv<strides=[0, 1]>(x, w)", "positive"),
        ("y = Conv(x, w, bias)", "2 output channels"),
        ("y = ConvTranspose<group=3>(x, w)", "3 groups"),
        ("y = ConvTranspose<pads=[9, 9, 9, 9]>(x, w)", "crop more"),
        ("y = MaxPool<kernel_shape=[2]>(x)", "1-D window"),
    ],
)
def test_attributes_that_contradict_the_shapes(nodes, message):
    assert_refused(message, nodes, {"x": normal(1, 2, 5, 5)}, w=normal(2, 2, 3, 3), bias=normal(1))
