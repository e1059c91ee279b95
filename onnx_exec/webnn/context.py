"""ML and MLContext: the choice of device, tensors on it, and running graphs."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from onnx_exec.errors import DeviceError
from onnx_exec.options import Options
from onnx_exec.runtime.device import Device
from onnx_exec.runtime.discovery import devices, select
from onnx_exec.webnn import checks
from onnx_exec.webnn.builder import MLGraphBuilder
from onnx_exec.webnn.registry import OPERATORS
from onnx_exec.webnn.resources import MLGraph, MLTensor, conform

# The kinds of device that serve each device type, the better first.
_KINDS = {"cpu": ("cpu", "numpy"), "gpu": ("gpu",), "npu": ("accelerator",)}


class ML:
    def create_context(
        self,
        device_type: str | None = None,
        *,
        power_preference: str = "default",
        accelerated: bool = True,
        device: str | Device | None = None,
        **session_options: Any,
    ) -> "MLContext":
        """A context on the best device, or on one of `device_type`: "cpu", "gpu" or "npu".

        `accelerated=False` means "cpu", and `power_preference` is a hint that changes nothing.
        `device` names one device, and it and the other keywords are those of InferenceSession.
        """
        with checks.reported_as("create_context"):
            checks.choice("power_preference", power_preference, ("default", "high-performance", "low-power"))
            if device_type is not None:
                checks.choice("device_type", device_type, _KINDS)
                if device is not None:
                    raise ValueError("give device_type or device, not both")
            if device_type is None and (accelerated or device is not None):
                return MLContext(select(device), **session_options)
            return MLContext(_device_of_type(device_type or "cpu"), **session_options)


def _device_of_type(device_type: str) -> Device:
    found = devices()
    for kind in _KINDS[device_type]:
        for device in found:
            if device.kind == kind:
                return select(device)
    wanted = "OpenCL accelerator (npu)" if device_type == "npu" else "OpenCL GPU"
    raise DeviceError(
        f"This machine has no {wanted}. It has: {', '.join(device.name for device in found)}. "
        "Install that device's OpenCL driver, or leave device_type out."
    )


class MLContext:
    """A device, and the graphs and tensors on it. `ML().create_context()` makes one."""

    def __init__(self, device: Device, **session_options: Any) -> None:
        Options(**session_options)  # Refuses a wrong option now, rather than at build().
        self.device, self.session_options = device, session_options
        self.resources: WeakSet[Any] = WeakSet()
        self._is_destroyed = False

    @property
    def accelerated(self) -> bool:
        return self.device.kind not in _KINDS["cpu"]

    def create_graph_builder(self) -> MLGraphBuilder:
        return MLGraphBuilder(self)

    def op_support_limits(self) -> dict[str, dict[str, list[str]]]:
        """The data types that each operand of each operator may have."""
        return {
            name: {operand: list(allowed) for operand, allowed in operator.data_types.items()}
            for name, operator in OPERATORS.items()
        }

    def compute(self, graph: MLGraph, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run on arrays, and wait for the results."""
        with checks.reported_as("compute"):
            session = self._handle("graph", graph, MLGraph)
        return dict(zip(graph.outputs, session.run(None, inputs), strict=True))

    def create_tensor(
        self,
        shape: Sequence[int],
        data_type: Any = "float32",
        *,
        readable: bool = True,
        writable: bool = True,
    ) -> MLTensor:
        """A tensor of zeros."""
        with checks.reported_as("create_tensor"):
            self.check_alive()
            sizes, dtype = checks.dimensions("shape", shape), checks.data_type("data_type", data_type)
        return MLTensor(self, np.zeros(sizes, dtype), readable, writable)

    def create_constant_tensor(self, data: np.ndarray) -> MLTensor:
        """A tensor that only `MLGraphBuilder.constant` can use."""
        with checks.reported_as("create_constant_tensor"):
            self.check_alive()
            array = np.asarray(data)
            sizes, dtype = checks.dimensions("shape", array.shape), checks.data_type("data_type", array.dtype)
        return MLTensor(self, conform("data", array, sizes, dtype), False, False, constant=True)

    def write_tensor(self, tensor: MLTensor, data: Any) -> None:
        with checks.reported_as("write_tensor"):
            handle = self._handle("tensor", tensor, MLTensor)
            if not tensor.writable:
                raise ValueError("the tensor is not writable. Create it with writable=True")
            handle.write(conform("data", data, tensor.shape, np.dtype(tensor.data_type)))

    def read_tensor(self, tensor: MLTensor) -> np.ndarray:
        """Wait for the work that writes the tensor, and return a copy of it."""
        with checks.reported_as("read_tensor"):
            handle = self._handle("tensor", tensor, MLTensor)
            if not tensor.readable:
                raise ValueError("the tensor is not readable. Create it with readable=True")
        return handle.numpy()

    def dispatch(
        self, graph: MLGraph, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]
    ) -> None:
        """Start the graph on tensors, without waiting. The results replace the contents of `outputs`."""
        with checks.reported_as("dispatch"):
            session = self._handle("graph", graph, MLGraph)
            feeds = self._match("input", inputs, graph.inputs)
            self._match("output", outputs, graph.outputs)
            written = set(outputs.values())
            if len(written) < len(outputs) or written.intersection(inputs.values()):
                raise ValueError("each output needs a tensor of its own, which is not an input too")
        for name, result in zip(graph.outputs, session.dispatch(feeds), strict=True):
            outputs[name].take_over(result)

    def destroy(self) -> None:
        """Destroy every graph and tensor of this context."""
        self._is_destroyed = True
        for resource in list(self.resources):
            resource.destroy()

    def check_alive(self) -> None:
        if self._is_destroyed:
            raise ValueError("the context has been destroyed")

    def _handle(self, name: str, resource: Any, kind: type[MLGraph | MLTensor]) -> Any:
        if not isinstance(resource, kind):
            raise ValueError(f"{name} must be an {kind.__name__}, not {type(resource).__name__}")
        return resource.handle(self)

    def _match(self, role: str, tensors: Mapping[str, MLTensor], wanted: Mapping[str, Any]) -> dict[str, Any]:
        """The device tensors for a graph's inputs or outputs, which must be exactly as it declares them."""
        if not isinstance(tensors, Mapping):
            raise ValueError(f"{role}s must be a dict from names to tensors")
        if set(tensors) != set(wanted):
            raise ValueError(f"the graph's {role}s are {list(wanted)}, but {list(tensors)} were given")
        handles = {}
        for name, (data_type, shape) in wanted.items():
            tensor = tensors[name]
            handles[name] = self._handle(f"{role} {name!r}", tensor, MLTensor)
            if tensor.constant:
                raise ValueError(f"{role} {name!r} is a constant tensor. Use one from create_tensor()")
            if (tensor.data_type, tensor.shape) != (data_type, shape):
                given = f"{tensor.data_type}{tensor.shape}"
                raise ValueError(f"{role} {name!r} is {data_type}{shape}, but its tensor is {given}")
        return handles
