"""Tables, JSON and progress. Text from a model or a file is shown as text, never as markup."""

import json
import logging
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from onnx_exec.errors import InputError
from onnx_exec.ir import dtypes

# Wide enough that no row is wrapped when the output goes to a file or a pipe.
PIPE_WIDTH = 10_000
# ASCII's and Latin-1's control characters, tab aside, and those that reverse the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters are spelled out, so that a name cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def say(line: str = "") -> None:
    print(printable(line))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], right: Sequence[str] = ()) -> None:
    """`right` names the columns of numbers."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        is_number = heading in right
        table.add_column(
            heading, justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else PIPE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(content: Any) -> None:
    print(json.dumps(_plain(content), indent=2))


def json_line(content: Any) -> str:
    return json.dumps(_plain(content))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is whole."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onnx-exec-") as folder:
            yield Path(folder, path.name)
            os.replace(Path(folder, path.name), path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Nothing was replaced.") from error


def track(items: Iterable[Any], title: str, total: int) -> Iterator[Any]:
    """The items, with a bar if standard error is a terminal. Lines for that terminal appear above it."""
    if not sys.stderr.isatty():
        yield from items
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        yield from bar.track(items, total, description=title)


def _plain(item: Any) -> Any:
    """JSON has no NaN, infinity or complex number, so those become strings."""
    if isinstance(item, np.ndarray | np.generic):
        return _plain((item.astype(np.float64) if dtypes.is_float(item.dtype) else item).tolist())
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    if isinstance(item, complex) or (isinstance(item, float) and not math.isfinite(item)):
        return str(item)
    return item


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f} ms"


class _LatestMessage(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__(logging.INFO)
        self._progress = progress
        self._task = progress.add_task("")

    def emit(self, record: logging.LogRecord) -> None:
        self._progress.update(self._task, description=printable(record.getMessage()))
        self._progress.start()


@contextmanager
def compile_progress() -> Iterator[None]:
    """Shows the compiles that happen within the block, if standard error is a terminal."""
    progress = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    logger, handler = logging.getLogger("onnx_exec.build"), _LatestMessage(progress)
    level = logger.level
    if sys.stderr.isatty():
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        if progress.live.is_started:
            progress.stop()
