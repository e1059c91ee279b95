"""Shares one arena among the buffers that pass data between kernels."""

from collections.abc import Container, Sequence

from onnx_exec.ir.indexing import estimate
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.steps import Kernel


def assign_slots(
    kernels: Sequence[Kernel], external: Container[Buffer], reuse: bool = True
) -> list[list[Buffer]]:
    """Groups of buffers that are never alive together. A slot is as large as its largest buffer.

    Slots, unlike fixed offsets, stay right for any value of the symbolic sizes.
    """
    last_use = {
        operand.buffer: position
        for position, kernel in enumerate(kernels)
        for operand in kernel.operands
        if operand.buffer.contents is None and operand.buffer not in external
    }
    slots: list[list[Buffer]] = []
    capacity: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: list[int] = []
    for position, kernel in enumerate(kernels):
        buffers = [operand.buffer for operand in kernel.operands if operand.buffer in last_use]
        for buffer in (buffer for buffer in buffers if buffer not in slot_of):
            needed = estimate(buffer.nbytes)
            if free:
                # The tightest slot that is large enough, or else the largest. Recent ones are still cached.
                slot = min(reversed(free), key=lambda n: (capacity[n] < needed, abs(capacity[n] - needed)))
                free.remove(slot)
            else:
                slot = len(slots)
                slots.append([])
                capacity.append(0)
            slots[slot].append(buffer)
            slot_of[buffer], capacity[slot] = slot, max(capacity[slot], needed)
        free += [slot_of[buffer] for buffer in buffers if reuse and last_use[buffer] == position]
    return slots
