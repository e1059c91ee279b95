"""The Python way in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_exec import passes
from onnx_exec.converters.load import ModelSource, load_model
from onnx_exec.converters.onnx_values import type_name
from onnx_exec.errors import InputError
from onnx_exec.feeds import Feeds, detached
from onnx_exec.ir.graph import Model, Value
from onnx_exec.options import Options
from onnx_exec.runtime.device import Device
from onnx_exec.runtime.discovery import select
from onnx_exec.runtime.executor import Executor
from onnx_exec.runtime.profile import ProfiledStep


@dataclass(frozen=True)
class NodeArg:
    """An input or output, spelled as onnxruntime does."""

    name: str
    shape: list[Any]
    type: str

    @staticmethod
    def of(value: Value) -> "NodeArg":
        is_tensor = value.containers in ((), ("optional",))
        return NodeArg(value.name, list(value.shape or ()) if is_tensor else [], type_name(value))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model, ready to run on one device.

    `model` is a path to an .onnx or .tflite file, an hf://owner/repo/file URL, bytes or a ModelProto.
    `device` is "auto", "gpu", "cpu", "numpy", one of `devices()`, or its id or a part of its name.
    `precision` is None for the model's own types, "fp16" or "bf16". `Options` explains the rest.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str | Device | None = None,
        precision: str | None = None,
        *,
        fuse: bool = True,
        pack: bool = True,
        check_finite: bool = False,
        small_work_on_host: bool = True,
        tune: bool = False,
        seed: int | None = None,
    ) -> None:
        options = Options(
            precision=precision,
            fuse=fuse,
            pack=pack,
            check_finite=check_finite,
            small_work_on_host=small_work_on_host,
            tune=tune,
            seed=seed,
        )
        if not isinstance(device, str | Device | None):
            raise InputError(f"The second argument is a device, such as 'gpu', not {type(device).__name__}.")
        loaded = load_model(model)
        chosen = select(device)
        passes.prepare(loaded.graph, precision, chosen.byte_speed)
        self._start(loaded, chosen, options)

    def _start(self, model: Model, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self._model = model
        self._feeds = Feeds(model.graph, device)
        self._positions = {value.name: position for position, value in enumerate(model.outputs)}
        self._executor = Executor(model.graph, device, options)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them, as arrays that are the caller's own."""
        positions = None if output_names is None else self._find_outputs(output_names)
        results = self._executor.run(self._feeds.environment(input_feed))
        return detached([results[position] for position in positions] if positions else results, set())

    def run_unchecked(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        """For a host that does its own checks and copies, as onnxruntime does.

        `inputs` are all the graph's, in order: read-only, C-contiguous and of the declared types.
        The results may be views of the inputs or of the weights.
        """
        return self._executor.run(dict(zip(self._model.graph.inputs, inputs)))

    def dispatch(self, input_feed: Mapping[str, Any]) -> list[Any]:
        """Start the work without waiting for it. All outputs are returned, as device tensors."""
        return self._executor.run(self._feeds.environment(input_feed), on_device=True)

    def profile(self, input_feed: Mapping[str, Any]) -> list[ProfiledStep]:
        """Run once, timing each fused kernel and host step by itself."""
        steps: list[ProfiledStep] = []
        self._executor.run(self._feeds.environment(input_feed), steps)
        return steps

    def _find_outputs(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str | dict):
            raise InputError("run takes a list of output names or None, and then the feeds.")
        try:
            return [self._positions[name] for name in names]
        except (KeyError, TypeError) as error:
            known = ", ".join(map(repr, self._positions))
            raise InputError(f"The outputs {names!r} were asked for, but the model has {known}.") from error

    @property
    def device_bytes(self) -> int:
        """The weights and working memory now held on the device."""
        return self._executor.device_bytes

    def get_inputs(self) -> list[NodeArg]:
        graph = self._model.graph
        return [NodeArg.of(value) for value in graph.inputs if value not in graph.defaults]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that may be left out, because the model has values for them."""
        return [NodeArg.of(value) for value in self._model.graph.defaults]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._model
        return ModelMetadata(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            domain=model.domain,
            description=model.description,
            graph_description=model.graph_description,
            version=model.version,
            custom_metadata_map=dict(model.metadata),
        )

    def __getstate__(self) -> tuple[Model, str, Options]:
        return self._model, self.device.id, self.options

    def __setstate__(self, state: tuple[Model, str, Options]) -> None:
        model, device, options = state
        for array in model.graph.weights():
            array.setflags(write=False)  # Unpickling makes arrays writable.
        self._start(model, select(device), options)
