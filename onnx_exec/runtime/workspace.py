"""The device memory that a session's plans share: one copy of the weights, and one arena."""

import hashlib
import mmap
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.runtime.locks import Lock
from onnx_exec.runtime.opencl import OpenCLDevice

# Every buffer starts on a multiple of this, which suits any device's widest access.
ALIGNMENT = 128
# Weights go into blocks of about this size, which bounds what staging them holds on the host.
BLOCK_BYTES = 1 << 28


@dataclass(eq=False)
class Block:
    memory: Any
    nbytes: int


@dataclass(eq=False)
class Placed:
    """Uploaded weights. They stay for as long as a plan holds this."""

    block: Block
    offset: int
    # Keeps the source's address from being used again, since that is its key.
    source: np.ndarray | None


def aligned(nbytes: Any) -> Any:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


def _key(buffer: Buffer) -> Hashable:
    """The model's weights are read-only and known by their address; others, by their bytes."""
    assert buffer.contents is not None
    source = buffer.contents.source
    if source.flags.writeable or source.nbytes <= 4096:
        identity: Hashable = hashlib.sha1(np.ascontiguousarray(source).reshape(-1).view(np.uint8)).digest()
    else:
        identity = source.ctypes.data, source.strides
    return identity, source.shape, source.dtype, buffer.dtype, buffer.contents.packing


def _drop_file_pages(array: np.ndarray) -> None:
    """If the array maps a file, stop holding that in memory. It is read again if it is needed."""
    owner: Any = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    # A writable map may hold changes that its file lacks.
    if owner is not None and hasattr(mmap, "MADV_DONTNEED") and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)


class Workspace:
    def __init__(self, device: OpenCLDevice) -> None:
        self.device = device
        self.arena = Block(None, -1)
        # Held while a run of launches is enqueued, so that no other comes between them.
        self.lock = Lock()
        self._weights: weakref.WeakValueDictionary[Hashable, Placed] = weakref.WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return max(self.arena.nbytes, 0) + sum(
            block.nbytes for block in {p.block for p in self._weights.values()}
        )

    def reserve(self, nbytes: int) -> Block:
        """The arena, grown if need be. Work that is under way keeps the old one."""
        arena = self.arena
        if nbytes > arena.nbytes:
            self.arena = arena = Block(self.device.allocate(nbytes), nbytes)
        return arena

    def place(self, buffers: Iterable[Buffer]) -> dict[Buffer, Placed]:
        """Upload those of the constant buffers that are not on the device yet."""
        keys = {buffer: _key(buffer) for buffer in buffers}
        found = {key: placed for key in keys.values() if (placed := self._weights.get(key))}
        batch: dict[Hashable, Buffer] = {}
        total = 0
        for key, buffer in {key: buffer for buffer, key in keys.items() if key not in found}.items():
            if batch and total + buffer.nbytes > min(BLOCK_BYTES, self.device.handle.max_mem_alloc_size):
                found.update(self._upload(batch))
                batch, total = {}, 0
            batch[key], total = buffer, total + aligned(buffer.nbytes)
        found.update(self._upload(batch) if batch else {})
        return {buffer: found[key] for buffer, key in keys.items()}

    def _upload(self, buffers: dict[Hashable, Buffer]) -> dict[Hashable, Placed]:
        total = sum(aligned(buffer.nbytes) for buffer in buffers.values())
        block = Block(self.device.allocate(total), total)
        staging = block.memory if self.device.shares_memory else np.zeros(total, np.uint8)
        placed, offset = {}, 0
        for key, buffer in buffers.items():
            contents = buffer.contents
            assert contents is not None
            out = staging[offset : offset + int(buffer.nbytes)].view(buffer.dtype)
            if contents.pack:
                contents.pack(contents.source, out)
            else:
                out.reshape(contents.source.shape)[...] = contents.source
            _drop_file_pages(contents.source)
            placed[key] = Placed(block, offset, None if contents.source.flags.writeable else contents.source)
            offset += aligned(buffer.nbytes)
        if staging is not block.memory:
            self.device.upload(block.memory, staging)
        self._weights.update(placed)
        return placed
