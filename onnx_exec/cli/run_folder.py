"""`onnx-exec run` over a folder of images: a row of CSV or a line of JSON for each."""

import csv
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import typer

from onnx_exec import vision
from onnx_exec.cli.display import compile_progress, json_line, printable, replacing, track
from onnx_exec.vision.scores import Prediction, scores_among

SUFFIXES = (".csv", ".jsonl")


def results_of(
    session: vision.ImageSession, paths: Sequence[Path], title: str | None
) -> Iterator[vision.ImageResult]:
    """With progress on a terminal: first of the compile and then, given a title, of the files."""
    results = session.run_files(paths)
    with compile_progress():
        started = chain([next(results)], results)
    return track(started, title, len(paths)) if title else started


def warn_unreadable(result: vision.ImageResult) -> None:
    print("warning:", printable(str(result.error)), file=sys.stderr)


def run_folder(
    session: vision.ImageSession,
    paths: Sequence[Path],
    labels: list[str] | None,
    top: int,
    output: Path | None,
    as_json: bool,
) -> None:
    """Exits with 1, after all the others, if an image could not be read."""
    start, unread = time.perf_counter(), 0
    names = [value.name for value in session.session.get_outputs()]
    with _opened(output) as file:
        table = None if as_json else _Table(file)
        # Rows on a terminal show the progress themselves.
        for result in results_of(session, paths, None if file.isatty() else "Running"):
            record: dict[str, Any] = {"file": str(result.path)}
            if result.error:
                warn_unreadable(result)
                record["error"], unread = result.error, unread + 1
            elif labels is None and as_json:
                record["outputs"] = dict(zip(names, result.outputs))
            else:
                classes = vision.top_classes(scores_among(result.outputs, labels), labels, top)
                record["classes"] = [entry._asdict() for entry in classes]
            if table:
                table.add(record)
            else:
                print(json_line(record), file=file)
    rate, device = len(paths) / (time.perf_counter() - start), session.session.device
    failed = f", and {unread:,} unreadable" if unread else ""
    print(f"{len(paths) - unread:,} images{failed}, at {rate:.1f} a second on {device.id}.", file=sys.stderr)
    if unread:
        raise typer.Exit(1)


@contextmanager
def _opened(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
        return
    with replacing(output) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield file


class _Table:
    """A row for each of an image's classes, or one with its error."""

    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file, lineterminator="\n")
        self._write(["file", "rank", *Prediction._fields, "error"])

    def add(self, record: dict[str, Any]) -> None:
        if "error" in record:
            self._write([record["file"], "", *[""] * len(Prediction._fields), record["error"]])
        for rank, entry in enumerate(record.get("classes", ()), 1):
            index, label, probability = entry.values()
            self._write([record["file"], rank, index, label, f"{probability:.6f}", ""])

    def _write(self, cells: Iterable[Any]) -> None:
        """An apostrophe keeps a spreadsheet from taking a name or a label for a formula."""
        texts = (printable(str(cell)) for cell in cells)
        self._writer.writerow("'" * text.lstrip().startswith(("=", "+", "-", "@")) + text for text in texts)
