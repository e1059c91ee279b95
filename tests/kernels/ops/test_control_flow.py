import numpy as np
import pytest
from graphs import check, normal, parse

import onnx_exec
from onnx_exec.errors import InputError, ModelError
from onnx_exec.runtime.discovery import select

DECAY = """g (float[3] x, float[3] gain) => (float[3] y, float[?, 3] all) {
    y, all = Loop(trips, , x) <body = f (int64 i, bool go, float[3] a) => (bool on, float[3] b, float[3] c) {
        on = Identity(go)
        b = Mul(a, gain)
        c = Neg(b)
    }>
}"""


@pytest.mark.parametrize(("trips", "on_host"), [(3, []), (40, ["Loop"])])
def test_only_a_short_loop_is_unrolled(device, trips, on_host):
    model = parse(DECAY, trips=np.int64(trips))
    check(model, {"x": normal(3), "gain": normal(3, seed=1, scale=0.5)}, device, on_host=on_host)


def test_a_loop_that_never_runs_gives_typed_empty_outputs(device):
    x = normal(3)
    session = onnx_exec.InferenceSession(parse(DECAY, trips=np.int64(0)), device)
    y, steps = session.run(None, {"x": x, "gain": x})
    assert (y.tolist(), steps.shape, steps.dtype) == (x.tolist(), (0, 3), np.float32)


def test_a_while_loop_follows_its_data(device):
    model = parse("""g (float x, bool start) => (float y) {
        y = Loop("", start, x) <body = step (int64 i, bool go, float a) => (bool on, float b) {
            b = Add(a, a)
            limit = Constant<value = float {100}>()
            on = Less(b, limit)
        }>
    }""")
    session = onnx_exec.InferenceSession(model, device)
    feeds = [{"x": np.array(x, np.float32), "start": np.array(True)} for x in (1, 30, 2**-40)]
    assert [session.run(None, feed)[0] for feed in feeds] == [128, 120, 128]


def test_an_endless_constant_loop_does_not_hang_the_load():
    model = parse(
        """g (bool spin) => (float y) {
            y = If(spin) <
                then_branch = forever () => (float a) {
                    a = Loop("", yes, one) <body = step (int64 i, bool go, float b) => (bool on, float c) {
                        on = Identity(go)
                        c = Neg(b)
                    }>
                },
                else_branch = never () => (float d) { d = Neg(one) }
            >
        }""",
        yes=True,
        one=np.float32(1),
    )
    assert onnx_exec.InferenceSession(model, "numpy").run(None, {"spin": np.array(False)}) == [-1]


def test_scan_axes_and_directions(device):
    model = parse("""g (float[2] s, float[2, 4] x, float[4, 2] z) => (float[2] last, float[2, 4] y) {
        last, y = Scan(s, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (float[2] a, float[2] b, float[2] c) => (float[2] d, float[2] e) {
                d = Add(a, b)
                e = Mul(d, c)
            }
        >
    }""")
    check(model, {"s": normal(2), "x": normal(2, 4), "z": normal(4, 2)}, device)


def test_scan_8_pads_short_sequences():
    model = parse(
        """g (int64[2] lengths, float[2, 1] s, float[2, 3, 1] x) => (float[2, 1] last, float[2, 3, 1] y) {
            last, y = Scan(lengths, s, x) <num_scan_inputs = 1, directions = [1],
                body = step (float[1] a, float[1] b) => (float[1] c, float[1] d) {
                    c = Add(a, b)
                    d = Neg(c)
                }>
        }""",
        opset=8,
    )
    check(model, {"lengths": np.array([3, 2]), "s": normal(2, 1), "x": normal(2, 3, 1)}, select("numpy"))


def test_sequence_positions_count_from_the_back_and_are_checked(device):
    model = parse("""g (float[3, 2] x, int64 at) => (float[3, 2] y) {
        rows = SplitToSequence<keepdims = 0>(x)
        row = SequenceAt(rows, at)
        fewer = SequenceErase(rows)
        more = SequenceInsert(fewer, row, at)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(more)
    }""")
    session, x = onnx_exec.InferenceSession(model, device), normal(3, 2)
    assert session.run(None, {"x": x, "at": np.array(-1)})[0].tolist() == x[[0, 2, 1]].tolist()
    with pytest.raises(InputError, match="SequenceAt.*position 3"):
        session.run(None, {"x": x, "at": np.array(3)})


def test_an_empty_optional_has_no_element_to_get():
    model = parse("g (optional(float[1]) x) => (float[1] y) { y = OptionalGetElement(x) }")
    with pytest.raises(ModelError, match="optional is empty"):
        onnx_exec.InferenceSession(model, "numpy").run(None, {"x": None})
