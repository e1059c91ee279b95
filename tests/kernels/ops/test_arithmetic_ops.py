import numpy as np
from graphs import assert_same, normal
from node_lists import check_nodes, floats, ints, run_nodes, strings


def test_integer_division_and_remainders_follow_signs(device):
    feeds = {"a": ints(7, -7, 7, -7, 2**62 + 1), "b": ints(2, 2, -2, -2, 2)}
    want = [ints(3, -3, -3, 3, 2**61), ints(1, 1, -1, -1, 1), ints(1, -1, 1, -1, 1)]
    check_nodes("q = Div(a, b) r = Mod(a, b) t = Mod<fmod=1>(a, b)", feeds, device, want)


def test_constant_exponents_agree_with_the_general_power(device):
    nodes = """
        a = Pow(x, two) b = Pow(x, three) c = Pow(x, half) d = Pow(x, minus_one)
        e = Pow(x, one) f = Pow(x, other) g = Pow(x, x)
    """
    exponents = {"two": floats([2]), "three": np.int64(3), "half": floats(0.5), "minus_one": floats(-1)}
    feeds = {"x": floats(-2, 0, 0.3, 5)}
    check_nodes(nodes, feeds, device, one=np.float32(1), other=np.float32(2.5), **exponents)


def test_integer_powers_are_exact_and_take_negative_exponents(device):
    feeds = {"a": ints(3, 2, 1, -1, -1, -2), "b": ints(39, -1, -5, -3, -4, 3)}
    check_nodes("y = Pow(a, b)", feeds, device, [ints(3**39, 0, 1, -1, 1, -8)])


def test_nan_survives_bounds(device):
    nodes = "a = Clip(x, low, high) b = Clip(x, high, low) c = Relu(x) d = Max(low, x) e = Min(high, x)"
    feeds = {"x": floats(np.nan, -3, 3), "low": np.array(-1, np.float32), "high": np.array(1, np.float32)}
    want = [floats(np.nan, *rest) for rest in [(-1, 1), (-1, -1), (0, 3), (-1, 3), (-3, 1)]]
    check_nodes(nodes, feeds, device, want)


def test_shifts_beyond_the_width_leave_only_the_sign(device):
    nodes = 'left = BitShift<direction="LEFT">(x, n) right = BitShift<direction="RIGHT">(x, n)'
    feeds = {"x": np.int8([-8, -8, 8, 65]), "n": np.int8([8, -1, 33, 1])}
    check_nodes(nodes, feeds, device, [np.int8([0, 0, 0, -126]), np.int8([-1, -1, 0, 32])], opset=28)


def test_half_precision_mean_does_not_overflow(device):
    x = np.float16([60000, -60000])
    check_nodes("y = Mean(x, x, x)", {"x": x}, device, [x])


def test_scalars_stay_scalars(device):
    nodes = "a = Div(x, x) b = Pow(x, x) c = IsInf(x) d = Erf(x) e = Sum(x) f = ReduceMean(x) g = Round(x)"
    check_nodes(nodes, {"x": np.array(2.5, np.float32)}, device)


def test_opset_1_broadcasts_from_an_axis(device):
    x, b = normal(2, 3, 3), normal(3)
    nodes = "y = Add<broadcast=1, axis=1, consumed_inputs=[0, 0]>(x, b) z = Clip<min=0.5>(x)"
    check_nodes(nodes, {"x": x, "b": b}, device, [x + b[:, None], np.maximum(x, 0.5)], opset=1)


def test_strings_compare_and_select():
    feeds = {"a": strings("x", "y"), "b": strings("x", "z")}
    got = run_nodes("same = Equal(a, b) y = Where(same, a, b)", feeds, opset=19)
    assert_same(got, [np.array([True, False]), feeds["b"]])
