import ml_dtypes
import numpy as np
import pytest
from graphs import assert_same
from node_lists import assert_refused, check_nodes, floats, ints, run_nodes, strings
from onnx import TensorProto, helper

from onnx_exec.kernels.ops.casts import convert

TYPES = [
    helper.tensor_dtype_to_np_dtype(code)
    for code in sorted(helper.get_all_tensor_dtypes())
    if not TensorProto.DataType.Name(code).startswith("COMPLEX")
]


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_type_converts_to_every_other(source):
    one = convert(floats(1), source)
    for target in TYPES:
        converted = convert(one, target)
        assert converted.dtype == target
        assert convert(converted, np.dtype(np.float32)).tolist() == [1], target


def test_floats_truncate_and_integers_wrap(device):
    nodes = "a = Cast<to=6>(x) b = Cast<to=9>(x) c = Cast<to=3>(n) d = Cast<to=9>(n) e = Cast<to=10>(n)"
    check_nodes(nodes, {"x": floats(-1.9, -0.0, 0.2, 2.5), "n": ints(200, -129, 256, 100000)}, device)


def test_numbers_are_spelled_plainly():
    feeds = {"x": floats(0.1, 3, 1e-7, -np.inf, np.nan), "n": ints(2**63 - 1, -1)}
    want = [strings("0.1", "3", "0.0000001", "-INF", "NaN"), strings("9223372036854775807", "-1")]
    assert_same(run_nodes("a = Cast<to=8>(x) b = Cast<to=8>(n)", feeds), want)


def test_strings_are_read_exactly():
    feeds = {"x": strings("1E2", "+inf", "nan"), "n": strings("9223372036854775807", "-100.5")}
    want = [floats(100, np.inf, np.nan), ints(2**63 - 1, -100)]
    assert_same(run_nodes("a = Cast<to=1>(x) b = Cast<to=7>(n)", feeds), want)


@pytest.mark.parametrize(
    ("mode", "saturate", "want"),
    [
        ("up", True, [2.0**-127, 1, 2, 2, 2.0**127]),
        ("down", True, [2.0**-127, 1, 1, 1, 2.0**127]),
        ("nearest", False, [np.nan, 1, 1, 2, np.nan]),
    ],
)
def test_e8m0_rounding(mode, saturate, want):
    got = convert(floats(0, 1, 1.25, 1.5, np.inf), np.dtype(ml_dtypes.float8_e8m0fnu), saturate, mode)
    np.testing.assert_array_equal(got.astype(np.float64), want)


def test_a_cast_to_the_same_float8_type_saturates():
    x = floats(np.inf, -np.inf).astype(ml_dtypes.float8_e5m2)
    (y,) = run_nodes(f"y = Cast<to={TensorProto.FLOAT8E5M2}>(x)", {"x": x}, opset=19)
    assert y.tolist() == [57344, -57344]


def test_bad_casts_are_refused():
    assert_refused("not an ONNX element type", "y = Cast<to=99>(x)", {"x": floats(1)})
    assert_refused("hello", "y = Cast<to=1>(x)", {"x": strings("hello")})
    assert_refused("no integer type", "y = Cast<to=7>(x)", {"x": strings("1e999999999")})
    assert_refused("same width", "y = BitCast<to=7>(x)", {"x": floats(1, 2)}, opset=26)
