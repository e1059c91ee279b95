"""Each kind of bad input, for an ONNX and a TFLite file, through Python and the command line."""

import re
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, parse
from tflite_models import Tensor, fed, options, write

import onnx_exec
from onnx_exec.cli import main
from onnx_exec.errors import InputError, LimitError, ModelError, UnsupportedError

IMAGE = normal(1, 4, 5, 3)
GOOD = {"x": IMAGE, "at": np.int32([0, 0]), "shape": np.int32([2, 4, 5, 3])}


def onnx_file(last="Expand"):
    text = f"""g (float[1,4,5,3] x, int32[2] at, int32[4] shape) => (float[2,4,5,3] y, float[?,?,?,?] z) {{
        y = Gather(x, at)  sizes = Cast<to=7>(shape)  z = {last}(x, sizes)
    }}"""
    return parse(text).SerializeToString()


def tflite_file(last="BROADCAST_TO"):
    x, at, shape = inputs = [fed(array, name=name) for name, array in GOOD.items()]
    y, z = Tensor(shape=(2, 4, 5, 3)), Tensor(shape=(2, 4, 5, 3), shapeSignature=[-1] * 4)
    operators = [("GATHER", [x, at], [y], options("Gather")), (last, [x, shape], [z], None)]
    return write((inputs, [y, z], operators))


@pytest.fixture(params=[onnx_file, tflite_file], ids=["onnx", "tflite"])
def make(request):
    return request.param


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a file on the command line, and returns the exit status and what went to standard error."""
    monkeypatch.chdir(tmp_path)

    def call(content, feeds):
        Path("model").write_bytes(content)
        np.savez("feeds.npz", **feeds)
        with pytest.raises(SystemExit) as stop:
            main(["run", "model", "feeds.npz", "--device", "numpy", "--output", "out.npz"])
        return stop.value.code, capsys.readouterr().err

    return call


@pytest.mark.parametrize(
    ("damage", "kind", "cause"),
    [
        (lambda make: b"", ModelError, "is empty"),
        (lambda make: b"version https://git-lfs.github.com/spec/v1\n", ModelError, "Git LFS pointer"),
        (lambda make: b"<!DOCTYPE html>", ModelError, "HTML"),
        (lambda make: b"PK\x03\x04" + make(), ModelError, "zip archive"),
        (lambda make: make()[:150], ModelError, "truncated|cut short"),
        (lambda make: make("Frobnicate"), UnsupportedError, "Frobnicate"),
    ],
)
def test_a_bad_file(make, run, damage, kind, cause):
    with pytest.raises(kind, match=cause):
        onnx_exec.InferenceSession(damage(make), "numpy")
    status, message = run(damage(make), GOOD)
    assert status == 1 and message.startswith("error: ") and re.search(cause, message)


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"at": None}, InputError, "missing 'at'"),
        ({"other": IMAGE}, InputError, "'other'"),
        ({"x": IMAGE[0]}, InputError, "Add a batch axis"),
        ({"x": IMAGE.transpose(0, 3, 1, 2)}, InputError, "looks like NCHW"),
        ({"at": [0.5, 0]}, InputError, "floats are not rounded"),
        ({"at": [2**40, 0]}, InputError, "overflows int32"),
        ({"at": [0, 1]}, InputError, "out of range"),
        ({"shape": [2**31 - 1, 4, 5, 3]}, LimitError, "larger than this machine"),
    ],
)
def test_a_bad_feed(make, run, change, kind, cause):
    feeds = {name: x for name, x in (GOOD | change).items() if x is not None}
    session = onnx_exec.InferenceSession(make(), "numpy")
    with pytest.raises(kind, match=cause):
        session.run(None, feeds)
    np.testing.assert_array_equal(session.run(None, GOOD), [IMAGE[[0, 0]]] * 2)
    status, message = run(make(), feeds)
    assert status == 1 and message.startswith("error: ") and re.search(cause, message)


def test_awkward_arrays_are_taken(make, run):
    feeds = GOOD | {"x": np.asfortranarray(IMAGE, ">f8"), "at": np.uint64([0, 0])}
    assert run(make(), feeds) == (0, "")
    np.testing.assert_array_equal([*np.load("out.npz").values()], [IMAGE[[0, 0]]] * 2)
