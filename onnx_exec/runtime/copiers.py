"""Threads that copy between arrays, since one alone is several times slower than the bus to a GPU."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from queue import SimpleQueue

import numpy as np

THREADS = 8
# The least that is worth waking a thread for.
SHARE_BYTES = 1 << 18


class _Copy:
    def __init__(self, to: np.ndarray, source: np.ndarray, threads: int) -> None:
        share = max(ceil(source.size / (threads * 4096)) * 4096, SHARE_BYTES)
        self.shares = [(to[n : n + share], source[n : n + share]) for n in range(0, source.size, share)]
        self._finished, self._end = itertools.count(1), SimpleQueue[None]()

    def make(self, share: int) -> None:
        np.copyto(*self.shares[share])
        if next(self._finished) == len(self.shares):
            self.shares = []
            self._end.put(None)

    def wait(self) -> None:
        """Ctrl-C could leave a `threading.Event` locked."""
        if self.shares:
            self._end.get()


class Copiers:
    """The threads never call the driver."""

    def __init__(self) -> None:
        self._jobs = SimpleQueue[tuple[_Copy, int]]()
        self._threads = min(os.cpu_count() or 1, THREADS)
        for _ in range(self._threads):
            threading.Thread(target=self._work, name="onnx_exec-copy", daemon=True).start()

    def _work(self) -> None:
        while True:
            _Copy.make(*self._jobs.get())

    @contextmanager
    def copying(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Iterator[list[_Copy]]:
        """Copies each pair's second run of bytes to its first, in order. Each copy can be waited for."""
        copies = [_Copy(to, source, self._threads) for to, source in pairs]
        for job in [(copy, share) for copy in copies for share in range(len(copy.shares))]:
            self._jobs.put(job)
        try:
            yield copies
        finally:
            for copy in copies:
                copy.wait()
