"""Times filters, histograms and a folder of JPEGs on the CPU, and rewrites the tables of docs/vision.md.

python -m benchmarks.vision [filters | histogram | folder]...
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import models
import onnx_exec
from benchmarks import pages
from benchmarks.cpu import engines, measure
from examples.image_filter import build_filter, to_batch
from onnx_exec import vision
from onnx_exec.webnn import ML

PAGE = Path(__file__).parents[1] / "docs" / "vision.md"
PEERS = ["onnxruntime", "openvino"]
FILTERS = {"grayscale": None, "blur 2": 2, "blur 10": 10, "blur 50": 50}
JPEGS, JPEG_SIZE = 1000, (500, 375)


def drivers() -> list[str]:
    return [device.id for device in onnx_exec.devices() if device.kind == "cpu"]


def photograph(size: tuple[int, int], mode: str = "RGB") -> np.ndarray:
    return np.array(Image.open(models.PHOTOGRAPH).convert(mode).resize(size))


def alternate(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median seconds of each call, taking turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def row(label: str, seconds: Mapping[str, float], unit: float) -> list[str]:
    """Each of our drivers' times comes with its lead over the fastest peer."""
    best = min(time for name, time in seconds.items() if name not in drivers())
    leads = {name: f" ({best / seconds[name]:.1f}x)" for name in drivers()}
    return [label, *(f"{time / unit:.2f}{leads.get(name, '')}" for name, time in seconds.items())]


def filter_cases(folder: Path) -> Iterator[measure.Case]:
    for name, radius in FILTERS.items():
        for layout in ("nchw", "nhwc"):
            pixels = to_batch(photograph((500, 500), "RGBA"), layout, "float32")
            path = folder / f"{radius}_{layout}.onnx"
            build_filter(ML().create_context(device="numpy"), pixels, layout, radius).save(path)
            yield measure.Case(f"{name}, {layout.upper()}", str(path), [{"image": pixels}])


def filters(folder: Path) -> str:
    rows = []
    for label, results in measure.race([*PEERS, *drivers()], filter_cases(folder)):
        assert all(map(measure.is_right, results.values())), results
        rows.append(row(label, {name: measure.median_seconds(x) for name, x in results.items()}, 1e-3))
    return pages.table(["Milliseconds", *PEERS, *drivers()], rows)


def bincount(image: np.ndarray) -> list[np.ndarray]:
    return [np.bincount(image[..., n].ravel(), minlength=256) for n in range(image.shape[2])]


def histogram(folder: Path) -> str:
    picture, rows = photograph((3840, 2160)), []
    images = {
        "RGB photograph": picture,
        "RGB, one colour": np.full_like(picture, 77),
        "grey photograph": picture[..., :1].copy(),
        "grey, one level": np.full_like(picture[..., :1], 77),
    }
    for label, image in images.items():
        calls = {"np.bincount": partial(bincount, image)}
        calls |= {name: partial(vision.histogram, image, name) for name in drivers()}
        assert all(np.array_equal(call(), bincount(image)) for call in calls.values())
        rows.append(row(label, alternate(calls, 7), 1e-3))
    return pages.table(["Milliseconds", "np.bincount", *drivers()], rows)


def write_jpegs(folder: Path) -> None:
    """Different crops of one photograph, at the usual size of ImageNet's."""
    folder.mkdir()
    source, random = Image.open(models.PHOTOGRAPH).convert("RGB"), np.random.default_rng(0)
    for number in range(JPEGS):
        left, top, right, bottom = random.uniform(0, 0.2, 4) * [*source.size, *source.size]
        box = (left, top, source.width - right, source.height - bottom)
        source.resize(JPEG_SIZE, box=box).save(folder / f"{number:04}.jpg", quality=90)


def folder_of_jpegs(folder: Path) -> str:
    """Whole processes, from their start to their end. The first run of each fills the caches."""
    model, images = models.fetch("mobilenetv2"), folder / "jpegs"
    write_jpegs(images)
    commands = {"Pillow and onnxruntime": ["-m", "benchmarks.plain_classifier", model, images]}
    for name in drivers():
        commands[name] = ["-m", "onnx_exec", "run", model, images, "--labels", models.labels(), "-d", name]

    # Both sides get compiled bytecode, as they have after an ordinary install.
    environment = {
        **os.environ,
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }

    def best_classes(command: list[Any]) -> list[str]:
        printed = subprocess.check_output([sys.executable, *command], env=environment, text=True)
        return [line["class_index"] for line in csv.DictReader(printed.splitlines()) if line["rank"] == "1"]

    calls = {name: partial(best_classes, command) for name, command in commands.items()}
    want, *others = (call() for call in calls.values())
    assert len(want) == JPEGS and all(got == want for got in others)
    return pages.table(["Seconds", *calls], [row(f"{JPEGS:,} JPEGs", alternate(calls, 3), 1)])


SECTIONS = {"filters": filters, "histogram": histogram, "folder": folder_of_jpegs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"default: {', '.join(SECTIONS)}")
    names, machine = parser.parse_args().sections or SECTIONS, engines.describe()
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"unknown section {', '.join(sorted(unknown))}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            text = (
                f"{SECTIONS[name](Path(folder))}\n\nMeasured on {machine['cores']} cores of {machine['cpu']}."
            )
        print(text, flush=True)
        pages.rewrite(PAGE, name, text)


if __name__ == "__main__":
    main()
