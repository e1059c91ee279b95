"""Memory and copies for a GPU with memory of its own."""

import ctypes
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from math import ceil
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

# A small copy takes one of the slots. A large one takes the area, in shares of at least the last size.
SLOTS, SLOT_BYTES, AREA_BYTES, SHARE_BYTES = 8, 1 << 21, 1 << 26, 1 << 20
THREADS, WAVES = 8, 4
# Larger buffers go back to the driver at once, and so do all idle ones once they add up to the second figure.
POOLED_BYTES, IDLE_BYTES = 1 << 26, 1 << 28


class Flag(NamedTuple):
    """An int on the device, which starts as 0, and the pinned place that it is read to."""

    memory: Any
    value: np.ndarray

    def read(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_copy(queue, self.value, self.memory, is_blocking=False)


class Transfers:
    """Copies go through pinned memory, which the GPU reads and writes several times faster than other memory.

    Threads fill it in waves, and the GPU reads each wave while they fill the next.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._lock = queue, threading.Lock()
        self._pool = MemoryPool(ImmediateAllocator(queue))
        self._slots = self._pinned(SLOTS * SLOT_BYTES).reshape(SLOTS, SLOT_BYTES)
        self._words: list[np.ndarray] = []
        # The last upload from each slot, and those from the large area.
        self._busy: list[cl.Event | None] = [None] * SLOTS
        self._leaving: list[cl.Event] = []
        self._workers = min(os.cpu_count() or 1, THREADS)
        self._threads = ThreadPoolExecutor(self._workers, "onnx_exec-copy")
        if hasattr(os, "register_at_fork"):
            # Freeing this would wait for events and unmap memory, which kills a forked child at its exit.
            os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(self)))

    def _pinned(self, nbytes: int) -> np.ndarray:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._queue.context, flags, nbytes)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._queue, buffer, access, 0, (nbytes,), np.dtype(np.uint8))[0]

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

    @cached_property
    def _area(self) -> np.ndarray:
        return self._pinned(AREA_BYTES)

    def upload(self, memory: Any, data: np.ndarray) -> None:
        """`data` may change as soon as this returns."""
        with self._lock:
            if data.size <= SLOT_BYTES:
                slot = self._idle_slot()
                staged = self._slots[slot, : data.size]
                np.copyto(staged, data)
                self._busy[slot] = cl.enqueue_copy(self._queue, memory, staged, is_blocking=False)
                return
            for first in range(0, data.size, AREA_BYTES):
                while self._leaving:
                    self._leaving.pop().wait()
                for start, staged in self._fill_area(data[first : first + AREA_BYTES]):
                    self._leaving.append(
                        cl.enqueue_copy(
                            self._queue, memory, staged, dst_offset=first + start, is_blocking=False
                        )
                    )
                    self._queue.flush()

    def download(self, memory: Any, data: np.ndarray) -> None:
        """The queue's order keeps this from overwriting what an upload still needs."""
        with self._lock:
            if data.size <= SLOT_BYTES:
                staged = self._slots[0, : data.size]
                cl.enqueue_copy(self._queue, staged, memory)
                np.copyto(data, staged)
                return
            for first in range(0, data.size, AREA_BYTES):
                reads = []
                for start in range(first, min(first + AREA_BYTES, data.size), SLOT_BYTES):
                    piece = data[start : start + SLOT_BYTES]
                    staged = self._area[start - first :][: piece.size]
                    event = cl.enqueue_copy(self._queue, staged, memory, src_offset=start, is_blocking=False)
                    reads.append((event, piece, staged))
                copies = []
                for event, piece, staged in reads:
                    event.wait()
                    copies.append(self._threads.submit(np.copyto, piece, staged))
                wait(copies)

    def _idle_slot(self) -> int:
        """The first, which is likely to be in the cache."""
        for slot, event in enumerate(self._busy):
            if not event or event.command_execution_status <= 0:
                return slot
        cl.wait_for_events([event for event in self._busy if event])
        return 0

    def _fill_area(self, source: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Copy on threads, which never call the driver. Yields each finished wave and its start."""
        threads = min(self._workers, ceil(source.size / SHARE_BYTES))
        share = ceil(source.size / (threads * WAVES * 4096)) * 4096
        to, done = self._area[: source.size], [SimpleQueue[None]() for _ in range(WAVES)]

        def work(thread: int) -> None:
            for wave in range(WAVES):
                start = (wave * threads + thread) * share
                np.copyto(to[start : start + share], source[start : start + share])
                done[wave].put(None)

        jobs = [self._threads.submit(work, thread) for thread in range(threads)]
        try:
            for start, finished in zip(range(0, source.size, threads * share), done):
                for _ in jobs:
                    finished.get()
                yield start, to[start : start + threads * share]
        finally:
            wait(jobs)
