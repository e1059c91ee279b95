import numpy as np
from graphs import assert_same, normal
from node_lists import assert_refused, check_nodes, floats, ints, run_nodes


def test_integer_reductions_keep_their_type(device):
    nodes = """
        a = ReduceSum(x, axes) b = ReduceMean(x, axes) c = ReduceProd(x, axes) d = ReduceMax(x, axes)
        e = ReduceMin<keepdims=0>(x) f = ReduceL1(x, axes) g = ReduceSumSquare(x, axes)
    """
    check_nodes(nodes, {"x": np.int32([[-7, 2, 1], [3, 4, 4]])}, device, axes=ints(-1))


def test_no_axes_still_applies_the_elementwise_part(device):
    x = normal(2, 3)
    nodes = "a = ReduceL1<noop_with_empty_axes=1>(x) b = ReduceSumSquare<noop_with_empty_axes=1>(x)"
    check_nodes(nodes, {"x": x}, device, [abs(x), x * x])


def test_log_sum_exp_takes_large_and_infinite_values(device):
    x = floats([1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [-np.inf, 2])
    want = floats(1000 + np.log(2), -np.inf, np.inf, 2)
    check_nodes("y = ReduceLogSumExp<keepdims=0>(x, axes)", {"x": x}, device, [want], axes=ints(1))


def test_half_precision_sums_are_wide(device):
    feeds = {"x": np.full(4096, 100, np.float16)}
    check_nodes("a = ReduceMean(x) b = ReduceL2(x)", feeds, device, [np.float16([100]), np.float16([6400])])


def test_ties_and_running_totals(device):
    nodes = """
        a = ArgMax<axis=1>(x) b = ArgMax<axis=-1, select_last_index=1>(x) c = ArgMin<keepdims=0>(x)
        d = CumSum<exclusive=1, reverse=1>(x, axis)
    """
    check_nodes(nodes, {"x": np.int32([[5, 5, 1], [5, 2, 7]])}, device, axis=np.int64(-1))


def test_top_k_orders_extreme_integers():
    x = ints(-(2**63), 2**63 - 1, 0, 2**63 - 1)
    got = run_nodes("top, at = TopK(x, k) low, low_at = TopK<largest=0>(x, k)", {"x": x}, k=ints(3))
    assert_same(got, [x[[1, 3, 2]], ints(1, 3, 2), x[[0, 2, 1]], ints(0, 2, 1)])


def test_top_k_refuses_more_than_there_is():
    assert_refused("k is 3", "top, at = TopK(x, k)", {"x": floats(1, 2)}, k=ints(3))
