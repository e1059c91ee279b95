import os
import shutil

import onnx
import pytest
from graphs import assert_same, normal, parse, reference

from onnx_exec import ConversionError, InferenceSession
from onnx_exec.converters import save
from onnx_exec.converters.load import load_model
from onnx_exec.converters.save import save_model


def weighted(seed):
    return parse("g (float[400] x) => (float[400] y) { y = Add(x, w) }", w=normal(400, seed=seed))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_large_weights_go_beside_the_model_by_themselves(tmp_path, monkeypatch):
    path, feeds = tmp_path / "out.onnx", {"x": normal(400)}
    save_model(load_model(weighted(1)), path)
    assert list(files_in(tmp_path)) == ["out.onnx"]
    monkeypatch.setattr(save, "MAX_EMBEDDED_BYTES", 1000)
    save_model(load_model(weighted(2)), path)
    assert sorted(files_in(tmp_path)) == ["out.onnx", "out.onnx.data"]
    assert_same(reference(onnx.load(path), feeds), reference(weighted(2), feeds))
    with pytest.raises(ConversionError, match="external data"):
        save_model(load_model(weighted(2)), path, external_data=False)


def test_saving_over_the_files_that_were_loaded(tmp_path):
    path, feeds = tmp_path / "out.onnx", {"x": normal(400)}
    save_model(load_model(weighted(1)), path, external_data=True)
    save_model(load_model(path), path, external_data=True)
    assert_same(InferenceSession(path, "numpy").run(None, feeds), reference(weighted(1), feeds))


@pytest.mark.parametrize("failing_move", [1, 2, 3, 4])
def test_failure_leaves_earlier_files_untouched(tmp_path, monkeypatch, failing_move):
    path = tmp_path / "out.onnx"
    save_model(load_model(weighted(1)), path, external_data=True)
    before, moves, replace = files_in(tmp_path), [], os.replace

    def flaky_replace(source, target):
        moves.append(source)
        if len(moves) == failing_move:
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky_replace)
    with pytest.raises(ConversionError, match="No space left"):
        save_model(load_model(weighted(2)), path, external_data=True)
    assert files_in(tmp_path) == before


def test_a_kill_after_any_move_leaves_a_whole_model(tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    path, feeds = folder / "out.onnx", {"x": normal(400)}
    # Another operator too, so that the old graph with the new weights would show.
    old = weighted(1)
    old.graph.node[0].op_type = "Mul"
    save_model(load_model(old), path, external_data=True)
    snapshots, replace = [], os.replace

    def watched_replace(source, target):
        replace(source, target)
        snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))

    monkeypatch.setattr(os, "replace", watched_replace)
    save_model(load_model(weighted(2)), path, external_data=True)
    assert len(snapshots) == 4 and sorted(files_in(folder)) == ["out.onnx", "out.onnx.data"]
    for left in (*snapshots, folder):
        assert_same(reference(onnx.load(left / "out.onnx"), feeds), reference(weighted(2), feeds))
