"""Replays a plan with one launch per kernel, on OpenCL buffers. Any OpenCL 1.2 device can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from onnx_exec.errors import InputError
from onnx_exec.runtime.device import DeviceTensor
from onnx_exec.runtime.opencl import BAD_INDEX
from onnx_exec.runtime.plan import Binding, Plan


@dataclass
class Call:
    """A launch. Its arguments are `fixed`, and then the memory of the `regions`."""

    kernel: cl.Kernel
    fixed: list[Any]
    regions: Sequence[int]
    groups: int


class BufferPlan(Plan):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fault = self.device.tensor(np.int32(0))
        self._kernels: dict[int, cl.Kernel] = {}
        self._ends = range(1, 1 + len(self.schedule.inputs) + len(self.schedule.outputs))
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
        fixed = [binding.uploaded[0].memory, np.int32(self.rows[position]), self.fault.memory, *extra]
        regions = [self.region(operand.buffer) for operand in self.launches[position].kernel.operands]
        return Call(self.kernel(position), fixed, regions, groups)

    def calls(self, binding: Binding, positions: Sequence[int]) -> Iterator[Call]:
        """The launches that run these kernels."""
        for position in positions:
            groups = min(binding.tiles[position], self.scratch_copies)
            call = self.call(binding, position, [np.int64(binding.scratch_bytes)], groups)
            call.regions = [0, *call.regions]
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
        return [x.memory for x in (arena, *tensors, *outputs, *self.blocks)], outputs

    def _arm(self, calls: list[Call], regions: list[Any]) -> None:
        self._armed, self._changing = (None, None), []
        for call in calls:
            for n, argument in enumerate([*call.fixed, *(regions[region] for region in call.regions)]):
                call.kernel.set_arg(n, argument)
            self._changing.append(
                [pair for pair in enumerate(call.regions, len(call.fixed)) if pair[1] in self._ends]
            )
        self._armed = calls, regions[0]

    def _launch(self, calls: list[Call], regions: list[Any]) -> tuple[cl.Event, cl.Event, np.ndarray | None]:
        """The last launch's event, one after everything, and where the fault flag then lies."""
        queue, threads = self.device.queue, self.device.target.threads
        event = None
        with self.workspace.lock:
            if self._armed[0] is not calls or self._armed[1] is not regions[0]:
                self._arm(calls, regions)
            for call, changing in zip(calls, self._changing):
                for n, region in changing:
                    call.kernel.set_arg(n, regions[region])
                event = cl.enqueue_nd_range_kernel(queue, call.kernel, (call.groups * threads,), (threads,))
            event = event or cl.enqueue_marker(queue)
            if not self.may_fault:
                return event, event, None
            fault = np.zeros(1, np.int32)
            end = cl.enqueue_copy(queue, fault, self.fault.memory, is_blocking=False)
            cl.enqueue_fill_buffer(queue, self.fault.memory, np.int32(0), 0, 4)
        return event, end, fault

    def run(self, binding: Binding, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        self.device.check_process()
        regions, outputs = self.start(binding, inputs)
        _, end, fault = self._launch(binding.uploaded[1], regions)
        if on_device:
            self.device.dispatched(end, lambda: bool(fault), None)
            return outputs
        arrays = [tensor.numpy() for tensor in outputs]
        _wait(end, fault)
        return arrays

    def run_one(self, binding: Binding, regions: list[Any], position: int) -> float:
        event, end, fault = self._launch(list(self.calls(binding, [position])), regions)
        _wait(end, fault)
        return (event.profile.end - event.profile.start) * 1e-9


def _wait(event: cl.Event, fault: np.ndarray | None) -> None:
    event.wait()
    if fault:
        raise InputError(BAD_INDEX)
