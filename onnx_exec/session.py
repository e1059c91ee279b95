"""The Python way in."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_exec import passes
from onnx_exec.converters.load import load_model
from onnx_exec.options import Options
from onnx_exec.runtime.device import Device
from onnx_exec.runtime.discovery import select
from onnx_exec.runtime.executor import Executor
from onnx_exec.runtime.profile import ProfiledStep


class InferenceSession:
    def __init__(
        self, model: Any, device: str | Device | None = None, precision: str | None = None, **options: Any
    ) -> None:
        self.options = Options(precision, **options)
        self.device = select(device)
        self._model = load_model(model)
        passes.prepare(self._model.graph, precision)
        self._executor = Executor(self._model.graph, self.device, self.options)

    def _environment(self, feeds: Mapping[str, Any]) -> dict[Any, Any]:
        graph = self._model.graph
        return {
            **graph.defaults,
            **{value: feeds[value.name] for value in graph.inputs if value.name in feeds},
        }

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        results = self._executor.run(self._environment(input_feed))
        named = dict(zip((value.name for value in self._model.outputs), results, strict=True))
        return [named[name] for name in output_names] if output_names else results

    def profile(self, input_feed: Mapping[str, Any]) -> list[ProfiledStep]:
        steps: list[ProfiledStep] = []
        self._executor.run(self._environment(input_feed), steps)
        return steps

    @property
    def device_bytes(self) -> int:
        return self._executor.device_bytes
