"""Runs a large batch from the host in two halves, to copy the second while the first is computed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_exec.runtime.device import DeviceTensor
from onnx_exec.runtime.gpu_plan import GpuPlan
from onnx_exec.runtime.locks import Lock
from onnx_exec.runtime.plan import Binding

# Below this many bytes of inputs, a second round of launches costs more than the overlap saves.
LEAST_BYTES = 1 << 26


class HalvedPlan:
    """Stands for a plan of fixed sizes. Of its two forms, each is compiled when it is first needed."""

    def __init__(self, whole: Callable[[], GpuPlan], half: Callable[[], GpuPlan]) -> None:
        self._compilers, self._plans = {"whole": whole, "half": half}, dict[str, tuple[GpuPlan, Binding]]()
        self._lock = Lock()

    def _plan(self, form: str) -> tuple[GpuPlan, Binding]:
        with self._lock:
            if form not in self._plans:
                plan = self._compilers[form]()
                self._plans[form] = plan, plan.bind([])
            return self._plans[form]

    def bind(self, values: list[int]) -> Any:
        return self

    def run_stepwise(self, binding: Any, *args: Any) -> list[Any]:
        plan, binding = self._plan("whole")
        return plan.run_stepwise(binding, *args)

    def run(self, binding: Any, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        if on_device or any(isinstance(x, DeviceTensor) for x in inputs):
            plan, binding = self._plan("whole")
            return plan.run(binding, inputs, on_device)
        plan, binding = self._plan("half")
        device, results = plan.device, list[list[DeviceTensor]]()
        device.check_process()
        halves = [*zip(*(np.split(np.ascontiguousarray(x), 2) for x in inputs))]
        tensors = [[device.empty(x.shape, x.dtype) for x in half] for half in halves]
        groups = [
            [(tensor.memory, x.reshape(-1).view(np.uint8)) for tensor, x in zip(*both)]
            for both in zip(tensors, halves)
        ]
        device.transfers.upload_beside(groups, lambda n: results.append(plan.run(binding, tensors[n], True)))
        return [device.read(parts, (2 * parts[0].shape[0], *parts[0].shape[1:])) for parts in zip(*results)]
