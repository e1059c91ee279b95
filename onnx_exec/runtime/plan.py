"""A compiled segment, ready to replay for any sizes that its guards allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_exec.compiler.schedule import Launch, Schedule, check_counts, runs
from onnx_exec.errors import NumericError
from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.shapes import Shape
from onnx_exec.ir.sizes import Size
from onnx_exec.kernels.opencl import program
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.runtime.profile import ProfiledStep
from onnx_exec.runtime.workspace import Workspace, aligned


@dataclass
class Binding:
    """A plan's numbers for one set of sizes."""

    values: list[int]
    table: np.ndarray
    arena_bytes: int
    scratch_bytes: int
    tiles: list[int]
    flops: list[int]
    shapes: list[tuple[int, ...]]
    # Those of loops count once for each turn.
    kernel_runs: int
    # The table, where the device's kernels can read it.
    uploaded: Any = None


class Plan:
    """Lays out the launch table. Subclasses launch it in the way that their device allows.

    Regions are numbered: the arena, the inputs, the outputs, then the blocks of weights.
    """

    one_launch = False

    def __init__(self, schedule: Schedule, shapes: Sequence[Shape], workspace: Workspace) -> None:
        self.schedule, self.workspace, self.device = schedule, workspace, workspace.device
        self.launches = schedule.launches
        kernels = [launch.kernel for launch in self.launches]
        buffers = list(dict.fromkeys(operand.buffer for kernel in kernels for operand in kernel.operands))
        self.weights = workspace.place(buffer for buffer in buffers if buffer.contents)
        self.blocks = list(dict.fromkeys(placed.block for placed in self.weights.values()))
        self.code = self.assemble(kernels, [launch.note for launch in self.launches])
        operators = dict.fromkeys(node.op for launch in self.launches for node in launch.nodes)
        self.program = self.device.build(self.code.source, f"the kernels for {', '.join(operators)}")
        self.may_fault = any("*fault" in kernel.body for kernel in kernels)
        self._slots = {buffer: n for n, slot in enumerate(schedule.slots) for buffer in slot}
        self._lay_out_table()
        groups: list[Sequence[Size]] = [
            [kernel.tiles for kernel in kernels],
            [kernel.scratch_bytes for kernel in kernels],
            [launch.flops for launch in self.launches],
            [loop.count for loop in self._loops],
            [*schedule.counts, *(buffer.size for buffer in buffers)],
            *([buffer.nbytes for buffer in slot] for slot in schedule.slots),
            *shapes,
        ]
        self._evaluate = [sizes.evaluator(group, schedule.symbols) for group in groups]

    def assemble(self, kernels: Sequence[Kernel], notes: Sequence[str]) -> program.Program:
        return program.assemble(kernels, notes, self.schedule.symbols, self.device.target, self.one_launch)

    def _lay_out_table(self) -> None:
        ends = [*self.schedule.inputs, *self.schedule.outputs]
        self._regions = {buffer: 1 + n for n, buffer in enumerate(ends)}
        self._regions.update({b: 1 + len(ends) + self.blocks.index(p.block) for b, p in self.weights.items()})
        table, in_arena = [0] * len(self.schedule.symbols), []
        self.rows = []
        for launch, function in zip(self.launches, self.code.functions, strict=True):
            self.rows.append(len(table))
            table += [function, 0, program.ROW_OPERANDS + 2 * len(launch.kernel.operands), 0, 0]
            for operand in launch.kernel.operands:
                buffer = operand.buffer
                start = self.weights[buffer].offset if buffer.contents else 0
                if buffer in self._slots:
                    in_arena.append((len(table) + 1, self._slots[buffer]))
                table += [self.region(buffer), start + operand.offset * buffer.dtype.itemsize]
        self.rows.append(len(table))
        self._table = np.array(table, np.int64)
        self.runs = runs(self.launches)
        self._loops = {loop: run for run in self.runs if (loop := self.launches[run[0]].loop)}
        for run in self._loops.values():
            self._table[self.rows[run[-1]] + program.ROW_BACK] = self.rows[run[-1]] - self.rows[run[0]]
        self._arena_words, self._arena_slots = np.array(in_arena, np.int64).reshape(-1, 2).T

    def region(self, buffer: Buffer) -> int:
        return self._regions.get(buffer, 0)

    def bind(self, values: list[int]) -> Binding:
        tiles, scratch, flops, turns, elements, *rest = (evaluate(*values) for evaluate in self._evaluate)
        check_counts(elements + tiles)
        slots, shapes = rest[: len(self.schedule.slots)], rest[len(self.schedule.slots) :]
        scratch_bytes = aligned(max(scratch))
        offsets = np.cumsum([scratch_bytes * self.scratch_copies, *(aligned(max(slot)) for slot in slots)])
        for shape, buffer in zip(shapes, self.schedule.outputs, strict=True):
            self.device.check_size(math.prod(shape) * buffer.dtype.itemsize)
        table = self._table.copy()
        table[: len(values)] = values
        table[np.array(self.rows[:-1]) + program.ROW_TILES] = tiles
        table[self._arena_words] += offsets[self._arena_slots]
        kernel_runs = len(self.launches)
        for run, count in zip(self._loops.values(), turns, strict=True):
            table[self.rows[run[-1]] + program.ROW_TURNS] = count
            kernel_runs += len(run) * (count - 1)
        outputs = [tuple(shape) for shape in shapes]
        return Binding(values, table, int(offsets[-1]), scratch_bytes, tiles, flops, outputs, kernel_runs)

    @property
    def scratch_copies(self) -> int:
        """The most work-groups that a kernel with scratch memory is launched with."""
        return self.device.target.units

    def run(self, binding: Binding, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        """The outputs as arrays, or, without waiting for them, as device tensors."""
        raise NotImplementedError

    def start(self, binding: Binding, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The memory of each region, and the outputs as device tensors."""
        raise NotImplementedError

    def run_one(self, binding: Binding, regions: list[Any], position: int) -> float:
        """Run one kernel, or the loop that starts with it, and return the seconds that it took."""
        raise NotImplementedError

    def run_stepwise(
        self, binding: Binding, inputs: Sequence[Any], profile: list[ProfiledStep] | None, check_finite: bool
    ) -> list[Any]:
        """One launch per kernel, in an arena of its own so that other calls may come in between."""
        regions, outputs = self.start(binding, inputs)
        regions[0] = self.device.allocate(binding.arena_bytes)
        for memory, nbytes in [(regions[0], binding.arena_bytes), *((x.memory, x.nbytes) for x in outputs)]:
            self.device.upload(memory, np.zeros(nbytes, np.uint8))
        for run in self.runs:
            seconds = self.run_one(binding, regions, run[0]) if any(binding.tiles[n] for n in run) else 0.0
            if profile is not None:
                profile.append(self._profiled(binding, run, seconds))
            for position in run if check_finite else ():
                self._check_finite(binding, regions, position, self.launches[position])
        return outputs

    def _profiled(self, binding: Binding, run: list[int], seconds: float) -> ProfiledStep:
        nodes = dict.fromkeys(node for n in run for node in self.launches[n].nodes)
        labels = ", ".join(self.launches[n].kernel.label for n in run)
        label = f"loop of {labels}" if self.launches[run[0]].loop else labels
        operators, names = tuple(node.op for node in nodes), tuple(node.name for node in nodes)
        flops = sum(binding.flops[n] for n in run)
        return ProfiledStep(operators, "opencl", seconds, names, label, flops, self.code.source)

    def _check_finite(self, binding: Binding, regions: list[Any], position: int, launch: Launch) -> None:
        for n, operand in enumerate(launch.kernel.operands):
            buffer = operand.buffer
            if operand.written and dtypes.is_float(buffer.dtype):
                (count,) = sizes.evaluator([buffer.size], self.schedule.symbols)(*binding.values)
                start = (
                    binding.table[self.rows[position] + program.ROW_OPERANDS + 2 * n + 1]
                    // buffer.dtype.itemsize
                )
                start -= operand.offset
                whole = np.empty(start + count, buffer.dtype)
                self.device.download(regions[self.region(buffer)], whole)
                if not np.isfinite(whole[start:]).all():
                    where = ", ".join(map(str, launch.nodes))
                    raise NumericError(
                        f"Step {position} is the first to produce NaN or infinity. It computes: {where}."
                    )
