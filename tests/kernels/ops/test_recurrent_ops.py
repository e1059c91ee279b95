import numpy as np
import pytest
from graphs import assert_same, normal, parse, reference
from node_lists import assert_refused, check_nodes
from targets import variant_of

from onnx_exec import InferenceSession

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


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_one_loop_serves_every_length_and_batch(cpu, plans, operator, gates):
    """The second layer reads the first one's result, which must outlive all its own turns."""
    text = f"""g (float[T, B, 3] x, int32[B] lengths) => (y, h, last) {{
        a, h = {operator}<hidden_size = {HIDDEN}, direction = "bidirectional">(x, w, r, b, lengths)
        c = ReduceSum<keepdims = 0>(a, one)  d = Slice(c, zero, three, two)
        y, last = {operator}<hidden_size = {HIDDEN}, direction = "bidirectional">(d, w, r)
    }}"""
    # With larger weights the recurrence is chaotic, and magnifies any engine's rounding.
    small = {name: w / 2 for name, w in weights(gates, 2).items()}
    model = parse(text, **small, zero=[0], one=[1], two=[2], three=[3])
    session = InferenceSession(model, cpu, small_work_on_host=False)
    for steps, batch in (5, 2), (9, 3), (300, 7), (2, 2), (17, 20):
        feeds = {"x": normal(steps, batch, 3), "lengths": (np.arange(batch) * 7 % steps + 1).astype(np.int32)}
        assert_same(session.run(None, feeds), reference(model, feeds))
    assert len(plans) == 2
    steps = session.profile(feeds)
    assert {step.engine for step in steps} == {"opencl"}
    assert sum(step.detail.startswith("loop of") for step in steps) == 4


def test_a_plan_that_cannot_loop_unrolls_short_sequences_and_leaves_long_ones_to_the_host(cpu):
    device, nodes = variant_of(cpu, "width16_on_buffers"), f"y = LSTM<hidden_size={HIDDEN}>(x, w, r, b)"
    check_nodes(nodes, {"x": normal(3, 1, 3)}, device, **weights(4, 1))
    check_nodes(nodes, {"x": normal(130, 1, 3)}, device, on_host=["LSTM"], **weights(4, 1))


@pytest.mark.parametrize("attribute", ['direction="bidirectional"', "hidden_size=9", 'activations=["Cube"]'])
def test_refusals(attribute):
    message = attribute.split("=")[0].rstrip("s")
    assert_refused(message, f"y = RNN<{attribute}>(x, w, r)", {"x": normal(2, 1, 3)}, **weights(1, 1))
