"""A process that holds one engine, and the tasks that run in it."""

import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.cpu.engines import Feed, Run, import_engine, open_model

# The model that this process has open, and the feeds that make up one timed call.
_opened: list[tuple[Run, list[Feed]]] = []


class Worker:
    """With `cores`, the process may use only that many."""

    def __init__(self, cores: int | None = None, environment: Mapping[str, str] | None = None) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # The process inherits both, so they hold before any library counts the cores.
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, _one_thread_per_core_first(allowed)[:cores])
        with mock.patch.dict(os.environ, environment or {}, ORT_DISABLE_TELEMETRY="1"):
            for limit in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
                os.environ.pop(limit, None)
            self._pool.submit(int)
        os.sched_setaffinity(0, allowed)

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future:
        """The result comes only once the process is idle again."""
        return self._pool.submit(_then_settle, task, *arguments)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._pool.shutdown(cancel_futures=True)


def _one_thread_per_core_first(cpus: set[int]) -> list[int]:
    def is_second_thread(cpu: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.exists() and int(re.split("[,-]", siblings.read_text())[0]) != cpu

    return sorted(sorted(cpus), key=is_second_thread)


def settle(pause: float = 0.01, patience: float = 5) -> None:
    """Wait until this process's thread pools have stopped spinning."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
    raise RuntimeError("the engine's threads never went idle")


def _then_settle(task: Callable[..., Any], *arguments: Any) -> Any:
    result = task(*arguments)
    settle()
    return result


def _copied(outputs: list[Any]) -> list[np.ndarray]:
    """OpenVINO's outputs are overwritten by its next call."""
    return [np.array(x) for x in outputs]


def load(engine: str, path: str, feeds: list[Feed]) -> tuple[list[list[np.ndarray]], float]:
    """Open a model in place of the last. Returns each feed's outputs, and the seconds that all took."""
    _opened.clear()
    import_engine(engine)
    gc.collect()
    start = time.perf_counter()
    run = open_model(engine, path, feeds[0])
    outputs = [_copied(run(feed)) for feed in feeds]
    _opened.append((run, feeds))
    return outputs, time.perf_counter() - start


def time_block(seconds: float) -> list[float]:
    """The times of calls for about `seconds`. The first wakes the threads, and counts only if alone."""
    from onnx_exec.cli.timing import repeat

    ((run, feeds),) = _opened

    def call() -> None:
        for feed in feeds:
            run(feed)

    times = repeat(call, runs=10_000, seconds=seconds)
    return times[1:] or times


def peak_bytes(calls: int) -> int:
    """The peak resident set, after some more calls. `ru_maxrss` would include that of the parent."""
    ((run, feeds),) = _opened
    for feed in feeds * calls:
        run(feed)
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def meet_shapes(feeds: list[Feed]) -> tuple[list[list[np.ndarray]], list[float], int]:
    """Run each new feed twice. Returns the outputs, each first call's extra time, and the programs built."""
    from onnx_exec.runtime.opencl import OpenCLDevice

    ((run, _),) = _opened
    outputs, extra = [], []
    # A program counts even if it comes from the cache.
    with mock.patch.object(OpenCLDevice, "build", autospec=True, side_effect=OpenCLDevice.build) as build:
        for feed in feeds:
            start = time.perf_counter()
            outputs.append(run(feed))
            middle = time.perf_counter()
            run(feed)
            extra.append((middle - start) - (time.perf_counter() - middle))
    return outputs, extra, build.call_count
