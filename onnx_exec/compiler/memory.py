"""Shares one arena among the buffers that pass data between kernels."""

from collections.abc import Container, Sequence

from onnx_exec.ir.indexing import estimate
from onnx_exec.kernels.opencl.buffers import Buffer


def assign_slots(
    uses: Sequence[Sequence[Buffer]], external: Container[Buffer], reuse: bool = True
) -> list[list[Buffer]]:
    """Groups of buffers that are never alive together. A slot is as large as its largest buffer.

    `uses` lists the buffers of each kernel or loop, in order.
    Slots, unlike fixed offsets, stay right for any value of the symbolic sizes.
    """
    last_use = {
        buffer: position
        for position, used in enumerate(uses)
        for buffer in used
        if buffer.contents is None and buffer not in external
    }
    slots: list[list[Buffer]] = []
    capacity: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: list[int] = []
    for position, used in enumerate(uses):
        buffers = [buffer for buffer in dict.fromkeys(used) if buffer in last_use]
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
