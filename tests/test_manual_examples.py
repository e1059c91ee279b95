"""The examples of the Python, image and command-line pages, run as they are written."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import parse
from PIL import Image

from onnx_exec.cli import main

DOCS = Path(__file__).parents[1] / "docs"


def examples(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """g (float[batch, 3, 224, 224] input) => (float[batch, 3] scores) {
        peak = GlobalMaxPool(input)  scores = Flatten(peak) }"""
    onnx.save(parse(text), "model.onnx")
    Image.new("RGB", (40, 30), "blue").save("photo.jpg")
    Path("photos/blue").mkdir(parents=True)
    Path("photos/blue/sky.jpg").hardlink_to("photo.jpg")
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    np.save("x.npy", np.ones((1, 3, 224, 224), np.float32))


@pytest.mark.parametrize("page", ["python.md", "vision.md"])
def test_python_pages(page, capsys):
    exec(examples(page, "python"), {})
    assert "[Prediction(class_index=2, label='blue'" in capsys.readouterr().out


@pytest.mark.parametrize("line", examples("command-line.md", "sh").splitlines())
def test_command_line_page(line, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split()[1:])
    assert stop.value.code == 0 and capsys.readouterr().out
