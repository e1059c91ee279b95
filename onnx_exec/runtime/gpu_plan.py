"""Replays a plan on a GPU, where a run of small kernels may share one launch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_exec.compiler.schedule import Schedule
from onnx_exec.ir.indexing import estimate
from onnx_exec.kernels.opencl.gpu import program
from onnx_exec.kernels.opencl.program import ROW_OPERANDS, Program
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.runtime.buffer_plan import FAULT, BufferPlan, Call
from onnx_exec.runtime.plan import Binding

# A chain ends after this much work per compute unit, so that no launch trips a desktop's watchdog.
CHAIN_FLOPS, CHAIN_TILES = 10**9, 2000


class GpuPlan(BufferPlan):
    def __init__(self, schedule: Schedule, *args: Any) -> None:
        super().__init__(schedule, *args)
        self._counters = self.device.tensor(np.zeros(3 * program.COUNTER_INTS, np.int32))

    def assemble(self, kernels: Sequence[Kernel], notes: Sequence[str]) -> Program:
        self._region_count = 1 + len(self.schedule.inputs) + len(self.schedule.outputs) + len(self.blocks)
        room = program.CHAIN_WORDS - program.LINK_OPERANDS - len(self.schedule.symbols)
        allowed, threads = self._region_count <= program.MAX_REGIONS, self.device.target.threads
        able = [
            allowed and kernel.chained and len(kernel.operands) <= room and kernel.threads in (0, threads)
            for kernel in kernels
        ]
        # A chain is slower than a launch of its own for one kernel, and for one that overfills the device.
        self._chained = [
            own
            and (before or after if estimate(kernel.tiles) <= self.device.target.units else before and after)
            for kernel, before, own, after in zip(kernels, [False, *able], able, [*able[1:], False])
        ]
        kernels = [replace(kernel, chained=chained) for kernel, chained in zip(kernels, self._chained)]
        return program.assemble(kernels, notes, self.schedule.symbols, self._region_count, self.device.target)

    def entry(self, position: int) -> str:
        return "run" if self._chained[position] else super().entry(position)

    def calls(self, binding: Binding, positions: Sequence[int]) -> Iterator[Call]:
        units, chain = self.device.target.units, list[int]()
        words = flops = tiles = 0
        for position in positions:
            length = program.LINK_OPERANDS + len(self.launches[position].kernel.operands)
            full = len(binding.values) + words + length > program.CHAIN_WORDS
            if chain and (
                full
                or flops > CHAIN_FLOPS * units
                or tiles > CHAIN_TILES * units
                or not self._chained[position]
            ):
                yield self._chain(binding, chain)
                chain, words, flops, tiles = [], 0, 0, 0
            if self._chained[position]:
                chain.append(position)
                words, flops, tiles = (
                    words + length,
                    flops + binding.flops[position],
                    tiles + binding.tiles[position],
                )
            else:
                yield self.call(binding, position, [np.int32(position % 2)], binding.tiles[position])
        if chain:
            yield self._chain(binding, chain)

    def _chain(self, binding: Binding, positions: list[int]) -> Call:
        """Kernels that touch none of each other's results wait for the same tiles, and run side by side."""
        words, tickets, needed = list(binding.values), 0, 0
        read, written = set[Any](), set[Any]()
        for position in positions:
            operands = self.launches[position].kernel.operands
            places = [(self._slots.get(o.buffer, o.buffer), o.written) for o in operands]
            if any(place in written or (writes and place in read) for place, writes in places):
                needed, read, written = tickets, set(), set()
            for place, writes in places:
                (written if writes else read).add(place)
            first, tickets = tickets, tickets + binding.tiles[position]
            words += [self.code.functions[position], first, tickets, needed]
            row = binding.table[self.rows[position] + ROW_OPERANDS : self.rows[position + 1]]
            addresses = (row[::2] + 1 << program.REGION_SHIFT) + row[1::2]
            words += [program.LINK_OPERANDS + len(operands), *addresses.tolist()]
        table = self.device.tensor(np.array(words, np.int64))
        fixed = [table.memory, np.int32(len(words)), np.int32(tickets), self._counters.memory]
        regions, target = [FAULT, *range(self._region_count)], self.device.target
        return Call(self.kernel(positions[0]), fixed, regions, min(tickets, target.units), target.threads)
