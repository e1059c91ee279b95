import numpy as np
import pytest
from graphs import assert_same, normal, parse, reference
from node_lists import floats, ints
from rewrites import counted, operators

import onnx_exec
from onnx_exec import ConversionError

CONSTANTS = {"last": ints(-1), "two": ints(1, 2), "grow": floats(2, 1.5), "gamma": normal(6)}
CONSTANTS |= {"zero": ints(0), "twice": ints(2), "flat": ints(-1, 6)}


def model_of(body, opset):
    return parse(f"g (float[n, 4, 5, 6] x) => (y) {{ {body} }}", opset, **CONSTANTS)


def test_a_newer_opset_brings_its_fused_operators():
    text = """g (float[n] x) => (float[n] y) {
        a = Add(x, c) r = Clip<min = 0.0, max = 6.0>(a) m = Mul(x, r) y = Div(m, d) }"""
    result = onnx_exec.convert(parse(text, 10, c=np.float32(3), d=np.float32(6)), opset=17)
    assert operators(result.graph) == counted("HardSwish")


def test_an_older_opset_spells_operators_out_or_is_refused():
    gelu = parse("g (float[n] x) => (float[n] y) { y = Gelu(x) }", 20)
    assert operators(onnx_exec.convert(gelu, opset=17).graph) == counted("Div Erf Sum Mul Mul")
    with pytest.raises(ConversionError, match="from opset 20 to 10.*Trilu"):
        onnx_exec.convert(parse("g (float[n, n] x) => (float[n, n] y) { y = Trilu(x) }", 20), opset=10)


@pytest.mark.parametrize(("axis", "left"), [(2, "Softmax"), (1, "Shape Flatten Softmax Reshape")])
def test_an_old_softmax_is_flattened_only_where_it_must_be(axis, left):
    model = parse(f"g (float[n, t, 4] x) => (float[n, t, 4] y) {{ y = Softmax<axis = {axis}>(x) }}", 11)
    assert operators(onnx_exec.convert(model, opset=13).graph) == counted(left)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("r = Relu(x) a = Add(r, x) y = HardSwish(a)", 13),
        ("y = LayerNormalization(x, gamma, gamma)", 13),
        ("y = Gelu(x)", 13),
        ("y = Reshape<allowzero = 1>(x, flat)", 13),
        ("s = Shape<start = 1, end = -1>(x) r = Shape<end = 1>(x) y = Add(s, r)", 13),
        ("y = ReduceMean<noop_with_empty_axes = 1>(x, last)", 13),
        ("a, y = Split<axis = 2, num_outputs = 2>(x)", 13),
        ('y = Pad(x, two, "", last)', 13),
        ('y = Resize<axes = [3, 2], mode = "linear">(x, "", grow)', 13),
        ('y = Resize<axes = [3, 2]>(x, "", "", two)', 13),
        ("y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)", 13),
        ('g = Slice(x, zero, twice, last) y = GridSample<mode = "cubic">(x, g)', 16),
        ("y = Softmax<axis = 1>(x)", 11),
        ("y = LogSoftmax(x)", 11),
    ],
)
def test_an_older_opset_gives_the_same_results(body, opset):
    model, feeds = model_of(body, 20), {"x": normal(2, 4, 5, 6)}
    result = onnx_exec.convert(model, opset=opset, check=False)
    assert {entry.domain: entry.version for entry in result.opset_import}[""] == opset
    assert_same(reference(result, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("body", "opset", "reason"),
    [
        ('y = Resize<axes = [2, 3], mode = "linear", antialias = 1>(x, "", grow)', 17, "antialias=1"),
        ('y = Pad<mode = "wrap">(x, two, "", last)', 18, "mode='wrap'"),
        ("a, y = Split<num_outputs = 2>(x)", 13, "num_outputs=2"),
        ("y = ReduceMax<noop_with_empty_axes = 1>(x)", 13, "noop_with_empty_axes=1"),
    ],
)
def test_what_an_older_opset_cannot_say_is_refused(body, opset, reason):
    with pytest.raises(ConversionError, match=f"from opset 20 to {opset}.*{reason}"):
        onnx_exec.convert(model_of(body, 20), opset=opset)


def test_group_normalization_keeps_its_scale_per_group_at_a_newer_opset():
    model, feeds = (
        model_of("y = GroupNormalization<num_groups = 2>(x, grow, grow)", 18),
        {"x": normal(2, 4, 5, 6)},
    )
    assert_same(reference(onnx_exec.convert(model, opset=21), feeds), reference(model, feeds))
