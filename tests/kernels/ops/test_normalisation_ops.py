import numpy as np
from graphs import normal
from node_lists import check_nodes, run_nodes


def test_normalisations(device):
    nodes = """
        a = BatchNormalization<epsilon=0.1>(x, scale, bias, bias, variance)
        b = InstanceNormalization(x, scale, bias)
        c = LRN<size=3, alpha=0.5>(x)
        d = LpNormalization<axis=1, p=1>(x)
        e = MeanVarianceNormalization<axes=[1, 3]>(x)
    """
    weights = {"scale": normal(4), "bias": normal(4, seed=1), "variance": normal(4, seed=2) ** 2}
    check_nodes(nodes, {"x": normal(2, 4, 3, 5)}, device, opset=9, **weights)


def test_batch_normalization_per_element(device):
    nodes = "y = BatchNormalization<spatial=0>(x, p, p, p, p)"
    check_nodes(nodes, {"x": normal(2, 3, 4)}, device, opset=7, p=abs(normal(3, 4)))


def test_group_normalization_18_scales_each_group(device):
    x, scale = normal(2, 6, 5), normal(2)
    groups = x.reshape(2, 2, 15)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = ((standard + 1) * scale[:, None]).reshape(x.shape)
    check_nodes("y = GroupNormalization<num_groups=2>(x, s, s)", {"x": x}, device, [want], s=scale)


def test_float16_statistics_are_float32(device):
    x = np.array([[1000, -1000]], np.float16)
    want = [x / np.float16(1000), np.zeros((1, 1), np.float32), np.full((1, 1), 1e-3, np.float32)]
    nodes = "y, mean, inverse = LayerNormalization(x, ones)"
    check_nodes(nodes, {"x": x}, device, want, ones=np.ones(2, np.float16))


def test_lrn_of_an_empty_batch():
    (y,) = run_nodes("y = LRN<size=3>(x)", {"x": normal(0, 4, 3, 3)})
    assert y.shape == (0, 4, 3, 3)
