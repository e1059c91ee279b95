"""onnx_exec as an `onnx.backend.base.Backend`. Give this module, or the class, to ONNX's test runner."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnx_exec.errors import DeviceError, InputError
from onnx_exec.runtime.device import Device
from onnx_exec.runtime.discovery import select
from onnx_exec.session import InferenceSession


def _device(name: str | Device | None) -> Device:
    """ONNX's "CPU" is the default device, which ONNX_EXEC_DEVICE sets. Our own device names work too."""
    return select(None if name == "CPU" else name)


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def feeds(self, inputs: Any) -> Mapping[str, Any]:
        """Inputs by name, from one array, a list in the graph's order, or a dict."""
        if isinstance(inputs, Mapping):
            return inputs
        given = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
        names = [value.name for value in self.session.get_inputs()]
        if len(given) > len(names):
            raise InputError(f"The model takes {len(names)} inputs, {names}, but was given {len(given)}.")
        return dict(zip(names, given))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name."""
        outputs = base.namedtupledict("Outputs", [value.name for value in self.session.get_outputs()])
        return outputs(*self.session.run(None, self.feeds(inputs)))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str | Device = "CPU", **options: Any) -> BackendRep:
        """`options` are those of `InferenceSession`. The runner passes its tolerances here too."""
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return BackendRep(InferenceSession(model, _device(device), **options))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node on a list of arrays, at `opset_version` or else the newest of its domain."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", newest))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Never "CUDA": GPUs are reached through OpenCL, as "gpu" or by name."""
        try:
            return not device.startswith("CUDA") and _device(device) is not None
        except DeviceError:
            return False


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
