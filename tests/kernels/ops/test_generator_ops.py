import numpy as np
from graphs import assert_same, normal
from node_lists import assert_refused, check_nodes, floats, ints, run_nodes

from onnx_exec.kernels.ops.generators import constant_of_shape, range_


def test_ranges_of_large_integers_and_of_fractions():
    assert_same([range_(*ints(2**62, 2**62 + 3, 2))], [ints(2**62, 2**62 + 2)])
    assert_same([range_(*floats(1, 0.1, -0.25))], [floats(1, 0.75, 0.5, 0.25)])
    assert_same([range_(*ints(5, 1, 1))], [ints()])


def test_a_range_must_advance():
    assert_refused("delta cannot be zero", "y = Range(x, x, x)", {"x": np.array(0)})


def test_constant_of_shape_takes_no_memory():
    assert constant_of_shape(ints(10**6, 10**6)).strides == (0, 0)


def test_a_diagonal_may_be_data(device):
    nodes = "a = Trilu(x, k) b = Trilu<upper=0>(x, k)"
    check_nodes(nodes, {"x": normal(2, 3, 4), "k": np.array(-1)}, device)


def test_one_hot_counts_from_the_end_only_since_opset_11():
    nodes, constants = "y = OneHot(x, depth, values)", {"depth": floats(2), "values": floats(0, 1)}
    feeds = {"x": ints(-1, 0, 2)}
    assert_same(run_nodes(nodes, feeds, 9, **constants), [floats([0, 0], [1, 0], [0, 0])])
    assert_same(run_nodes(nodes, feeds, 11, **constants), [floats([0, 1], [1, 0], [0, 0])])
