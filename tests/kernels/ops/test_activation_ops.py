import numpy as np
from graphs import assert_same, normal
from node_lists import assert_refused, check_nodes, floats, run_nodes


def test_activations_stay_finite_far_from_zero(device):
    nodes = """
        a = Sigmoid(x) b = Softplus(x) c = Mish(x) d = Elu(x) e = Selu(x) f = Celu<alpha=2.0>(x)
        g = Gelu(x) h = Gelu<approximate="tanh">(x) i = HardSwish(x) j = Softsign(x) k = Softmax(x)
    """
    check_nodes(nodes, {"x": floats(-1e4, -100, -1, 0, 0.5, 100, 1e4)}, device, opset=20)


def test_the_softmax_family_flattens_before_opset_13(device):
    nodes = "a = Softmax(x) b = LogSoftmax<axis=0>(x) c = Hardmax<axis=-2>(x) d = Softmax<axis=2>(x)"
    check_nodes(nodes, {"x": normal(2, 3, 4)}, device, opset=11)


def test_log_softmax_keeps_tiny_values_and_counts_ties(device):
    x = floats([0, -30, -np.inf], [1, 1, -np.inf])
    want = floats([-np.exp(-30), -30, -np.inf], [-np.log(2), -np.log(2), -np.inf])
    check_nodes("y = LogSoftmax(x)", {"x": x}, device, [want], atol=0)


def test_prelu_slopes_go_by_channel_before_opset_7(device):
    x, slope = normal(2, 3, 3), floats(1, 2, 3)
    want = np.where(x < 0, x * slope[:, None], x)
    check_nodes("y = PRelu(x, slope)", {"x": x}, device, [want], opset=6, slope=slope)


def test_the_softmax_family_takes_an_empty_axis():
    x = normal(3, 0)
    assert_same(run_nodes("a = Softmax(x) b = LogSoftmax(x) c = Hardmax(x)", {"x": x}), [x, x, x])


def test_an_unknown_approximation_is_refused():
    assert_refused("none or tanh", 'y = Gelu<approximate="fast">(x)', {"x": normal(2)}, opset=20)
