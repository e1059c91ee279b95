"""Checks engines against a reference, and then times them in alternating blocks."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.cpu import worker
from benchmarks.cpu.engines import Feed
from benchmarks.cpu.worker import Worker
from onnx_exec.accuracy import TOLERANCES, relative_error

ROUNDS, BLOCK_SECONDS = 7, 0.12
# A case stops after fewer rounds, once it has taken this long for each engine.
FEWEST_ROUNDS, ENOUGH_SECONDS = 3, 1.5

# What was measured of one engine on one case, as it is stored: "error" and "tolerance", then "blocks" of
# times or a section's own figures. An engine that raised has a "failure".
Result = dict[str, Any]
Row = dict[str, Result]


@dataclass
class Case:
    """One timed call runs all of the `feeds`. Without a `tolerance`, each precision has its usual one."""

    label: str
    path: str
    feeds: list[Feed]
    tolerance: float | None = None

    def check(self, engine: str, got: Any, want: Any) -> Result:
        tolerance = self.tolerance or TOLERANCES[engine.partition(":")[2] or None]
        return {"error": relative_error(got, want), "tolerance": tolerance}


def is_right(result: Result) -> bool:
    return "failure" not in result and result["error"] <= result["tolerance"]


def median_seconds(result: Result) -> float:
    """The median of the blocks' medians, so that a quiet spell with many calls counts only once."""
    return statistics.median(map(statistics.median, result["blocks"]))


@contextmanager
def noting_failure(result: Result) -> Iterator[None]:
    """An engine that fails on one case costs only that cell."""
    try:
        yield
    except Exception as error:
        result["failure"] = f"{type(error).__name__}: {error}"


def alternate(workers: Mapping[str, Worker], row: Row) -> None:
    """Add blocks of times to each result. Every round starts with another engine."""
    worker.settle()
    engines, spent = list(workers), 0.0
    for turn in range(ROUNDS):
        first = turn % len(engines)
        for engine in engines[first:] + engines[:first]:
            if "failure" not in row[engine]:
                with noting_failure(row[engine]):
                    times = workers[engine].submit(worker.time_block, BLOCK_SECONDS).result()
                    row[engine].setdefault("blocks", []).append(times)
                    spent += sum(times)
        if turn + 1 >= FEWEST_ROUNDS and spent > ENOUGH_SECONDS * len(engines):
            return


def load_and_check(workers: Mapping[str, Worker], case: Case) -> Row:
    """The first engine is the reference."""
    loads: dict[str, Future] = {
        engine: process.submit(worker.load, engine, case.path, case.feeds)
        for engine, process in workers.items()
    }
    want, _ = next(iter(loads.values())).result()
    row: Row = {engine: {} for engine in workers}
    for engine, load in loads.items():
        with noting_failure(row[engine]):
            row[engine].update(case.check(engine, load.result()[0], want))
    return row


def race(
    engines: Sequence[str], cases: Iterable[Case], cores: int | None = None
) -> Iterator[tuple[str, Row]]:
    """Each case's label and results. Every engine has a process of its own."""
    with ExitStack() as stack:
        workers: dict[str, Worker] = {}
        for case in cases:
            workers = {
                engine: workers.get(engine) or stack.enter_context(Worker(cores)) for engine in engines
            }
            row = load_and_check(workers, case)
            alternate(workers, row)
            yield case.label, row
            # After a failure the process may be dead.
            workers = {engine: workers[engine] for engine in engines if "failure" not in row[engine]}
