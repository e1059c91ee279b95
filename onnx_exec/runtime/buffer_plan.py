"""Replays a plan with one launch per kernel, on OpenCL buffers. Any OpenCL 1.2 device can."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from onnx_exec.errors import InputError
from onnx_exec.runtime.device import DeviceTensor
from onnx_exec.runtime.opencl import BAD_INDEX
from onnx_exec.runtime.pinned import MAILBOX_BYTES, Mailbox
from onnx_exec.runtime.plan import Binding, Plan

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
    # Enqueues it on the device's own queue without an event, where that is quicker.
    quietly: Callable[[], int] | None = None


class BufferPlan(Plan):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pinned = self.device.transfers.pinned
        # Flags that are known to be clear. Each run in flight has one to itself.
        self._flags: list[Mailbox] = []
        # A kernel that reads back what it wrote would wait for the bus at each turn.
        serial = (
            o.buffer for launch in self.launches if launch.kernel.serial for o in launch.kernel.operands
        )
        self._mailable = set(self.schedule.outputs).difference(serial)
        self._kernels: dict[int, cl.Kernel] = {}
        self._ends = {*range(1, 1 + len(self.schedule.inputs) + len(self.schedule.outputs))}
        self._ends.update([FAULT] * self.may_fault)
        # The calls whose arguments the kernels hold, and their arena. Only inputs and outputs then change.
        self._armed: tuple[Any, Any] = None, None
        self._changing: list[tuple[Call, list[tuple[int, int]]]] = []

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
        calls = list(self.calls(binding, [n for n, tiles in enumerate(binding.tiles) if tiles]))
        if driver := self.device.transfers.driver:
            for call in calls[:-1]:
                call.quietly = driver.launcher(call.kernel, call.groups * call.threads, call.threads)
        binding.uploaded.append(calls)
        return binding

    def start(self, binding: Binding, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        device, ends = self.device, zip(binding.shapes, self.schedule.outputs, strict=True)
        tensors = [x if isinstance(x, DeviceTensor) else device.tensor(x) for x in inputs]
        outputs = [device.empty(shape, buffer.dtype) for shape, buffer in ends]
        return self._regions_of(binding, tensors, outputs), outputs

    def _regions_of(self, binding: Binding, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        return [
            x.memory for x in (self.workspace.reserve(binding.arena_bytes), *inputs, *outputs, *self.blocks)
        ]

    def _arm(self, calls: list[Call], regions: list[Any]) -> None:
        self._armed, self._changing = (None, None), []
        for call in calls:
            for n, argument in enumerate([*call.fixed, *(regions[region] for region in call.regions)]):
                call.kernel.set_arg(n, argument)
            ends = [pair for pair in enumerate(call.regions, len(call.fixed)) if pair[1] in self._ends]
            self._changing.append((call, ends))
        self._armed = calls, regions[0]

    def _launch(
        self, queue: cl.CommandQueue, calls: list[Call], regions: list[Any]
    ) -> tuple[cl.Event, Mailbox | None]:
        """The last launch's event, and the flag that shows a bad index, if there can be one."""
        event = flag = None
        with self.workspace.lock:
            if self.may_fault:
                flag = self._flags.pop() if self._flags else self._new_flag(queue)
            regions = [*regions, flag and flag.memory]
            if self._armed[0] is not calls or self._armed[1] is not regions[0]:
                self._arm(calls, regions)
            for call, changing in self._changing:
                for n, region in changing:
                    call.kernel.set_arg(n, regions[region])
                # A launch that fails is made again by pyopencl, which raises the error.
                if call.quietly is None or call.quietly():
                    items = call.groups * call.threads
                    event = cl.enqueue_nd_range_kernel(queue, call.kernel, (items,), (call.threads,))
        return event or cl.enqueue_marker(queue), flag

    def _new_flag(self, queue: cl.CommandQueue) -> Mailbox:
        flag = self._pinned.mailbox()
        flag.flag[0] = 0
        flag.send(queue)
        return flag

    def _faulted(self, flag: Mailbox | None) -> bool:
        """Once the run has ended."""
        if flag and not flag.flag[0]:
            self._flags.append(flag)
            return False
        return flag is not None

    def _wait(self, event: cl.Event, flag: Mailbox | None) -> None:
        event.wait()
        if self._faulted(flag):
            raise InputError(BAD_INDEX)

    def run(self, binding: Binding, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        self.device.check_process()
        if not on_device:
            return self._run_for_host(binding, inputs)
        regions, outputs = self.start(binding, inputs)
        event, flag = self._launch(self.device.queue, binding.uploaded[1], regions)
        end = flag.fetch(self.device.queue, event) if flag else event
        self.device.dispatched(end, lambda: self._faulted(flag), None)
        return outputs

    def _run_for_host(self, binding: Binding, inputs: Sequence[Any]) -> list[np.ndarray]:
        """The smallest arrays travel in mailboxes."""
        device, queue, pinned = self.device, self.device.queue, self._pinned
        sent, ends = [self._sent(x) for x in inputs], [*zip(binding.shapes, self.schedule.outputs)]
        holders: list[Any] = [
            pinned.mailbox()
            if buffer in self._mailable and math.prod(shape) * buffer.dtype.itemsize <= MAILBOX_BYTES
            else device.empty(shape, buffer.dtype)
            for shape, buffer in ends
        ]
        event, flag = self._launch(queue, binding.uploaded[1], self._regions_of(binding, sent, holders))
        for x in (*holders, flag):
            if isinstance(x, Mailbox):
                event = x.fetch(queue, event)
        arrays: list[Any] = [x if isinstance(x, Mailbox) else x.numpy() for x in holders]
        self._wait(event, flag)
        device.synchronize()
        for n, (shape, buffer) in enumerate(ends):
            if isinstance(arrays[n], Mailbox):
                arrays[n] = np.ndarray(shape, buffer.dtype, arrays[n].contents).copy()
        pinned.mailboxes += [x for x in (*sent, *holders) if isinstance(x, Mailbox)]
        return arrays

    def _sent(self, x: Any) -> Any:
        if isinstance(x, DeviceTensor):
            return x
        if x.nbytes > MAILBOX_BYTES:
            return self.device.tensor(x)
        mailbox = self._pinned.mailbox()
        np.ndarray(x.shape, x.dtype, mailbox.contents)[...] = x
        mailbox.send(self.device.queue)
        return mailbox

    def run_one(self, binding: Binding, regions: list[Any], position: int) -> float:
        queue, calls = self.device.timing_queue, list(self.calls(binding, [position]))
        # Making the calls may upload a table, on the other queue.
        self.device.queue.finish()
        event, flag = self._launch(queue, calls, regions)
        self._wait(flag.fetch(queue, event) if flag else event, flag)
        return (event.profile.end - event.profile.start) * 1e-9

    def time(self, binding: Binding) -> float:
        """The seconds that a run takes, whatever the arena holds. The plan must have no inputs."""
        regions, queue = self.start(binding, [])[0], self.device.queue
        queue.finish()
        start = time.perf_counter()
        self._launch(queue, binding.uploaded[1], regions)[0].wait()
        return time.perf_counter() - start
