import numpy as np
import pytest
from graphs import assert_same, normal
from node_lists import assert_refused, check_nodes, floats, ints, run_nodes, strings

from onnx_exec.kernels.ops.shapes import expand

PAD_MODES = ("constant", "edge", "reflect", "wrap")
PAD_NODES = " ".join(f'{mode} = Pad<mode="{mode}">(x, pads)' for mode in PAD_MODES)


def test_borders_may_be_wider_than_the_data(device):
    x = normal(1, 3)
    want = [np.pad(x, [(2, 1), (7, 5)], mode) for mode in PAD_MODES]
    check_nodes(PAD_NODES, {"x": x}, device, want, opset=19, pads=ints(2, 7, 1, 5))


def test_negative_pads_crop_first(device):
    x = normal(4, 5)
    want = [np.pad(x[1:, :-2], [(0, 2), (2, 0)], mode) for mode in PAD_MODES]
    check_nodes(PAD_NODES, {"x": x}, device, want, opset=19, pads=ints(-1, 2, 2, -2))


def test_slices_clamp_as_onnx_does(device):
    nodes = """
        a = Slice(x, last, lowest, zero, back) b = Slice(x, early, lowest, zero, back)
        c = Slice(x, early, highest) d = Slice(x, highest, zero, zero, back)
    """
    bounds = {"lowest": ints(-(2**63)), "highest": ints(2**63 - 1), "early": ints(-9), "last": ints(-1)}
    check_nodes(nodes, {"x": normal(5, 2)}, device, zero=ints(0), back=ints(-2), **bounds)


def test_parameters_are_attributes_in_old_opsets(device):
    nodes = """
        a = Unsqueeze<axes=[0, 3]>(x) b = Squeeze<axes=[3]>(a) c, d = Split<axis=1, split=[1, 3]>(x)
        e = Slice<starts=[1], ends=[-1], axes=[1]>(x) f = Pad<pads=[0, 1, 1, 0], value=2.0>(x)
    """
    check_nodes(nodes, {"x": normal(2, 4)}, device, opset=9)


def test_strings_move_like_numbers():
    nodes = "a = Pad(x, pads) b = Tile(x, two) c = Gather(x, one) d = Unsqueeze(c, zero)"
    constants = {"pads": ints(1, 0), "two": ints(2), "one": np.int64(1), "zero": ints(0)}
    want = [strings("", "a", "b"), strings("a", "b", "a", "b"), np.array("b", object), strings("b")]
    assert_same(run_nodes(nodes, {"x": strings("a", "b")}, **constants), want)


def test_expand_takes_no_memory():
    assert expand(floats(1), ints(10**6, 10**6)).strides == (0, 0)


@pytest.mark.parametrize(
    ("message", "node", "parameter"),
    [
        ("element counts", "y = Reshape(x, p)", [4, -1]),
        ("not a shape", "y = Reshape(x, p)", [-2, 3]),
        ("axis that the input lacks", "y = Reshape(x, p)", [2, 3, 0]),
        ("do not split", "y, z = Split(x, p)", [1, 2]),
        ("do not split", "y, z = Split(x, p)", [3, -1]),
        ("do not split", "y, z = Split<axis=1>(x)", []),
        ("parameters for 1 axes", "y = Pad(x, p)", [1, 1]),
        ("parameters for 1 axes", "y = Tile(x, p)", [2]),
        ("mode must be", 'y = Pad<mode="mirror">(x, p)', [0, 1, 0, 1]),
        ("out of range", "y = Flatten<axis=3>(x)", []),
    ],
)
def test_parameters_that_contradict_the_shape_are_refused(message, node, parameter):
    assert_refused(message, node, {"x": normal(2, 3)}, opset=13, p=ints(*parameter))
