"""`onnx-exec validate`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from onnx_exec import vision
from onnx_exec.cli import arguments
from onnx_exec.cli.display import print_json, print_table, say
from onnx_exec.cli.run_folder import results_of, warn_unreadable
from onnx_exec.errors import InputError
from onnx_exec.vision.datasets import Dataset, load_dataset
from onnx_exec.vision.scores import check_label_count, scores_among

# The best class of an image whose scores hold NaN, and the rank of its true one.
NO_CLASS, NO_RANK = -1, np.inf


@dataclass
class Tally:
    """For each image that could be read: its best class, and the rank of the true one, from 0."""

    best: list[int] = field(default_factory=list)
    ranks: list[float] = field(default_factory=list)
    unreadable: list[vision.ImageResult] = field(default_factory=list)

    def add(self, scores: np.ndarray, truth: int) -> None:
        order, valid = np.argsort(-scores, kind="stable"), not np.isnan(scores).any()
        self.best.append(int(order[0]) if valid else NO_CLASS)
        self.ranks.append(int(np.argmax(order == truth)) if valid else NO_RANK)

    def accuracy(self, top: int) -> float:
        return float(np.mean(np.less(self.ranks, top)))


def validate(
    model: arguments.ModelArgument,
    data: Annotated[
        Path, typer.Argument(help="A folder with a folder for each class, or a list of files and classes.")
    ],
    labels: Annotated[
        Path | None, typer.Option(help="Class names, one a line, in the model's order.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(help="The folder of a list's files. The default is the list's own.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="The N of top-N accuracy.")] = 5,
    preprocess: arguments.PreprocessOption = "torch",
    precision: arguments.PrecisionOption = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare with this model, such as the fp32 original.")
    ] = None,
    device: arguments.DeviceOption = None,
    batch: arguments.BatchOption = None,
    shape: arguments.ShapeOption = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Measure a classifier's top-1 and top-N accuracy. With --precision, the stored one is shown too."""
    class_names = None if labels is None else vision.load_labels(labels)
    dataset, shapes = load_dataset(data, class_names, images), arguments.parse_shapes(shape)
    runs = [(model, precision), *([(against or model, None)] if precision or against else [])]
    sessions = [
        vision.ImageSession(source, preprocess, device, narrow, batch=batch, shapes=shapes)
        for source, narrow in runs
    ]
    tallies = [_tally(session, dataset, class_names) for session in sessions]
    first = tallies[0]
    for result in first.unreadable:
        warn_unreadable(result)
    if not first.ranks:
        raise InputError(f"None of the images of {data} can be read. --images says where a list's files are.")
    rows = [
        {
            "model": source,
            "precision": narrow or "as stored",
            "top_1": tally.accuracy(1),
            "top_n": tally.accuracy(top),
            "nan": tally.best.count(NO_CLASS),
        }
        for (source, narrow), tally in zip(runs, tallies)
    ]
    changed = sum(a != b for a, b in zip(first.best, tallies[-1].best)) if len(runs) > 1 else None
    unreadable = [str(result.path) for result in first.unreadable]
    if as_json:
        counts = {"images": len(first.ranks), "unreadable": unreadable, "n": top, "top_1_changed": changed}
        print_json({"device": sessions[0].session.device.id, **counts, "results": rows})
    else:
        headings = ["model", "precision", "top-1", f"top-{top}", "NaN"]
        cells = (
            [r["model"], r["precision"], f"{r['top_1']:.2%}", f"{r['top_n']:.2%}", r["nan"]] for r in rows
        )
        print_table(headings, cells, right=headings[2:])
        say()
        say(
            f"{len(first.ranks):,} images"
            + f", without {len(unreadable):,} unreadable" * bool(unreadable)
            + "."
        )
        if changed is not None:
            say(f"The best class differs for {changed:,}.")
    if unreadable:
        raise typer.Exit(1)


def _tally(session: vision.ImageSession, dataset: Dataset, labels: list[str] | None) -> Tally:
    tally, highest = Tally(), max(dataset.classes)
    for result, truth in zip(results_of(session, dataset.paths, "Validating"), dataset.classes, strict=True):
        if result.error:
            tally.unreadable.append(result)
            continue
        scores = scores_among(result.outputs, labels).astype(np.float64).ravel()
        if labels is not None:
            check_label_count(len(scores), labels)
        if dataset.sorted_classes not in (None, len(scores)):
            raise InputError(
                f"The model scores {len(scores)} classes and the data has {dataset.sorted_classes}, so their "
                "order does not say which is which. Give --labels, or name the classes by their indices."
            )
        if highest >= len(scores):
            raise InputError(
                f"The data has class {highest}, but the model's run from 0 to {len(scores) - 1}."
            )
        tally.add(scores, truth)
    return tally
