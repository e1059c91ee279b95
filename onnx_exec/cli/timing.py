"""Times whole calls, from NumPy arrays in to NumPy arrays out."""

import time
from collections.abc import Callable
from typing import Any

from onnx_exec.cli.display import compile_progress


def first_call(call: Callable[[], Any]) -> tuple[Any, float]:
    """The result of a call that may compile kernels, and its seconds."""
    start = time.perf_counter()
    with compile_progress():
        result = call()
    return result, time.perf_counter() - start


def repeat(call: Callable[[], Any], runs: int, seconds: float = float("inf")) -> list[float]:
    """The time of each of `runs` calls, or of as many as start within `seconds`. There is at least one."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (len(times) < runs and time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
