"""Memory and copies for a GPU with memory of its own."""

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

SLOT_BYTES, SLOTS = 1 << 21, 16
# Larger buffers go back to the driver at once, and so do all idle ones once they add up to the second figure.
POOLED_BYTES, IDLE_BYTES = 1 << 26, 1 << 28


class Flag(NamedTuple):
    """An int on the device, which starts as 0, and the pinned place that it is read to."""

    memory: Any
    value: np.ndarray

    def read(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_copy(queue, self.value, self.memory, is_blocking=False)


class Transfers:
    """Copies go through pinned slots, which the GPU reads and writes several times faster than other memory.

    Threads fill some slots while the GPU empties others.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._lock = queue, threading.Lock()
        self._pool = MemoryPool(ImmediateAllocator(queue))
        self._slots = self._pinned(SLOTS * SLOT_BYTES).reshape(SLOTS, SLOT_BYTES)
        self._words: list[np.ndarray] = []
        # The last upload from each slot.
        self._busy: list[cl.Event | None] = [None] * SLOTS
        self._turns = itertools.cycle(range(SLOTS))
        self._workers = min(os.cpu_count() or 1, SLOTS // 2)
        self._threads = ThreadPoolExecutor(self._workers, "onnx_exec-copy")

    def _pinned(self, nbytes: int) -> np.ndarray:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer, access = cl.Buffer(self._queue.context, flags, nbytes), cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._queue, buffer, access, 0, nbytes, np.uint8)[0]

    def flag(self) -> Flag:
        memory = self.allocate(4)
        self.upload(memory, np.zeros(4, np.uint8))
        with self._lock:
            self._words = self._words or list(self._pinned(4096).view(np.int32).reshape(-1, 1))
            return Flag(memory, self._words.pop())

    def allocate(self, nbytes: int) -> Any:
        """The driver takes longer to allocate than a small network takes to run, so buffers are reused."""
        if nbytes > POOLED_BYTES:
            return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, nbytes)
        if self._pool.managed_bytes - self._pool.active_bytes > IDLE_BYTES:
            self._pool.free_held()
        return self._pool.allocate(nbytes)

    def upload(self, memory: Any, data: np.ndarray) -> None:
        """`data` may change as soon as this returns."""

        def send(slot: int, start: int) -> None:
            piece = data[start : start + SLOT_BYTES]
            staged = self._free_slot(slot)[: piece.size]
            staged[:] = piece
            self._busy[slot] = cl.enqueue_copy(
                self._queue, memory, staged, dst_offset=start, is_blocking=False
            )
            self._queue.flush()

        self._in_pieces(send, data.size)

    def download(self, memory: Any, data: np.ndarray) -> None:
        def fetch(slot: int, start: int) -> None:
            piece = data[start : start + SLOT_BYTES]
            staged = self._free_slot(slot)[: piece.size]
            cl.enqueue_copy(self._queue, staged, memory, src_offset=start, is_blocking=False).wait()
            piece[:] = staged

        self._in_pieces(fetch, data.size)

    def _free_slot(self, slot: int) -> np.ndarray:
        if (event := self._busy[slot]) is not None:
            event.wait()
            self._busy[slot] = None
        return self._slots[slot]

    def _in_pieces(self, move: Callable[[int, int], None], nbytes: int) -> None:
        starts = range(0, nbytes, SLOT_BYTES)

        def work(worker: int) -> None:
            for turn, start in enumerate(starts[worker :: self._workers]):
                move(2 * worker + turn % 2, start)

        with self._lock:
            if len(starts) == 1:
                move(next(self._turns), 0)
                return
            jobs = [self._threads.submit(work, worker) for worker in range(min(self._workers, len(starts)))]
            try:
                for job in jobs:
                    job.result()
            finally:
                wait(jobs)
