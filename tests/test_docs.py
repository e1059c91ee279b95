"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import parse
from PIL import Image
from programs import run_program
from tflite_models import Tensor, fed, write

from onnx_exec.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the examples take for granted. Those that add an operator stand in a file of the source.
PREAMBLE = """import numpy as np
import onnx_exec
from onnx_exec.converters.builder import Builder
from onnx_exec.converters.tflite.operation import Operation, translates
from onnx_exec.ir.graph import Value
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op
x = images = np.zeros((1, 3, 224, 224), np.float32)
image = np.full((1, 8, 8, 3), 4, np.float32)
batches = [x, x + 1]
"""
BLUE = "[Prediction(class_index=2, label='blue'"
# For some pages: a line to run after the examples, and what must then have been printed.
RESULTS = {
    "python.md": ("", BLUE),
    "vision.md": ("", BLUE),
    "tflite.md": (
        "print(onnx_exec.InferenceSession('face.tflite').run(None, {'input': image})[0].max())",
        "0.5",
    ),
    "architecture.md": (
        "print(onnx_exec.InferenceSession('soft.onnx').run(None, {'x': [3.0]})[0])",
        "[0.75]",
    ),
}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def commands():
    """ONNX's whole suite takes minutes, and that command has tests of its own."""
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    return [*dict.fromkeys(line for line in lines if re.match("onnx-exec (?!conformance)", line))]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Those that the examples name."""
    monkeypatch.chdir(tmp_path)
    classifier = """g (float[batch, 3, 224, 224] input) => (float[batch, 3] scores) {
        peak = GlobalMaxPool(input)  scores = Flatten(peak) }"""
    for name in ("model.onnx", "resnet50.onnx"):
        onnx.save(parse(classifier), name)
    onnx.save(parse("g (float[1] x) => (float[1] y) { y = Softsign(x) }"), "soft.onnx")
    image = fed(np.ones((1, 8, 8, 3), np.float32), name="input")
    outputs = [Tensor(shape=(1, 8, 8, 3)) for _ in range(2)]
    operators = [(name, [image], [output], None) for name, output in zip(["RSQRT", "LOGISTIC"], outputs)]
    Path("face.tflite").write_bytes(write(([image], outputs, operators)))
    Path("photos/blue").mkdir(parents=True)
    for name in ("photo.jpg", "photos/blue/sky.jpg"):
        Image.new("RGB", (40, 30), "blue").save(name)
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    np.save("x.npy", np.ones((1, 3, 224, 224), np.float32))


# The custom operators' examples have tests of their own.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name != "custom-operators.md"],
    ids=lambda page: page.name,
)
def test_python_examples(page, files):
    if page.name == "provider.md" and sys.platform != "linux":
        pytest.skip("the provider needs Linux")
    last_line, printed = RESULTS.get(page.name, ("", ""))
    script = "\n".join([PREAMBLE, *blocks(page, "python"), last_line])
    Path("example.py").write_text(script.replace('"gpu"', '"auto"'), encoding="utf-8")
    assert printed in run_program("example.py")


@pytest.mark.parametrize("line", commands())
def test_command_lines(line, files, capsys):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line, comments=True)[1:])
    assert stop.value.code == 0 and capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
