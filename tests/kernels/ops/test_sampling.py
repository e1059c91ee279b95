import itertools

import numpy as np
import pytest
from graphs import check, normal, parse

ROIS = np.array([[0.5, 1, 9, 7.5], [-3, -2, 4, 3], [6, 5, 20, 16], [2, 2, 2.2, 2.1]], np.float32)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside_the_image(device, mode):
    forms = list(itertools.product(["zeros", "border", "reflection"], [0, 1]))
    nodes = [
        f'{padding}{n} = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={n}>(x, g)'
        for padding, n in forms
    ]
    outputs = ", ".join(f"float[2, 3, 4, 3] {padding}{n}" for padding, n in forms)
    model = parse(f"g (float[2, 3, 5, 4] x, float[2, 4, 3, 2] g) => ({outputs}) {{ {' '.join(nodes)} }}", 20)
    check(model, {"x": normal(2, 3, 5, 4), "g": normal(2, 4, 3, 2, scale=2)}, device)


@pytest.mark.parametrize(
    ("opset", "attributes", "on_host"),
    [
        (16, "sampling_ratio = 2", []),
        (10, 'sampling_ratio = 1, mode = "max"', []),
        (16, "sampling_ratio = 0", ["RoiAlign"]),
    ],
)
def test_roi_align_over_the_edges(device, opset, attributes, on_host):
    text = f"""g (float[2, 3, 6, 7] x, float[4, 4] rois, int64[4] images) => (float[4, 3, 2, 3] y) {{
        y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {attributes}>(x, rois, images)
    }}"""
    feeds = {"x": normal(2, 3, 6, 7), "rois": ROIS, "images": np.array([1, 0, 1, 0])}
    check(parse(text, opset), feeds, device, on_host=on_host)


def test_max_roi_pool(device):
    model = parse("""g (float[2, 3, 6, 7] x, float[4, 5] rois) => (float[4, 3, 2, 3] y) {
        y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, rois)
    }""")
    feeds = {"x": normal(2, 3, 6, 7), "rois": np.insert(ROIS, 0, [1, 0, 1, 0], axis=1)}
    check(model, feeds, device, on_host=["MaxRoiPool"])


def test_grouped_and_masked_deform_conv(device):
    text = """g (float[2, 4, 5, 6] x, float[2, 24, 2, 3] offsets, float[2, 12, 2, 3] mask)
        => (float[2, 6, 2, 3] y) {
        y = DeformConv<group = 2, offset_group = 2, strides = [3, 1], dilations = [1, 2], pads = [1, 0, 0, 1]>
            (x, w, offsets, b, mask)
    }"""
    feeds = {"x": normal(2, 4, 5, 6), "offsets": normal(2, 24, 2, 3), "mask": normal(2, 12, 2, 3)}
    check(parse(text, 19, w=normal(6, 2, 2, 3), b=normal(6)), feeds, device)


def test_col2im_adds_overlaps_and_drops_padding(device):
    text = """g (float[2, 12, 9] x) => (float[2, 2, 5, 6] y) {
        y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1]>(x, image, block)
    }"""
    check(parse(text, image=[5, 6], block=[2, 3]), {"x": normal(2, 12, 9)}, device)


def test_non_max_suppression_over_batches_and_classes(device):
    text = """g (float[2, 40, 4] boxes, float[2, 3, 40] scores) => (int64[?, 3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    model = parse(text, most=[9], overlap=np.float32([0.2]), least=np.float32([0.1]))
    feeds = {"boxes": normal(2, 40, 4), "scores": normal(2, 3, 40)}
    check(model, feeds, device, on_host=["NonMaxSuppression"])
