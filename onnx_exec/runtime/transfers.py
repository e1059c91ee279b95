"""Memory and copies for a GPU with memory of its own."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from onnx_exec.runtime import nvidia
from onnx_exec.runtime.copiers import Copiers
from onnx_exec.runtime.locks import Lock
from onnx_exec.runtime.pinned import Pinned

# A small copy takes one of the slots. A large one takes the area, in about so many waves.
SLOTS, SLOT_BYTES, AREA_BYTES, WAVES = 8, 1 << 21, 1 << 26, 2
# Larger buffers go back to the driver at once, and so do all idle ones once they add up to the second figure.
POOLED_BYTES, IDLE_BYTES = 1 << 26, 1 << 28
# Memory on the device, and its bytes on the host.
Pair = tuple[Any, np.ndarray]


class _Wave(NamedTuple):
    """A part of a large copy, and its place in the area."""

    memory: Any
    offset: int
    data: np.ndarray
    staged: np.ndarray


class Transfers:
    """Copies go through pinned memory. Threads fill it in waves, and the GPU reads each while they go on."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self.driver = queue, nvidia.driver(queue)
        self.pinned = Pinned(queue, self.driver)
        self._slot_lock, self._area_lock = Lock(), Lock()
        self._pool = MemoryPool(ImmediateAllocator(queue))
        self._slots = self.pinned.staging(SLOTS * SLOT_BYTES).reshape(SLOTS, SLOT_BYTES)
        # The last upload from each slot, and those from the area.
        self._busy: list[cl.Event | None] = [None] * SLOTS
        self._leaving: list[cl.Event] = []
        if hasattr(os, "register_at_fork"):
            # Freeing this would wait for events and unmap memory, which kills a forked child at its exit.
            os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(self)))

    def allocate(self, nbytes: int) -> Any:
        """The driver takes longer to allocate than a small network takes to run, so buffers are reused."""
        if nbytes > POOLED_BYTES:
            return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, nbytes)
        if self._pool.managed_bytes - self._pool.active_bytes > IDLE_BYTES:
            self._pool.free_held()
        return self._pool.allocate(nbytes)

    @cached_property
    def _area(self) -> np.ndarray:
        return self.pinned.staging(AREA_BYTES)

    @cached_property
    def _copiers(self) -> Copiers:
        return Copiers()

    @cached_property
    def _side_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._queue.context)

    def upload(self, memory: Any, data: np.ndarray) -> None:
        """`data` may change as soon as this returns."""
        if data.size > SLOT_BYTES:
            with self._area_lock:
                self._send([(memory, data)], self._queue, lambda *_: None)
            return
        with self._slot_lock:
            slot = self._idle_slot()
            staged = self._slots[slot, : data.size]
            staged[...] = data
            self._busy[slot] = cl.enqueue_copy(self._queue, memory, staged, is_blocking=False)

    def upload_beside(self, groups: Sequence[Sequence[Pair]], start: Callable[[int], None]) -> None:
        """Upload the groups in turn. The work that `start(n)` enqueues runs beside the later copies."""
        lasts = {id(group[-1][0]): n for n, group in enumerate(groups)}

        def arrived(memory: Any, event: cl.Event) -> None:
            if id(memory) in lasts:
                cl.enqueue_barrier(self._queue, [event])
                start(lasts[id(memory)])
                self._queue.flush()

        with self._area_lock:
            # Dispatched work may still be using memory that has gone back to the pool.
            self._queue.finish()
            self._send([pair for group in groups for pair in group], self._side_queue, arrived)

    def _send(self, pairs: Sequence[Pair], queue: Any, arrived: Callable[[Any, cl.Event], None]) -> None:
        ends = {id(memory): data.size for memory, data in pairs}
        for waves in self._rounds(pairs):
            with self._copiers.copying([(wave.staged, wave.data) for wave in waves]) as filled:
                for (memory, offset, _, staged), ready in zip(waves, filled):
                    ready.wait()
                    event = cl.enqueue_copy(queue, memory, staged, dst_offset=offset, is_blocking=False)
                    self._leaving.append(event)
                    queue.flush()
                    if offset + staged.size == ends[id(memory)]:
                        arrived(memory, event)

    def download(self, memory: Any, data: np.ndarray) -> None:
        if data.size <= SLOT_BYTES:
            with self._slot_lock:
                # The queue's order keeps this from overwriting what an upload still needs.
                staged = self._slots[0, : data.size]
                cl.enqueue_copy(self._queue, staged, memory)
                data[...] = staged
            return
        with self._area_lock:
            for waves in self._rounds([(memory, data)]):
                reads = [
                    cl.enqueue_copy(
                        self._queue, wave.staged, memory, src_offset=wave.offset, is_blocking=False
                    )
                    for wave in waves
                ]
                for wave, read in zip(waves, reads):
                    read.wait()
                    with self._copiers.copying([(wave.data, wave.staged)]):
                        pass

    def _idle_slot(self) -> int:
        """The first, which is likely to be in the cache."""
        for slot, event in enumerate(self._busy):
            if not event or event.command_execution_status <= 0:
                return slot
        cl.wait_for_events([event for event in self._busy if event])
        return 0

    def _rounds(self, pairs: Sequence[Pair]) -> Iterator[list[_Wave]]:
        """The waves that fill the area once, each time that it is free."""
        length = max(-(-min(sum(data.size for _, data in pairs), AREA_BYTES) // WAVES), SLOT_BYTES)
        rounds, used = [list[_Wave]()], 0
        for memory, data in pairs:
            for offset in range(0, data.size, length):
                part = data[offset : offset + length]
                if used + part.size > AREA_BYTES:
                    rounds, used = [*rounds, []], 0
                rounds[-1].append(_Wave(memory, offset, part, self._area[used : used + part.size]))
                used += part.size
        for waves in rounds:
            while self._leaving:
                self._leaving.pop().wait()
            yield waves
