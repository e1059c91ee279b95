"""Memory and copies for a GPU with memory of its own."""

import ctypes
import itertools
import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

SLOT_BYTES, SLOTS, THREADS = 1 << 21, 16, 8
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
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, THREADS), "onnx_exec-copy")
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

    def upload(self, memory: Any, data: np.ndarray) -> None:
        """`data` may change as soon as this returns."""

        def send(slot: int, start: int, staged: np.ndarray, filling: Future[None] | None) -> None:
            if filling:
                filling.result()
            self._busy[slot] = cl.enqueue_copy(
                self._queue, memory, staged, dst_offset=start, is_blocking=False
            )
            if filling:
                self._queue.flush()

        with self._lock:
            waiting = deque[Any]()
            for start in range(0, data.size, SLOT_BYTES):
                piece = data[start : start + SLOT_BYTES]
                slot, staged = self._free_slot(piece.size, data.size)
                waiting.append((slot, start, staged, self._copy(staged, piece, data.size)))
                if len(waiting) > THREADS:
                    send(*waiting.popleft())
            for arguments in waiting:
                send(*arguments)

    def download(self, memory: Any, data: np.ndarray) -> None:
        with self._lock:
            for first in range(0, data.size, SLOTS * SLOT_BYTES):
                reads, copies = [], []
                for start in range(first, data.size, SLOT_BYTES)[:SLOTS]:
                    piece = data[start : start + SLOT_BYTES]
                    staged = self._free_slot(piece.size, data.size)[1]
                    event = cl.enqueue_copy(self._queue, staged, memory, src_offset=start, is_blocking=False)
                    reads.append((event, piece, staged))
                for event, piece, staged in reads:
                    event.wait()
                    copies.append(self._copy(piece, staged, data.size))
                for copy in filter(None, copies):
                    copy.result()

    def _copy(self, to: np.ndarray, source: np.ndarray, total: int) -> Future[None] | None:
        """Copy one piece of `total` bytes: on a thread if there are others. Threads never call the driver."""
        if total > SLOT_BYTES:
            return self._threads.submit(np.copyto, to, source)
        np.copyto(to, source)
        return None

    def _free_slot(self, nbytes: int, total: int) -> tuple[int, np.ndarray]:
        """A lone piece takes the first idle slot, which is likely to be in the cache."""
        idle = (n for n, event in enumerate(self._busy) if not event or event.command_execution_status <= 0)
        slot = next(itertools.chain(idle if total <= SLOT_BYTES else (), self._turns))
        if (event := self._busy[slot]) is not None:
            event.wait()
            self._busy[slot] = None
        return slot, self._slots[slot, :nbytes]
