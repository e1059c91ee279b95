import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import parse
from PIL import Image

from onnx_exec.cli import main

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def colour_model(batch="N"):
    return parse(f"g (float[{batch},3,8,8] x) => (y) {{ mean = GlobalAveragePool(x)  y = Flatten(mean) }}")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command beside three class folders of three images, and one more that is misfiled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_EXEC_DEVICE", "numpy")
    onnx.save(colour_model(), "model.onnx")
    Path("labels.txt").write_text("red, scarlet\ngreen\nblue\n")
    for name, colour in COLOURS.items():
        Path("data", name).mkdir(parents=True)
        for number, suffix in enumerate(("png", "JPG", "bmp")):
            Image.new("RGB", (20 + number, 10), colour).save(f"data/{name}/{number}.{suffix}")
    Image.new("RGB", (9, 9), (200, 0, 255)).save("data/red/violet.png")
    Path("data/notes.txt").write_text("not an image")
    Path("data/red/._0.png").write_text("a resource fork")

    def call(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return call


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize(("batch", "options"), [("N", ""), ("N", "--batch 3"), ("1", ""), ("4", "")])
def test_each_image_gets_its_own_class_and_a_broken_one_stops_nothing(cli, batch, options):
    onnx.save(colour_model(batch), "model.onnx")
    Path("data/green/1.JPG").write_bytes(b"<html>")
    Path("data/green/loop").symlink_to("..")
    out, err = cli(f"run model.onnx data --labels labels.txt --top 1 {options}", status=1)
    labels = [row["label"] or "error" * bool(row["error"]) for row in rows_of(out)]
    assert labels == [*["blue"] * 3, "green", "error", "green", *["red, scarlet"] * 3, "blue"]
    assert "1.JPG is not an image" in err and "9 images, and 1 unreadable" in err


def test_json_lines_hold_classes_or_else_outputs(cli):
    cli("run model.onnx data/blue --labels labels.txt -o out.jsonl")
    first, _, _ = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert first["file"] == "data/blue/0.png" and first["classes"][0]["label"] == "blue"
    lines = cli("run model.onnx data/blue --json --preprocess tensorflow").out.splitlines()
    assert json.loads(lines[0])["outputs"]["y"] == pytest.approx([-1, -1, 1])


def test_names_and_labels_stay_text_in_csv(cli):
    Path("=cmd").mkdir()
    Path("data/red/0.png").rename('=cmd/a,"b"\n.png')
    Path("labels.txt").write_text("@SUM(1)\ngreen\nblue\n")
    cli("run model.onnx =cmd --labels labels.txt --top 1 -o out.csv")
    (row,) = rows_of(Path("out.csv").read_text())
    assert (row["file"], row["label"]) == ('\'=cmd/a,"b"\\n.png', "'@SUM(1)")


def test_a_failed_run_keeps_the_old_results(cli):
    Path("out.csv").write_text("old")
    Path("labels.txt").write_text("red\ngreen\n")
    assert "3 classes, but there are 2" in cli("run model.onnx data --labels labels.txt -o out.csv", 1).err
    assert Path("out.csv").read_text() == "old"


def test_a_converted_model_is_not_preprocessed_twice(cli):
    cli("convert model.onnx -o baked.onnx --preprocess caffe --sample data/red/violet.png")
    results = [
        json.loads(cli(f"run {model} data/red/violet.png --preprocess caffe --json").out)["outputs"]["y"]
        for model in ("model.onnx", "baked.onnx")
    ]
    np.testing.assert_allclose(results, [[[255 - 103.939, -116.779, 200 - 123.68]]] * 2, rtol=1e-6)


def test_validate_shows_both_precisions(cli):
    command = "validate model.onnx data --labels labels.txt --top 2 --precision fp16"
    report = json.loads(cli(f"{command} --json").out)
    assert (report["images"], report["top_1_changed"]) == (10, 0)
    figures = [(row["precision"], row["top_1"], row["top_n"]) for row in report["results"]]
    assert figures == [("fp16", 0.9, 1), ("as stored", 0.9, 1)]
    assert cli(command).out.splitlines()[1].split() == ["model.onnx", "fp16", "90.00%", "100.00%", "0"]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("data/list.txt", "red/0.png 0\r\n\r\nred/violet.png\t0\r\n", ""),
        ("list.csv", '\ufefffile,class\nred/0.png,"red, scarlet"\nred/violet.png,Scarlet', "--images data"),
        ("data/list.csv", "\r\nfile;class\r\nred/0.png;red, scarlet\r\n;\r\nred/violet.png;red, scarlet", ""),
        ("data/list.tsv", "red/0.png\tred, scarlet\nred/violet.png\tred, scarlet\n", ""),
    ],
)
def test_validate_reads_lists(cli, name, content, options):
    Path(name).write_bytes(content.encode())
    report = json.loads(cli(f"validate model.onnx {name} --labels labels.txt --json {options}").out)
    assert (report["images"], report["results"][0]["top_1"]) == (2, 0.5)


def test_without_labels_folders_count_in_sorted_order(cli):
    Path("data/red").rename("data/a red")
    Path("data/blue").rename("data/z blue")
    Path("data/green/0.png").write_bytes(b"")
    report = json.loads(cli("validate model.onnx data --json", status=1).out)
    assert report["unreadable"] == ["data/green/0.png"] and report["results"][0]["top_1"] == 8 / 9


@pytest.mark.parametrize(
    ("line", "listed", "status", "message"),
    [
        ("run model.onnx empty", "", 1, "holds no images"),
        ("run model.onnx data -o out.npz", "", 2, ".csv or .jsonl"),
        ("run model.onnx data data/red", "", 2, "only input"),
        ("run model.onnx data --preprocess torch:mean=1,2", "", 2, "3 channels"),
        ("run model.onnx data --shape N=2 --batch 4", "", 1, "fixed at 2"),
        ("validate model.onnx data/red", "", 1, "no class folder"),
        ("validate model.onnx list.txt", "data/red/0.png", 1, "Line 1"),
        ("validate model.onnx list.txt", "data/red/0.png 3", 1, "from 0 to 2"),
        ("validate model.onnx list.txt", "data/red/0.png red", 1, "Give --labels"),
        ("validate model.onnx list.txt", "red/0.png 0", 1, "--images"),
        (
            "validate model.onnx list.txt --labels labels.txt",
            "data/red/0.png pink",
            1,
            "not among the labels",
        ),
    ],
)
def test_refusals(cli, line, listed, status, message):
    Path("empty").mkdir()
    Path("list.txt").write_text(listed)
    assert message in cli(line, status).err


def test_a_terminal_gets_a_bar_and_the_results_stay_clean(cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    out, err = cli("run model.onnx data --top 1")
    assert "10/10" in err and len(rows_of(out)) == 10
