import io
import json
import logging
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import parse
from onnx import numpy_helper
from PIL import Image

from onnx_exec import divergence
from onnx_exec.cli import main
from onnx_exec.cli.display import compile_progress


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of small models, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_EXEC_DEVICE", "numpy")
    onnx.save(parse("g (float[n] a, float[n] b) => (float[n] y) { d = Sub(a, b) y = Relu(d) }"), "sub.onnx")
    onnx.save(
        parse("g (float[1, 3, h, w] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }"), "colour.onnx"
    )
    np.save("five.npy", [5.0])
    np.save("two.npy", [2.0])

    def call(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return json.loads(out) if "--json" in line else out or err

    return call


@pytest.mark.parametrize(
    "inputs", ["five.npy two.npy", "b=two.npy five.npy", "both.npz", "b.pb five.npy", "five.npy lone.npz"]
)
def test_run_matches_files_to_inputs(cli, inputs):
    np.savez("both.npz", b=[2.0], a=[5.0])
    np.savez("lone.npz", [2.0])
    onnx.save_tensor(numpy_helper.from_array(np.array([2], np.float32), "b"), "b.pb")
    assert cli(f"run sub.onnx {inputs} --json -o out.npz")["outputs"] == {"y": [3]}
    assert np.load("out.npz")["y"].tolist() == [3]


def test_run_classifies_an_image_and_shows_labels_as_text(cli):
    Image.new("RGB", (30, 20), "lime").save("leaf.png")
    Path("labels.txt").write_text("red\n[bold]green\x1b[2J\nblue\n")
    lines = cli("run colour.onnx leaf.png --labels labels.txt --preprocess torch --top 1").splitlines()
    assert lines[1].split() == ["1", "97.6%", r"[bold]green\x1b[2J"]
    assert "NumPy" in lines[3] and lines[4].startswith("latency:")


def test_generated_inputs_follow_shape_and_seed(cli):
    first, again, other = (
        cli(f"run sub.onnx --json {options}")["outputs"]["y"]
        for options in ("--shape n=9", "--shape a=9", "--shape n=9 --seed 1")
    )
    assert len(first) == 9 and first == again != other


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run five.npy", 1, "appears to be a NumPy array"),
        ("run sub.onnx five.npy", 1, "missing 'b'"),
        ("run sub.onnx five.npy gone.npy", 1, "gone.npy cannot be read"),
        ("run sub.onnx five.npy two.npy two.npy", 1, "No input is left"),
        ("run sub.onnx c=five.npy", 1, "'c' is not an input"),
        ("run sub.onnx five.npy bad.npy", 1, "damaged"),
        ("run sub.onnx bad.npz", 1, "damaged"),
        ("run sub.onnx bad.pb", 1, "damaged"),
        ("run sub.onnx pickled.npy", 1, "plain arrays"),
        ("run sub.onnx --shape m=2", 1, "named sizes"),
        ("run sub.onnx --shape n=99999999999", 1, "Give a smaller shape"),
        ("run sub.onnx -o gone/out.npz", 1, "cannot be written"),
        ("run sub.onnx --shape n=-1", 2, "is not like"),
        ("run sub.onnx --precision fp8", 2, "fp16"),
        ("run colour.onnx gone.png", 1, "gone.png cannot be read: No such file"),
        ("convert face.tflite -o face.tflite", 2, "end its name in .onnx"),
        ("run", 2, "MODEL"),
    ],
)
def test_refusals(cli, line, status, message):
    for suffix in ("npy", "npz", "pb"):
        Path(f"bad.{suffix}").write_bytes(b"\xff" * 20)
    np.save("pickled.npy", np.array([{}]))
    assert message in cli(line, status)


def test_inspect(cli):
    report = cli("inspect sub.onnx --json")
    assert report["operators"] == {"Sub": 1, "Relu": 1}
    assert report["inputs"][0] == {"name": "a", "shape": ["n"], "type": "tensor(float)"}
    assert "d = Sub(a, b)" in cli("inspect sub.onnx --graph")


def test_names_that_the_locale_cannot_spell(cli, monkeypatch):
    model = onnx.load("sub.onnx")
    model.producer_name = "café"
    onnx.save(model, "sub.onnx")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    cli("inspect sub.onnx")
    assert rb"caf\xe9" in sys.stdout.buffer.getvalue()


def test_devices(cli):
    assert {"id": "numpy", "name": "NumPy", "kind": "numpy"} in cli("devices --json")


def test_bench(cli):
    report = cli("bench colour.onnx --shape x=1x3x8x9 --runs 4 --json")
    assert (report["runs"], report["shapes"]) == (4, {"x": [1, 3, 8, 9]})
    assert "median of 2 runs" in cli("bench sub.onnx --runs 2")


def test_profile(cli, device):
    table = cli(f"profile sub.onnx --shape n=100000 -d {device.id} --trace trace.json --kernels kernels")
    assert "Sub" in table and "end to end" in table
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sorted(" ".join(event["name"] for event in events).split()) == ["Relu", "Sub"]
    sources = [path.read_text() for path in Path("kernels").iterdir()]
    assert any("kernel" in source for source in sources) == (device.kind != "numpy")


def test_compare_agrees_with_onnxruntime(cli):
    assert "numpy agrees with onnxruntime" in cli("compare sub.onnx --against onnxruntime")


def test_compare_names_the_first_node_that_parts(cli):
    text = "g (float[64] x) => (float[64] y) { a = Abs(x) r = RandomUniformLike(a) y = Add(a, r) }"
    onnx.save(parse(text), "random.onnx")
    assert "first part at RandomUniformLike node 'r'" in cli("compare random.onnx --against onnxruntime", 1)


def test_compare_finds_a_fault_that_shows_only_when_fused(cli, monkeypatch):
    onnx.save(parse("g (float[4] x) => (float[4] y) { a = Abs(x) b = Exp(a) y = Neg(b) }"), "chain.onnx")
    honest_run = divergence.Engine.run

    def run(engine, model, feeds):
        model = divergence.load_model(model)
        is_wrong = engine.precision and "a" not in [value.name for value in model.outputs]
        return [y * 2 if is_wrong else y for y in honest_run(engine, model, feeds)]

    monkeypatch.setattr(divergence.Engine, "run", run)
    assert cli("compare chain.onnx --precision fp16 --json", 1)["first"]["operator"] == "Exp"


@pytest.mark.parametrize("terminal", [False, True])
def test_compiles_show_on_a_terminal_only(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with compile_progress():
        logging.getLogger("onnx_exec.build").info("Compiling 3 kernels")
    out, err = capsys.readouterr()
    assert not out and ("Compiling 3 kernels" in err) == terminal
