"""`onnx-exec run`."""

import statistics
import zipfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from onnx_exec import vision
from onnx_exec.cli import arguments, timing
from onnx_exec.cli.display import milliseconds, print_json, print_table, replacing, say
from onnx_exec.cli.run_folder import SUFFIXES, run_folder
from onnx_exec.converters.load import load_model
from onnx_exec.errors import InputError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Value
from onnx_exec.ir.printer import format_type
from onnx_exec.session import InferenceSession
from onnx_exec.vision.scores import scores_among

MAX_SHOWN = 8


def run(
    model: arguments.ModelArgument,
    inputs: arguments.InputsArgument = None,
    labels: Annotated[
        Path | None, typer.Option(help="Class names, one a line. Prints the top classes.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to print.")] = 5,
    preprocess: arguments.PreprocessOption = "torch",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the outputs as .npz, or a folder's as .csv or .jsonl."),
    ] = None,
    batch: arguments.BatchOption = None,
    device: arguments.DeviceOption = None,
    precision: arguments.PrecisionOption = None,
    shape: arguments.ShapeOption = None,
    seed: arguments.SeedOption = 0,
    fuse: arguments.FuseOption = True,
    pack: arguments.PackOption = True,
    check_finite: Annotated[
        bool, typer.Option("--check-finite", help="Stop at the first NaN or infinity.")
    ] = False,
    as_json: arguments.JsonOption = False,
) -> None:
    """Run a model on its inputs or on a folder of images, and print its outputs or its top classes."""
    folder = _folder_among(inputs or [], batch)
    suffixes = (".jsonl",) if folder and as_json else SUFFIXES if folder else (".npz",)
    if output and output.suffix.lower() not in suffixes:
        raise typer.BadParameter(
            f"The file's name must end in {' or '.join(suffixes)}.", param_hint="--output"
        )
    class_names = None if labels is None else vision.load_labels(labels)
    options: dict[str, Any] = {"fuse": fuse, "pack": pack, "check_finite": check_finite, "seed": seed}
    if folder:
        paths, shapes = vision.find_images(folder), arguments.parse_shapes(shape)
        images = vision.ImageSession(
            model, preprocess, device, precision, batch=batch, shapes=shapes, **options
        )
        as_lines = output.suffix.lower() == ".jsonl" if output else as_json
        return run_folder(images, paths, class_names, top, output, as_lines)
    loaded = load_model(model)
    feeds = arguments.gather_feeds(loaded, inputs, shape, preprocess, seed, as_pixels=True)
    session = InferenceSession(loaded, device, precision, **options)
    call = partial(session.run, None, feeds)
    results, first_seconds = timing.first_call(call)
    latency = statistics.median(timing.repeat(call, runs=5, seconds=0.5))
    outputs = {value.name: result for value, result in zip(loaded.outputs, results)}
    if output:
        _save(outputs, output)
    classes = None if class_names is None else _classify(results, class_names, top)

    if as_json:
        report = {
            "device": session.device.id,
            "latency_ms": latency * 1e3,
            "first_run_ms": first_seconds * 1e3,
        }
        if classes is None:
            print_json({**report, "outputs": outputs})
        else:
            print_json({**report, "classes": [[entry._asdict() for entry in item] for item in classes]})
        return
    if classes is None:
        print_table(["output", "type", "values"], ([name, *_summary(x)] for name, x in outputs.items()))
    for item in classes or ():
        rows = ([entry.class_index, f"{entry.probability:.1%}", entry.label] for entry in item)
        print_table(["class", "probability", "label"], rows, right=["class", "probability"])
    say()
    if feeds and not inputs:
        say(f"inputs:  generated, with seed {seed}")
    say(f"device:  {session.device.name} ({session.device.id})")
    say(f"latency: {milliseconds(latency)} (first run {milliseconds(first_seconds)})")


def _folder_among(inputs: list[str], batch: int | None) -> Path | None:
    folders = [Path(text) for text in inputs if Path(text).is_dir()]
    if folders and len(inputs) > 1:
        raise typer.BadParameter("A folder of images must be the only input.", param_hint="INPUT")
    if batch and not folders:
        raise typer.BadParameter("It is for a folder of images. Use --shape otherwise.", param_hint="--batch")
    return folders[0] if folders else None


def _classify(results: list[Any], labels: list[str], count: int) -> list[list[Any]]:
    """The top classes of each item of the batch, from the first output that has a score per label."""
    batches = [
        x.reshape(len(x) if x.ndim > 1 else 1, -1) for x in results if isinstance(x, np.ndarray) and x.size
    ]
    first_rows = [batch[0] for batch in batches]
    chosen = scores_among(first_rows, labels)
    scores = next(batch for batch, row in zip(batches, first_rows) if row is chosen)
    return [vision.top_classes(row, labels, count) for row in scores]


def _summary(x: Any) -> tuple[str, str]:
    if not isinstance(x, np.ndarray):
        return ("optional", "empty") if x is None else (type(x).__name__, f"{len(x)} items")
    first = x.reshape(-1)[:MAX_SHOWN]
    shown = " ".join(
        f"{float(item):.5g}" if dtypes.is_float(x.dtype) else repr(item) for item in first.tolist()
    )
    return format_type(Value.constant(x)), shown + (" ..." if x.size > MAX_SHOWN else "")


def _save(outputs: dict[str, Any], path: Path) -> None:
    """np.savez would mistake an output named "file" for its own argument, and pickle strings."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, x in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, _storable(name, x), allow_pickle=False)


def _storable(name: str, x: Any) -> np.ndarray:
    if not isinstance(x, np.ndarray):
        raise InputError(f"Output {name!r} is not a tensor, so an .npz file cannot hold it. Use --json.")
    if x.dtype.isbuiltin == 2:  # The format has no names for the types that ml_dtypes adds.
        return x.astype(np.float32 if dtypes.is_float(x.dtype) else np.int8)
    return x.astype(str) if x.dtype == dtypes.STRING else x
