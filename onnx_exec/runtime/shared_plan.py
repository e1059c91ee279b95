"""Replays a plan in one launch, on a CPU whose kernels work on the host's arrays in place."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from onnx_exec.errors import InputError
from onnx_exec.kernels.opencl import program
from onnx_exec.runtime.device import DeviceTensor
from onnx_exec.runtime.opencl import BAD_INDEX
from onnx_exec.runtime.plan import Binding, Plan

# A run of more arithmetic than this is waited for in a way that Ctrl-C can interrupt.
LONG_RUN_FLOPS = 10**11
# Fewer tiles than this per kernel are not worth waking a second core for.
_TILES_PER_WORKER = 2
_Sequel = Callable[[cl.Event, np.ndarray], None]


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class SharedPlan(Plan):
    one_launch = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._kernel = cl.Kernel(self.program.handle, "run")
        self._units = self.device.target.units
        counters = 1 + len(self.launches) * (self._units + 1)
        self._counters = self.device.allocate(4 * program.COUNTER_INTS * counters)
        self._counters[:] = 0
        self._fixed = [_address(block.memory) for block in self.blocks]

    def bind(self, values: list[int]) -> Binding:
        binding = super().bind(values)
        header = [
            _address(binding.table),
            self.rows[0],
            self.rows[-1],
            _address(self._counters),
            binding.scratch_bytes,
            0,
            0,
        ]
        workers = min(self._units, max(max(binding.tiles) // _TILES_PER_WORKER, 1))
        binding.uploaded = header, (workers,), sum(binding.flops) > LONG_RUN_FLOPS
        return binding

    def start(self, binding: Binding, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        ends = zip(binding.shapes, self.schedule.outputs, strict=True)
        outputs = [self.device.empty(shape, buffer.dtype) for shape, buffer in ends]
        return [
            self.workspace.reserve(binding.arena_bytes).memory,
            *_memories(inputs),
            *(x.memory for x in outputs),
        ], outputs

    def _launch(
        self, header: list[int], workers: tuple[int], regions: list[np.ndarray], then: _Sequel
    ) -> cl.Event:
        """`then` waits for the kernels, or keeps their memory alive. They never outlive an exception."""
        self.device.check_process()
        call = np.array([*header, *map(_address, regions), *self._fixed], np.int64)
        try:
            with self.workspace.lock:
                self._kernel.set_arg(0, _address(call).to_bytes(8, sys.byteorder))
                event = cl.enqueue_nd_range_kernel(self.device.queue, self._kernel, workers, (1,))
            then(event, call)
        except BaseException:
            # Ctrl-C can strike before the event has a name, so wait for the whole queue.
            call[program.CALL_STOP] = 1
            self.device.queue.finish()
            raise
        return event

    def run(self, binding: Binding, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        header, workers, long = binding.uploaded
        if on_device:
            # The caller may change its arrays before the kernels have read them.
            regions, outputs = self.start(
                binding, [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
            )
        else:
            ends = zip(binding.shapes, self.schedule.outputs, strict=True)
            outputs = [np.empty(shape, buffer.dtype) for shape, buffer in ends]
            regions = [self.workspace.reserve(binding.arena_bytes).memory, *_memories(inputs), *outputs]

        def leave_running(event: cl.Event, call: np.ndarray) -> None:
            self.device.dispatched(event, lambda: bool(call[program.CALL_FAULT]), (self, binding, regions))

        self._launch(header, workers, regions, leave_running if on_device else _poll if long else _wait)
        return outputs

    def run_one(self, binding: Binding, regions: list[Any], position: int) -> float:
        header, workers, _ = binding.uploaded
        header = list(header)
        header[program.CALL_FIRST], header[program.CALL_END] = self.rows[position : position + 2]
        event = self._launch(header, workers, regions, _wait)
        return (event.profile.end - event.profile.start) * 1e-9


def _memories(inputs: Sequence[Any]) -> list[np.ndarray]:
    return [
        x.memory
        if isinstance(x, DeviceTensor)
        else x
        if x.flags.c_contiguous and x.flags.aligned
        else x.copy()
        for x in inputs
    ]


def _poll(event: cl.Event, call: np.ndarray) -> None:
    """Wait in a way that Ctrl-C can interrupt."""
    while event.command_execution_status > 0:
        time.sleep(0.002)
    _wait(event, call)


def _wait(event: cl.Event, call: np.ndarray) -> None:
    event.wait()
    if call[program.CALL_FAULT]:
        raise InputError(BAD_INDEX)
