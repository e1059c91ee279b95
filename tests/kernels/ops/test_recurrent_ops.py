import numpy as np
import pytest
from graphs import normal
from node_lists import assert_refused, check_nodes

HIDDEN = 4


def weights(gates, directions):
    rows = gates * HIDDEN
    shapes = {"w": (rows, 3), "r": (rows, HIDDEN), "b": (2 * rows,), "p": (3 * HIDDEN,)}
    return {name: normal(directions, *shape, scale=0.5) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("RNN", 1, 'activations=["LeakyRelu", "Elu"], activation_alpha=[0.3, 0.7]'),
        ("GRU", 3, "clip=0.8"),
        ("GRU", 3, "linear_before_reset=1"),
        ("LSTM", 4, "clip=0.8"),
        ("LSTM", 4, "input_forget=1"),
        ("LSTM", 4, 'activations=["HardSigmoid", "Softsign", "Relu", "Sigmoid", "Tanh", "Tanh"]'),
    ],
)
def test_both_directions_over_sequences_of_different_lengths(device, operator, gates, attributes):
    results, extra = ("y, h, c", ", start, p") if operator == "LSTM" else ("y, h", "")
    nodes = f"""{results} = {operator}<hidden_size={HIDDEN}, direction="bidirectional", {attributes}>
        (x, w, r, b, lengths, start{extra})"""
    feeds = {"x": normal(3, 2, 3), "lengths": np.array([3, 2], np.int32), "start": normal(2, 2, HIDDEN)}
    check_nodes(nodes, feeds, device, **weights(gates, 2))


def test_a_long_sequence_runs_on_the_host(device):
    nodes = f"y = LSTM<hidden_size={HIDDEN}>(x, w, r, b)"
    check_nodes(nodes, {"x": normal(130, 1, 3)}, device, on_host=["LSTM"], **weights(4, 1))


@pytest.mark.parametrize("attribute", ['direction="bidirectional"', "hidden_size=9", 'activations=["Cube"]'])
def test_refusals(attribute):
    message = attribute.split("=")[0].rstrip("s")
    assert_refused(message, f"y = RNN<{attribute}>(x, w, r)", {"x": normal(2, 1, 3)}, **weights(1, 1))
