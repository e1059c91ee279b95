"""Pinned memory: memory of the host that a GPU reads and writes several times faster than any other."""

import contextlib
import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from onnx_exec.runtime import nvidia
from onnx_exec.runtime.locks import Lock

# What a mailbox holds. Kernels can afford to reach this much across the bus.
MAILBOX_BYTES = 4096
# The least result that is worth pinning, and the most blocks and bytes that are pinned for results.
LEAST_RESULT, RESULT_BLOCKS, RESULT_BYTES = 1 << 16, 32, 1 << 28


class Mailbox:
    """A small buffer, and the pinned bytes that it is copied from and to."""

    def __init__(self, memory: cl.Buffer, contents: np.ndarray) -> None:
        self.memory, self.contents = memory, contents
        self.flag = contents[:4].view(np.int32).data

    def send(self, queue: cl.CommandQueue) -> None:
        # Kept, since dropping a copy's event waits for it.
        self._sent = cl.enqueue_copy(queue, self.memory, self.contents, is_blocking=False)

    def fetch(self, queue: cl.CommandQueue, written: cl.Event) -> cl.Event:
        """The event after which the contents show what kernels had `written`."""
        return cl.enqueue_copy(queue, self.contents, self.memory, is_blocking=False)


class _DirectMailbox(Mailbox):
    """The buffer is the pinned bytes themselves. That saves a copy, which costs more than a launch."""

    def send(self, queue: cl.CommandQueue) -> None:
        pass

    def fetch(self, queue: cl.CommandQueue, written: cl.Event) -> cl.Event:
        return written


@dataclass
class _Block:
    # Listed first, so that it is released before its memory.
    pin: cl.Buffer
    memory: mmap.mmap
    # The array that all the caller's views of the block keep alive.
    lent: Callable[[], np.ndarray | None]


class Pinned:
    def __init__(self, queue: cl.CommandQueue, driver: nvidia.Driver | None) -> None:
        self._queue, self._driver = queue, driver
        self._lock, self._blocks = Lock(), list[_Block]()
        # Whoever takes one of these puts it back, once the device has finished with it.
        self.mailboxes: list[Mailbox] = []

    def _mapped(self, buffer: cl.Buffer) -> np.ndarray:
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._queue, buffer, access, 0, (buffer.size,), np.dtype(np.uint8))[0]

    def staging(self, nbytes: int) -> np.ndarray:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        return self._mapped(cl.Buffer(self._queue.context, flags, nbytes))

    def mailbox(self) -> Mailbox:
        with self._lock:
            if self.mailboxes:
                return self.mailboxes.pop()
        if self._driver:
            buffer = self._driver.buffer(cl.mem_flags.READ_WRITE, nvidia.ON_HOST, MAILBOX_BYTES)
            return _DirectMailbox(buffer, self._mapped(buffer))
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, MAILBOX_BYTES)
        return Mailbox(buffer, self.staging(MAILBOX_BYTES))

    def result(self, nbytes: int) -> np.ndarray | None:
        """Bytes that a caller may keep. They serve another result once no array shows them any more.

        The memory is the process's own, since the driver's is shared with a forked child.
        """
        if nbytes < LEAST_RESULT:
            return None
        size = 1 << (nbytes - 1).bit_length()
        with self._lock:
            idle = (block for block in self._blocks if len(block.memory) == size and block.lent() is None)
            if (block := next(idle, None) or self._new_block(size)) is None:
                return None
            array = np.frombuffer(block.memory, np.uint8, nbytes)
            block.lent = weakref.ref(array)
        return array

    def _new_block(self, size: int) -> _Block | None:
        def has_room(blocks: list[_Block]) -> bool:
            return len(blocks) < RESULT_BLOCKS and size + sum(len(x.memory) for x in blocks) <= RESULT_BYTES

        lent = [block for block in self._blocks if block.lent() is not None]
        if self._driver is None or not has_room(lent):
            return None
        if not has_room(self._blocks):
            self._blocks = lent
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        address = np.frombuffer(memory).ctypes.data
        try:
            pin = self._driver.buffer(cl.mem_flags.USE_HOST_PTR, nvidia.PIN, size, address)
        except MemoryError:
            return None
        self._blocks.append(_Block(pin, memory, lambda: None))
        return self._blocks[-1]
