import numpy as np
import pytest
from PIL import Image

from onnx_exec import InputError, vision

ORANGE = np.full((8, 8, 3), (255, 128, 0), np.uint8)


def palette_image():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("L", (2, 2), 77), "grey.png", {}, [77] * 3),
        (Image.new("1", (2, 2), 1), "bits.png", {}, [255] * 3),
        (palette_image(), "palette.png", {}, [10, 20, 30]),
        (palette_image(), "clear.png", {"transparency": 1}, [255] * 3),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 128)), "alpha.png", {}, [255, 127, 127]),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "print.tiff", {}, [255, 0, 0]),
        (Image.new("I;16", (2, 2), 100 * 257), "deep.png", {}, [100] * 3),
        (Image.new("F", (2, 2), 0.2), "float.tiff", {}, [51] * 3),
    ],
)
def test_modes(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(
        vision.load_image(tmp_path / name), np.full((2, 2, 3), colour, np.uint8), strict=True
    )


def test_exif_rotation(tmp_path):
    stored, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise to view.
    Image.fromarray(stored).save(tmp_path / "phone.png", exif=exif)
    np.testing.assert_array_equal(vision.load_image(tmp_path / "phone.png"), np.rot90(stored, -1))


def test_bad_images(tmp_path):
    Image.fromarray(ORANGE).save(path := tmp_path / "a.png")
    for content, message in [(path.read_bytes()[:50], "cannot be read"), (b"text", "not an image")]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            vision.load_image(path)


def test_crop_keeps_the_middle():
    wide = np.zeros((8, 48, 3), np.uint8)
    wide[:, 12:36] = 200
    np.testing.assert_array_equal(vision.resize_and_crop(wide, (4, 6)), np.full((4, 6, 3), 200))


@pytest.mark.parametrize(
    ("preset", "dtype", "pixel"),
    [
        ("torch", np.float32, [2.2489, 0.2052, -1.8044]),
        ("tensorflow", np.float16, [1, 0.0039, -1]),
        ("caffe", np.float32, [-103.939, 11.221, 131.32]),
        ("torch", np.uint8, [255, 128, 0]),
        ("torch", np.int8, [127, 0, -128]),
    ],
)
def test_presets_in_both_layouts(preset, dtype, pixel):
    first, last = (
        vision.preprocess(ORANGE, preset, shape, dtype) for shape in (["n", 3, 4, 6], [1, 4, 6, 3])
    )
    assert (first.shape, last.shape, first.dtype) == ((1, 3, 4, 6), (1, 4, 6, 3), dtype)
    np.testing.assert_allclose([first[0, :, 0, 0], last[0, 0, 0]], [pixel, pixel], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "cat, tabby\ncafé\n"),
        ("windows.txt", "\ufeff\r\ncat, tabby \r\n\r\ncafé"),
        ("list.json", '["cat, tabby", "café"]'),
        ("config.json", '{"id2label": {"1": "café", "0": "cat, tabby"}}'),
    ],
)
def test_labels_read_the_same(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert vision.load_labels(tmp_path / name) == ["cat, tabby", "café"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"1": "cat", "2": "dog"}', "none for class 0"), ('["cat", null]', "class 1 is null")],
)
def test_a_gap_among_json_labels_is_named(tmp_path, content, cause):
    (tmp_path / "labels.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        vision.load_labels(tmp_path / "labels.json")


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_scores_that_give_no_probabilities_are_refused(score):
    with pytest.raises(InputError, match="NaN or infinity"):
        vision.top_classes(np.array([1, score]), None)


def test_labels_that_do_not_fit_name_the_cause(tmp_path):
    (tmp_path / "wide.txt").write_text("cat\ndog", encoding="utf-16")
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        vision.load_labels(tmp_path / "wide.txt")
    with pytest.raises(InputError, match="2 classes, but there are 1 labels. Give one label a line"):
        vision.top_classes(np.zeros(2), ["cat;dog"])


@pytest.mark.parametrize(
    "scores", [np.array([0.25, 0.75]), np.log([1, 3]) + 5, np.array([64, 192], np.uint8)]
)
def test_top_classes_are_probabilities(scores):
    assert vision.top_classes(scores, ["cat", "dog"], 1) == [(1, "dog", pytest.approx(0.75))]
