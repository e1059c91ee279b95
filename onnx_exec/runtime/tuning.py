"""Chooses a GPU's tiles by timing the ones that the rules rank best. Choices are kept in the kernel cache."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from onnx_exec.compiler.memory import assign_slots
from onnx_exec.compiler.schedule import Launch, Schedule
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.sizes import Symbol
from onnx_exec.kernels.opencl.generate import generate
from onnx_exec.kernels.opencl.gpu.generate import choices
from onnx_exec.kernels.opencl.steps import Kernel, Step
from onnx_exec.kernels.opencl.target import Target
from onnx_exec.runtime import cache
from onnx_exec.runtime.gpu_plan import GpuPlan
from onnx_exec.runtime.opencl import OpenCLDevice
from onnx_exec.runtime.workspace import Workspace

# The tilings that are tried of each template, the runs of a step in one timing, and the timings.
CANDIDATES, REPEATS, TIMINGS = 4, 16, 3
# The rules' choice stays unless another takes less than this share of its time.
MARGIN = 0.97


class Tuner:
    def __init__(self, device: OpenCLDevice, symbols: Sequence[Symbol]) -> None:
        self.device, self.symbols = device, symbols
        # Holds the operands of the timed kernels, and so is not the session's.
        self._workspace = Workspace(device)

    def generate(self, step: Step, target: Target) -> list[Kernel]:
        (tilings, make), by_rule = choices(step, target), generate(step, target)
        candidates = {repr(tiling): tiling for tiling in _shortlist(tilings)}
        if len(candidates) < 2:
            return by_rule
        texts = (text for kernel in by_rule for text in (kernel.label, kernel.body))
        name = cache.key(self.device.name, self.device.handle.driver_version, *candidates, *texts)
        chosen = (cache.load(name) or b"").decode()
        if chosen not in candidates:
            seconds = {text: self.time(make(tiling)) for text, tiling in candidates.items()}
            seconds[repr(tilings[0])] *= MARGIN
            chosen = min(seconds, key=seconds.__getitem__)
            cache.store(name, chosen.encode())
        return make(candidates[chosen])

    def time(self, kernels: list[Kernel]) -> float:
        """The seconds that the kernels take, when they follow each other as steps of a network do."""
        launches = [Launch(kernel, [], 0) for kernel in kernels] * REPEATS
        buffers = [[operand.buffer for operand in kernel.operands] for kernel in kernels]
        schedule = Schedule(self.symbols, [], [], launches, assign_slots(buffers, (), reuse=False), [])
        plan = GpuPlan(schedule, [], self._workspace)
        binding = plan.bind([estimate(symbol.size) for symbol in self.symbols])
        if binding.arena_bytes > self._workspace.arena.nbytes:
            # Tensor cores run faster on zeros than on data. These bits are finite in every float type.
            noise = np.random.default_rng(0).uniform(-1, 1, 4096).astype(np.float16).view(np.uint8)
            arena = self._workspace.reserve(binding.arena_bytes)
            self.device.upload(arena.memory, np.resize(noise, arena.nbytes))
        return min(plan.time(binding) for _ in range(TIMINGS)) / REPEATS


def _shortlist(tilings: Sequence[Any]) -> Iterator[Any]:
    for _, alike in groupby(sorted(tilings, key=lambda tiling: str(type(tiling))), type):
        yield from islice(alike, CANDIDATES)
