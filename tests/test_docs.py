"""The manual's Python examples run, page by page, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from graphs import normal, parse
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages only quote the source, or need a TFLite file. The custom operators have tests of their own.
NOT_RUN = {"architecture.md", "tflite.md", "custom-operators.md"}
# What the examples take for granted.
PREAMBLE = """import numpy as np
import onnx_exec
x = images = np.zeros((1, 3, 224, 224), np.float32)
batches = [x, x + 1]
"""


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    """The files that the examples name."""
    classifier = """g (float[N, 3, 224, 224] input) => (float[N, 5] scores) {
        a = GlobalAveragePool(input)  b = Flatten(a)  scores = MatMul(b, w)
    }"""
    for name in ("model.onnx", "resnet50.onnx"):
        onnx.save(parse(classifier, w=normal(3, 5)), tmp_path / name)
    (tmp_path / "labels.txt").write_text("ant\nbee\ncat\ndog\neel\n")
    (tmp_path / "photos").mkdir()
    for name in ("photo.jpg", "photos/one.jpg"):
        Image.new("RGB", (300, 260), "teal").save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name not in NOT_RUN],
    ids=lambda page: page.name,
)
def test_examples_run(page, folder):
    if page.name == "provider.md" and sys.platform != "linux":
        pytest.skip("the provider needs Linux")
    script = folder / "example.py"
    script.write_text(PREAMBLE + "\n".join(examples(page)).replace('"gpu"', '"auto"'))
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
