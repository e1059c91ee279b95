"""Replays a plan with one launch per kernel, on OpenCL buffers. Any OpenCL 1.2 device can."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from onnx_exec.errors import InputError
from onnx_exec.runtime.device import DeviceTensor
from onnx_exec.runtime.opencl import BAD_INDEX
from onnx_exec.runtime.plan import Binding, Plan
from onnx_exec.runtime.transfers import Flag

# The last region is the flag that kernels set on a bad index.
FAULT = -1


@dataclass
class Call:
    """A launch. Its arguments are `fixed`, and then the memory of the `regions`."""

    kernel: cl.Kernel
    fixed: list[Any]
    regions: Sequence[int]
    groups: int
    threads: int


class BufferPlan(Plan):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Flags that are known to be clear. Each run in flight has one to itself.
        self._flags = [self.device.transfers.flag()]
        self._kernels: dict[int, cl.Kernel] = {}
        self._ends = {*range(1, 1 + len(self.schedule.inputs) + len(self.schedule.outputs))}
        self._ends.update([FAULT] * self.may_fault)
        # The calls whose arguments the kernels hold, and their arena. Only inputs and outputs then change.
        self._armed: tuple[Any, Any] = None, None
        self._changing: list[list[tuple[int, int]]] = []

    def entry(self, position: int) -> str:
        return f"launch{self.code.functions[position]}"

    def kernel(self, position: int) -> cl.Kernel:
        if position not in self._kernels:
            self._kernels[position] = cl.Kernel(self.program.handle, self.entry(position))
        return self._kernels[position]

    def call(self, binding: Binding, position: int, extra: list[Any], groups: int) -> Call:
        fixed = [binding.uploaded[0].memory, np.int32(self.rows[position]), *extra]
        kernel = self.launches[position].kernel
        regions = [FAULT, *(self.region(operand.buffer) for operand in kernel.operands)]
        return Call(
            self.kernel(position), fixed, regions, groups, kernel.threads or self.device.target.threads
        )

    def calls(self, binding: Binding, positions: Sequence[int]) -> Iterator[Call]:
        """The launches that run these kernels."""
        for position in positions:
            groups = min(binding.tiles[position], self.scratch_copies)
            call = self.call(binding, position, [np.int64(binding.scratch_bytes)], groups)
            call.regions = [FAULT, 0, *call.regions[1:]]
            yield call

    def bind(self, values: list[int]) -> Binding:
        binding = super().bind(values)
        binding.uploaded = [self.device.tensor(binding.table)]
        binding.uploaded.append(
            list(self.calls(binding, [n for n, tiles in enumerate(binding.tiles) if tiles]))
        )
        return binding

    def start(self, binding: Binding, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        device, ends = self.device, zip(binding.shapes, self.schedule.outputs, strict=True)
        tensors = [x if isinstance(x, DeviceTensor) else device.tensor(x) for x in inputs]
        outputs = [device.empty(shape, buffer.dtype) for shape, buffer in ends]
        arena = self.workspace.reserve(binding.arena_bytes)
        holders: list[Any] = [arena, *tensors, *outputs, *self.blocks]
        return [x.memory for x in holders], outputs

    def _arm(self, calls: list[Call], regions: list[Any]) -> None:
        self._armed, self._changing = (None, None), []
        for call in calls:
            for n, argument in enumerate([*call.fixed, *(regions[region] for region in call.regions)]):
                call.kernel.set_arg(n, argument)
            self._changing.append(
                [pair for pair in enumerate(call.regions, len(call.fixed)) if pair[1] in self._ends]
            )
        self._armed = calls, regions[0]

    def _launch(self, queue: cl.CommandQueue, calls: list[Call], regions: list[Any]) -> tuple[cl.Event, Flag]:
        """The last launch's event, and the flag that shows a bad index. The workspace must be locked."""
        event = None
        flag = self._flags[0]
        if self.may_fault:
            flag = self._flags.pop() if len(self._flags) > 1 else self.device.transfers.flag()
        regions = [*regions, flag.memory]
        if self._armed[0] is not calls or self._armed[1] is not regions[0]:
            self._arm(calls, regions)
        for call, changing in zip(calls, self._changing):
            for n, region in changing:
                call.kernel.set_arg(n, regions[region])
            event = cl.enqueue_nd_range_kernel(
                queue, call.kernel, (call.groups * call.threads,), (call.threads,)
            )
        return event or cl.enqueue_marker(queue), flag

    def _faulted(self, flag: Flag) -> bool:
        """Once the flag has been read."""
        found = self.may_fault and bool(flag.value[0])
        if self.may_fault and not found:
            self._flags.append(flag)
        return found

    def run(self, binding: Binding, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        self.device.check_process()
        regions, outputs = self.start(binding, inputs)
        with self.workspace.lock:
            event, flag = self._launch(self.device.queue, binding.uploaded[1], regions)
        end = flag.read(self.device.queue) if self.may_fault else event
        if on_device:
            self.device.dispatched(end, lambda: self._faulted(flag), None)
            return outputs
        arrays = [tensor.numpy() for tensor in outputs]
        self._wait(end, flag)
        return arrays

    def run_one(self, binding: Binding, regions: list[Any], position: int) -> float:
        queue, calls = self.device.timing_queue, list(self.calls(binding, [position]))
        with self.workspace.lock:
            self.device.queue.finish()
            event, flag = self._launch(queue, calls, regions)
            self._wait(flag.read(queue) if self.may_fault else event, flag)
        return (event.profile.end - event.profile.start) * 1e-9

    def time(self, binding: Binding) -> float:
        """The seconds that a run takes, whatever the arena holds. The plan must have no inputs."""
        regions, queue = self.start(binding, [])[0], self.device.queue
        queue.finish()
        start = time.perf_counter()
        with self.workspace.lock:
            self._launch(queue, binding.uploaded[1], regions)[0].wait()
        return time.perf_counter() - start

    def _wait(self, event: cl.Event, flag: Flag) -> None:
        event.wait()
        if self._faulted(flag):
            raise InputError(BAD_INDEX)
