"""The filter, classification and embedding examples, run as programs."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import parse
from PIL import Image

import models

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("precision", "layout", "tensors"), [("fp32", "nhwc", "host"), ("fp16", "nchw", "device")]
)
def test_filters(example, device, precision, layout, tensors):
    def filtered(picture, *options):
        Image.fromarray(picture).save("in.png")
        choices = ["--device", device.id, "--precision", precision, "--layout", layout, "--tensors", tensors]
        printed = example("image_filter.py", "in.png", "out.png", *choices, *options)
        assert device.name in printed and "build:" in printed and "compute:" in printed
        left, right = np.hsplit(np.asarray(Image.open("out.png")), 2)
        np.testing.assert_array_equal(left, picture)
        return right.astype(int)

    picture = np.random.default_rng(0).integers(256, size=(40, 70, 4), dtype=np.uint8)
    grey, luma = filtered(picture), picture[..., :3] @ [0.2126, 0.7152, 0.0722]
    np.testing.assert_allclose(grey[..., :3], np.dstack([luma] * 3), atol=0.8)
    np.testing.assert_array_equal(grey[..., 3], picture[..., 3])

    picture[..., 3] = 255
    windows = np.lib.stride_tricks.sliding_window_view(picture, (7, 7), axis=(0, 1))
    np.testing.assert_allclose(
        filtered(picture, "--blur", 3)[3:-3, 3:-3], windows.mean(axis=(3, 4)), atol=0.8
    )


def test_the_filter_refuses_a_missing_picture(example):
    with pytest.raises(SystemExit, match="error: The image none.png cannot be read"):
        example("image_filter.py", "none.png", "out.png")


def test_classification(example):
    onnx.save(parse("g (float[N,3,8,8] x) => (y) { y = GlobalAveragePool(x) }"), "model.onnx")
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    Image.new("RGB", (9, 9), "blue").save("sky.png")
    lines = example("classify.py", "model.onnx", "labels.txt", "sky.png").splitlines()
    assert lines[0] == "sky.png" and lines[1].endswith("blue")


def test_embeddings_ignore_padding(example):
    words = {"?": [9, 9], "cat": [1, 0], "kitten": [3, 4], "shares": [0, 1]}
    vocabulary = {"type": "WordLevel", "vocab": dict(zip(words, range(4))), "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": vocabulary, "pre_tokenizer": {"type": "Whitespace"}}
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    table = np.float32(list(words.values()))
    onnx.save(
        parse("g (int64[N,T] input_ids) => (y) { y = Gather(table, input_ids) }", table=table), "m.onnx"
    )
    files = ["--model", "m.onnx", "--tokenizer", "tokenizer.json"]
    printed = example("embed_sentences.py", "cat", "shares shares", "kitten", *files)
    assert printed.splitlines() == [" 0.600  kitten", " 0.000  shares shares"]


@pytest.mark.slow
def test_with_real_models(example):
    try:
        classifier, labels, _ = models.fetch("mobilenetv2_plain"), models.labels(), models.fetch("minilm")
    except models.Unavailable as error:
        pytest.skip(str(error))
    assert "Egyptian cat" in example("classify.py", classifier, labels, models.PHOTOGRAPH).splitlines()[1]
    printed = example("embed_sentences.py", "A cat naps.", "Shares fell.", "The kitten is asleep.")
    assert printed.splitlines()[0].endswith("The kitten is asleep.")
