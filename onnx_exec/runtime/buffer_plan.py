"""Replays a plan with one launch per kernel, on OpenCL buffers. Any OpenCL 1.2 device can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from onnx_exec.errors import InputError
from onnx_exec.runtime.device import DeviceTensor
from onnx_exec.runtime.opencl import BAD_INDEX
from onnx_exec.runtime.plan import Binding, Plan


class BufferPlan(Plan):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._kernels = [cl.Kernel(self.program.handle, f"launch{number}") for number in self.code.functions]
        self._fault = self.device.tensor(np.int32(0))

    def bind(self, values: list[int]) -> Binding:
        binding = super().bind(values)
        binding.uploaded = self.device.tensor(binding.table)
        return binding

    def start(self, binding: Binding, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        device, ends = self.device, zip(binding.shapes, self.schedule.outputs, strict=True)
        tensors = [x if isinstance(x, DeviceTensor) else device.tensor(x) for x in inputs]
        outputs = [device.empty(shape, buffer.dtype) for shape, buffer in ends]
        arena = self.workspace.reserve(binding.arena_bytes)
        return [x.memory for x in (arena, *tensors, *outputs, *self.blocks)], outputs

    def _launch(self, binding: Binding, regions: list[Any], position: int) -> cl.Event:
        kernel, code, threads = (
            self._kernels[position],
            self.launches[position].kernel,
            self.device.target.threads,
        )
        fixed = binding.uploaded.memory, np.int32(self.rows[position]), self._fault.memory, regions[0]
        memories = (regions[self.region(operand.buffer)] for operand in code.operands)
        for n, argument in enumerate((*fixed, np.int64(binding.scratch_bytes), *memories)):
            kernel.set_arg(n, argument)
        groups = binding.tiles[position]
        if self.device.target.is_cpu:
            groups = min(groups, self.scratch_copies)
        return cl.enqueue_nd_range_kernel(self.device.queue, kernel, (groups * threads,), (threads,))

    def _finish(self) -> tuple[cl.Event, np.ndarray]:
        """An event after all launches so far, and where their fault flag then lands."""
        queue, fault = self.device.queue, np.zeros(1, np.int32)
        if not self.may_fault:
            return cl.enqueue_marker(queue), fault
        event = cl.enqueue_copy(queue, fault, self._fault.memory, is_blocking=False)
        cl.enqueue_fill_buffer(queue, self._fault.memory, np.int32(0), 0, 4)
        return event, fault

    def run(self, binding: Binding, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        self.device.check_process()
        regions, outputs = self.start(binding, inputs)
        with self.workspace.lock:
            for position, tiles in enumerate(binding.tiles):
                if tiles:
                    self._launch(binding, regions, position)
            event, fault = self._finish()
        if on_device:
            self.device.dispatched(event, lambda: bool(fault[0]), None)
            return outputs
        _wait(event, fault)
        return [tensor.numpy() for tensor in outputs]

    def run_one(self, binding: Binding, regions: list[Any], position: int) -> float:
        with self.workspace.lock:
            event, end = self._launch(binding, regions, position), self._finish()
        _wait(*end)
        return (event.profile.end - event.profile.start) * 1e-9


def _wait(event: cl.Event, fault: np.ndarray) -> None:
    event.wait()
    if fault[0]:
        raise InputError(BAD_INDEX)
