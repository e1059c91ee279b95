"""The model cache, the error measure, and the graphs that are built without PyTorch."""

import numpy as np
import onnxruntime
import pytest

import models
from models.cache import cached

EGYPTIAN_CAT = 285


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_EXEC_MODELS_DIR", str(tmp_path))
    return tmp_path


def test_a_recipe_runs_once_and_keeps_its_external_data(empty_cache):
    def recipe(path):
        path.write_text("graph")
        path.with_suffix(".data").write_text("weights")

    path = cached("net.onnx", recipe)
    assert cached("net.onnx", pytest.fail) == path
    assert path.with_suffix(".data").read_text() == "weights"


def test_an_interrupted_recipe_leaves_nothing(empty_cache):
    def recipe(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("net.onnx", recipe)
    assert not list(empty_cache.iterdir())


def test_the_first_of_two_racing_recipes_wins(empty_cache):
    def overtaken(path):
        path.write_text("second")
        cached("net.onnx", lambda path: path.write_text("first"))

    assert cached("net.onnx", overtaken).read_text() == "first"


def test_an_export_without_pytorch_is_unavailable(empty_cache, monkeypatch):
    monkeypatch.delenv("ONNX_EXEC_TORCH_PYTHON", raising=False)
    with pytest.raises(models.Unavailable, match="needs PyTorch"):
        models.fetch("resnet18")


def test_relative_error():
    assert models.relative_error([3, 5], [3, 4]) == pytest.approx(0.2)
    assert models.relative_error([0], [0]) == 0
    assert models.relative_error([np.nan], [1]) == np.inf
    assert models.relative_error([[1, 2]], [1, 2]) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenetv2"])
def test_plain_graph_agrees_with_the_export(name):
    try:
        paths = [models.fetch(f"{name}_plain"), models.fetch(name)]
    except models.Unavailable as error:
        pytest.skip(str(error))
    plain, exported = (onnxruntime.InferenceSession(path).run(None, models.inputs(name))[0] for path in paths)
    assert models.relative_error(plain, exported) < 1e-5
    assert plain.argmax() == EGYPTIAN_CAT
