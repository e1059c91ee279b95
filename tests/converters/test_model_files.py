import gzip
import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import normal, parse

from onnx_exec import ModelError
from onnx_exec.converters.load import load_model

WEIGHT = normal(600, 500)


def save(folder, weight=WEIGHT):
    """A model that returns its one weight, which is in weights.bin."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    model = parse("g () => (w) {}", w=weight)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(location)
    path.write_bytes(model.SerializeToString())


def weight_of(source):
    return load_model(source).graph.outputs[0].const


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\nsize 12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b'{"error": "Not found"}', "JSON"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (gzip.compress(b"model"), "gzip archive"),
        (b"Entry not found", "plain text"),
        (parse("g () => (w) {}", w=normal(99)).SerializeToString()[:200], "truncated"),
        (bytes(64), "neither an ONNX nor a TFLite model"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_says_what_a_wrong_file_is(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    for source in (path, content):
        with pytest.raises(ModelError, match=message):
            load_model(source)


def test_what_is_no_file(tmp_path):
    save(tmp_path)
    for source, message in [
        (tmp_path / "gone.onnx", "No such file"),
        (tmp_path, "is a folder.*model.onnx"),
        ("hf://owner", "hf://owner/repo/"),
        (None, "not NoneType"),
    ]:
        with pytest.raises(ModelError, match=message):
            load_model(source)


@pytest.mark.parametrize("weight", [WEIGHT, np.arange(5).astype(ml_dtypes.int4), np.ones(3, bool)])
def test_external_data(tmp_path, weight):
    loaded = weight_of(save(tmp_path, weight))
    assert loaded.dtype == weight.dtype and np.array_equal(loaded, weight)


def test_links_of_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    save(blobs)
    snapshot.mkdir(parents=True)
    for name, blob in [("model.onnx", "a1"), ("weights.bin", "b2")]:
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    os.link(blobs / "b2", tmp_path / "hard_link")
    assert np.array_equal(weight_of(snapshot / "model.onnx"), WEIGHT)


def test_hub_url_fetches_the_data_too(tmp_path, monkeypatch):
    save(tmp_path / "onnx")
    asked = []

    def download(repository, filename, revision):
        asked.append((repository, filename, revision))
        return tmp_path / filename

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert np.array_equal(weight_of("hf://owner/repo@v1/onnx/model.onnx"), WEIGHT)
    assert asked == [("owner/repo", "onnx/model.onnx", "v1"), ("owner/repo", "onnx/weights.bin", "v1")]


def test_data_outside_the_folder_is_refused(tmp_path):
    path = save(tmp_path / "model")
    outside = (path.parent / "weights.bin").rename(tmp_path / "outside.bin")
    (path.parent / "link.bin").symlink_to(outside)
    for location in (outside, "../outside.bin", "sub/../../outside.bin", "link.bin"):
        point_at(path, location)
        with pytest.raises(ModelError, match="'w'.*outside the model's folder"):
            load_model(path)


def test_missing_or_short_data(tmp_path):
    path = save(tmp_path)
    with pytest.raises(ModelError, match="Pass the model's path"):
        load_model(path.read_bytes())
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(ModelError, match="'w'.*needs 1200000 bytes.*weights.bin, which has only 100"):
        load_model(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match="'w'.*1200000 bytes.*weights.bin, which is missing"):
        load_model(path)
