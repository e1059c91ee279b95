"""What the provider takes from onnxruntime. com.microsoft.Inverse stands for any operator that we lack."""

import numpy as np
import onnx
import pytest
from graphs import assert_same, normal, parse, reference

SQUARE = {"x": normal(3, 3)}


@pytest.fixture
def claimed(through_onnxruntime):
    """Checks the results of each feed, and returns the operators of each group, all of which ran."""

    def run(model, *feeds):
        session, groups = through_onnxruntime(model)
        for feed in feeds:
            assert_same(session.run(None, feed), reference(model, feed))
        assert all(group.calls for group in groups)
        return sorted(sorted(group.operators) for group in groups)

    return run


def test_a_declined_operator_splits_the_graph(claimed):
    model = parse("""g (float[3,3] x) => (float[3,3] y) {
        a = Tanh(x)
        b = com.microsoft.Inverse(a)
        c = Add(a, b)
        y = Relu(c)
    }""")
    assert claimed(model, SQUARE) == [["Add", "Relu"], ["Tanh"]]


def test_parallel_branches_share_groups(claimed):
    model = parse("""g (float[3,3] x) => (float[3,3] y) {
        a = Tanh(x)
        b = com.microsoft.Inverse(a)
        c = Sin(b)
        d = com.microsoft.Inverse(x)
        e = Exp(d)
        f = com.microsoft.Inverse(e)
        g = Cos(f)
        y = Add(c, g)
    }""")
    assert claimed(model, SQUARE) == [["Add", "Cos", "Sin"], ["Exp", "Tanh"]]


def test_a_graph_with_nothing_for_us_still_runs(claimed):
    assert claimed(parse("g (float[3,3] x) => (float[3,3] y) { y = com.microsoft.Inverse(x) }"), SQUARE) == []


def branches(otherwise):
    text = f"""g (float[3,3] x, bool c) => (float[3,3] y) {{
        a = Tanh(x)
        y = If(c) <
            then_branch = t () => (float[3,3] p) <float[1] own = {{2}}> {{ s = Add(a, w)  p = Mul(s, own) }},
            else_branch = e () => (float[3,3] q) {{ q = {otherwise}(a) }}>
    }}"""
    return parse(text, w=normal(3)), *({**SQUARE, "c": np.array(c)} for c in (True, False))


def test_an_if_is_claimed_whole(claimed):
    assert claimed(*branches("Sin")) == [["If", "Tanh"]]


def test_the_known_branch_of_a_declined_if_is_claimed(claimed):
    assert claimed(*branches("com.microsoft.Inverse")) == [["Add", "Mul"], ["Tanh"]]


def test_a_loop_is_claimed_whole_with_what_it_captures(claimed):
    model = parse("""g (float[3,3] x, int64 n) => (float[3,3] y, float[?,3,3] steps) {
        step = com.microsoft.Inverse(x)
        y, steps = Loop(n, "", x) <body = b (int64 i, bool go, float[3,3] sum)
            => (bool again, float[3,3] next, float[3,3] seen) {
            again = Identity(go)
            next = Add(sum, step)
            seen = Neg(sum)
        }>
    }""")
    assert claimed(model, *({**SQUARE, "n": np.array(n)} for n in (3, 1, 0))) == [["Loop"]]


def test_sequences_and_strings_stay_inside_a_group(claimed):
    model = parse(
        """g (float[3,3] x, int64[2] i) => (float[3,3] y, bool[2] same) {
            rows = SplitToSequence(x)
            y = ConcatFromSequence<axis = 0>(rows)
            picked = Gather(words, i)
            same = Equal(picked, word)
        }""",
        opset=19,
        words=np.array(["", "né", "b"], object),
        word=np.array("né", object),
    )
    groups = claimed(model, {**SQUARE, "i": np.array([1, 0])})
    assert groups == [["ConcatFromSequence", "Equal", "Gather", "SplitToSequence"]]


def test_strings_at_the_border_are_left_to_onnxruntime(claimed):
    model = parse("""g (string[2] x) => (string[2] y) {
        a = Cast<to = 7>(x)
        b = Neg(a)
        y = Cast<to = 8>(b)
    }""")
    assert claimed(model, {"x": np.array(["1", "-20"], object)}) == [["Neg"]]


def test_the_body_of_a_declined_function_is_claimed_once_inlined(through_onnxruntime):
    model = parse("""g (seq(float[3]) xs) => (seq(float[3]) ys) {
        ys = SequenceMap(xs) <body = b (float[3] x) => (float[3] y) { y = Neg(x) }>
    }""")
    session, (group,) = through_onnxruntime(model)
    items = [normal(3), normal(3, seed=1)]
    assert_same(session.run(None, {"xs": items})[0], [-item for item in items])
    assert group.calls == 2


def test_every_kind_of_attribute_arrives(claimed):
    model = parse("""g (float[3,3] x, int64[2] i) => (float[3,5] y, float[3,3] z, float[2] m, int64[2] k) {
        pads = Constant<value_ints = [0, 1, 0, 1]>()
        t = Transpose<perm = [1, 0]>(x)
        l = LeakyRelu<alpha = 0.3>(t)
        y = Pad<mode = "reflect">(l, pads, "")
        s = Abs(i)
        filled = ConstantOfShape<value = float[1] {1.5}>(s)
        z = Mul(x, filled)
        m = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 3], values_floats = [0.5, 2.5]>(i)
        names = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 3], values_strings = ["", "né"]>(i)
        k = ai.onnx.ml.LabelEncoder<keys_strings = ["né", ""], values_int64s = [7, 8]>(names)
    }""")
    (group,) = claimed(model, {**SQUARE, "i": np.array([1, 3])})
    assert len(group) == 9


def test_packed_weights_arrive(claimed):
    text = "g (float scale) => (float[3] y) { y = DequantizeLinear(w, scale) }"
    model = parse(text, opset=21)
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [3], [-8, 7, 1]))
    assert claimed(model, {"scale": np.array(0.5, np.float32)}) == [["DequantizeLinear"]]


def test_an_initializer_that_is_an_input_can_be_overridden(claimed):
    model = parse("g (float[3,3] x, float[3] w) => (float[3,3] y) { y = Add(x, w) }", w=normal(3))
    assert claimed(model, SQUARE, {**SQUARE, "w": normal(3, seed=1)}) == [["Add"]]


def test_one_name_may_stand_for_different_sizes_as_in_onnxruntime(claimed):
    model = parse("g (float[N,N] x) => (float[N,N] y) { y = Relu(x) }")
    assert claimed(model, {"x": normal(2, 5)}) == [["Relu"]]
