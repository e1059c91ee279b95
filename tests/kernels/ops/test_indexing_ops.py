import numpy as np
import pytest
from graphs import assert_same, normal
from node_lists import assert_refused, check_nodes, floats, ints, run_nodes, strings


def test_indices_may_be_negative_and_fewer_than_the_data(device):
    nodes = """
        a = Gather<axis=-1>(x, at) b = GatherElements<axis=1>(x, at) c = GatherND(x, at)
        d = ScatterElements<axis=1, reduction="add">(x, at, b) e = ScatterND<reduction="max">(x, at, c)
    """
    check_nodes(nodes, {"x": normal(3, 4), "at": ints([-1, -1], [0, 2])}, device)


def test_gather_nd_keeps_batches_apart(device):
    feeds = {"x": normal(2, 3, 4, 5), "at": np.arange(12).reshape(2, 3, 2, 1) % 4}
    check_nodes("y = GatherND<batch_dims=2>(x, at)", feeds, device)


def test_scatter_mean_rounds_down_without_overflow(device):
    feeds = {"x": np.int8([100, -1, 7]), "at": ints(0, 0, 1), "new": np.int8([100, 101, -2])}
    want = [np.int8([100, -2, 7])]
    check_nodes('y = ScatterElements<reduction="mean">(x, at, new)', feeds, device, want, opset=29)


def test_an_index_with_no_coordinates_addresses_everything(device):
    feeds = {"x": floats(1, 2), "new": floats([10, 20], [100, 200])}
    nodes = 'y = ScatterND<reduction="add">(x, at, new)'
    check_nodes(nodes, feeds, device, [floats(111, 222)], opset=29, at=ints([], []))


def test_unique_rows_of_strings():
    x = strings(["b", "a"], ["a", "c"], ["b", "a"])
    got = run_nodes("y, first, inverse, counts = Unique<axis=0, sorted=0>(x)", {"x": x})
    assert_same(got, [x[:2], ints(0, 1), ints(0, 1, 0), ints(2, 1)])


@pytest.mark.parametrize(
    "node", ["Gather(x, at)", "GatherElements(x, at)", "GatherND(x, at)", "ScatterElements(x, at, x)"]
)
def test_an_index_out_of_range_is_refused(node):
    assert_refused("out of range", f"y = {node}", {"x": floats(1), "at": ints(1)})
