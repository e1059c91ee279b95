import numpy as np
import pytest
from graphs import normal
from node_lists import assert_refused, check_nodes, floats, ints

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
TARGETS = {"whole": floats(1, 1, 2, 3), "mixed": floats(1, 1, 1.7, 0.65), "sizes": ints(1, 2, 1, 12)}
METHODS = [
    'nearest_mode="round_prefer_floor"',
    'nearest_mode="round_prefer_ceil"',
    'nearest_mode="floor"',
    'nearest_mode="ceil"',
    'mode="linear"',
    'mode="cubic"',
    'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5',
]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_method(device, transform):
    nodes = " ".join(
        f'y{n}_{m} = Resize<coordinate_transformation_mode="{transform}", {method}>(x, "", {target})'
        for n, method in enumerate(METHODS)
        for m, target in enumerate(["whole", "mixed", '"", sizes'])
    )
    check_nodes(nodes, {"x": normal(1, 2, 5, 7)}, device, opset=19, **TARGETS)


@pytest.mark.parametrize(("operator", "opset", "scales"), [("Resize", 10, "mixed"), ("Upsample", 9, "up")])
def test_older_forms(device, operator, opset, scales):
    nodes = f'a = {operator}(x, {scales}) b = {operator}<mode="linear">(x, {scales})'
    constants = {"mixed": TARGETS["mixed"], "up": floats(1, 1, 1.5, 2)}
    check_nodes(nodes, {"x": normal(1, 2, 5, 7)}, device, opset=opset, **constants)


def test_output_sizes_round_as_float32_does(device):
    nodes = 'a = Resize(x, "", tenths) b = Resize(x, "", thirds)'
    check_nodes(nodes, {"x": normal(10, 30)}, device, tenths=floats(0.7, 0.9), thirds=floats(1 / 3, 2 / 3))


def test_integers_round_and_saturate(device):
    x = np.array([0, 0, 255, 255], np.uint8)
    want = np.array([0, 0, 0, 58, 197, 255, 255, 255], np.uint8)
    check_nodes('y = Resize<mode="cubic">(x, "", twice)', {"x": x}, device, [want], twice=floats(2))


def test_an_empty_result_needs_no_filter(device):
    nodes = 'y = Resize<mode="linear", antialias=1>(x, "", tiny)'
    check_nodes(nodes, {"x": normal(4)}, device, [floats()], tiny=floats(1e-30))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Resize(x)", "either scales or sizes"),
        ('y = Resize(x, "", negative)', "positive"),
        ('y = Resize<mode="area">(x, "", twice)', "area"),
        ('y = Resize<coordinate_transformation_mode="middle">(x, "", twice)', "middle"),
    ],
)
def test_refusals(nodes, message):
    assert_refused(message, nodes, {"x": normal(4)}, negative=floats(-1), twice=floats(2))


def test_nearest_sees_a_tie_that_float32_misses(device):
    nodes = """y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="round_prefer_ceil">
        (x, "", "", sizes)"""
    want = floats(0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 8, 9)  # Element 3 lies at 2.5, and 3 / 1.2f just below.
    check_nodes(nodes, {"x": floats(*range(10))}, device, [want], sizes=ints(12))
