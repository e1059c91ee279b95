"""Replays a plan in one launch, on a CPU whose kernels work on the host's arrays in place."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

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


class _Launch(NamedTuple):
    header: list[int]
    workers: tuple[int]
    is_long: bool
    # Keeps them alive.
    counters: np.ndarray


class SharedPlan(Plan):
    one_launch = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._kernel: Any = cl.Kernel(self.program.handle, "run")
        self._fixed = [_address(block.memory) for block in self.blocks]
        # Each launch leaves them at zero.
        self._counters = np.empty(0, np.uint8)

    def bind(self, values: list[int]) -> Binding:
        binding = super().bind(values)
        workers = min(self.device.target.units, max(max(binding.tiles) // _TILES_PER_WORKER, 1))
        if (nbytes := program.counter_bytes(binding.kernel_runs, workers)) > self._counters.nbytes:
            self._counters = self.device.allocate(nbytes)
            self._counters[:] = 0
        header = [0] * program.CALL_REGIONS
        header[program.CALL_TABLE], header[program.CALL_COUNTERS] = map(
            _address, (binding.table, self._counters)
        )
        header[program.CALL_FIRST], header[program.CALL_END] = self.rows[0], self.rows[-1]
        header[program.CALL_SCRATCH] = binding.scratch_bytes
        binding.uploaded = _Launch(header, (workers,), sum(binding.flops) > LONG_RUN_FLOPS, self._counters)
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
                # `set_arg` would first spend 10 µs on trying this as other kinds of argument.
                self._kernel._set_arg_buf(0, _address(call).to_bytes(8, sys.byteorder))
                event = cl.enqueue_nd_range_kernel(self.device.queue, self._kernel, workers, (1,))
            then(event, call)
        except BaseException:
            # Ctrl-C can strike before the event has a name, so wait for the whole queue.
            call[program.CALL_STOP] = 1
            self.device.queue.finish()
            raise
        return event

    def run(self, binding: Binding, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        header, workers, long, _ = binding.uploaded
        if not on_device:
            ends = zip(binding.shapes, self.schedule.outputs)
            outputs = [np.empty(shape, buffer.dtype) for shape, buffer in ends]
            regions = [self.workspace.reserve(binding.arena_bytes).memory, *_memories(inputs), *outputs]
            self._launch(header, workers, regions, _poll if long else _wait)
            return outputs
        # The caller may change its arrays before the kernels have read them.
        regions, tensors = self.start(binding, [x.copy() if isinstance(x, np.ndarray) else x for x in inputs])
        self._launch(header, workers, regions, partial(self._leave_running, (self, binding, regions)))
        return tensors

    def _leave_running(self, keep: Any, event: cl.Event, call: np.ndarray) -> None:
        self.device.dispatched(event, lambda: bool(call[program.CALL_FAULT]), keep)

    def run_one(self, binding: Binding, regions: list[Any], position: int) -> float:
        header, workers, *_ = binding.uploaded
        header, last = list(header), next(run[-1] for run in self.runs if run[0] == position)
        header[program.CALL_FIRST], header[program.CALL_END] = self.rows[position], self.rows[last + 1]
        event = self._launch(header, workers, regions, _wait)
        return (event.profile.end - event.profile.start) * 1e-9


def _memories(inputs: Sequence[Any]) -> list[np.ndarray]:
    memories = (x.memory if isinstance(x, DeviceTensor) else x for x in inputs)
    return [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in memories]


def _poll(event: cl.Event, call: np.ndarray) -> None:
    """Wait in a way that Ctrl-C can interrupt."""
    while event.command_execution_status > 0:
        time.sleep(0.002)
    _wait(event, call)


def _wait(event: cl.Event, call: np.ndarray) -> None:
    event.wait()
    if call[program.CALL_FAULT]:
        raise InputError(BAD_INDEX)
