"""Finds the first node where two ways of running a model part."""

import bisect
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_exec.accuracy import relative_error
from onnx_exec.converters import hub, sniff
from onnx_exec.converters.load import load_model
from onnx_exec.converters.save import save_model
from onnx_exec.errors import DeviceError
from onnx_exec.ir.cleanup import remove_dead
from onnx_exec.ir.graph import Model, Node, Value
from onnx_exec.ir.names import UniqueNames
from onnx_exec.runtime.discovery import select
from onnx_exec.session import InferenceSession

ONNXRUNTIME = "onnxruntime"


@dataclass(frozen=True)
class Engine:
    """One of our devices with a session's options, or onnxruntime."""

    device: str | None
    precision: str | None = None
    fuse: bool = True
    pack: bool = True
    seed: int = 0

    def __str__(self) -> str:
        name = self.device if self.device == ONNXRUNTIME else select(self.device).id
        return f"{name} in {self.precision}" if self.precision else str(name)

    def run(self, model: Model | str, feeds: dict[str, Any]) -> list[Any]:
        if self.device == ONNXRUNTIME:
            return _run_in_onnxruntime(model, feeds)
        session = InferenceSession(
            model, self.device, self.precision, fuse=self.fuse, pack=self.pack, seed=self.seed
        )
        return session.run(None, feeds)


def _run_in_onnxruntime(model: Model | str, feeds: dict[str, Any]) -> list[Any]:
    try:
        import onnxruntime
    except ImportError as error:
        raise DeviceError("onnxruntime is not installed. Run `pip install onnxruntime`.") from error
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        path = _as_onnx_file(model, Path(folder, "model.onnx"))
        try:
            return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)
        except Exception as error:  # Its errors share no base class.
            raise DeviceError(
                f"onnxruntime cannot run this, so compare with numpy instead: {error}"
            ) from error


def _as_onnx_file(model: Model | str, spare: Path) -> Path:
    """The user's own file where there is one, so that our reading of it is checked too."""
    if isinstance(model, str):
        path = hub.download(model) if model.startswith(hub.SCHEME) else Path(model)
        with path.open("rb") as file:
            if not sniff.is_tflite(file.read(sniff.HEAD_BYTES)):
                return path
    save_model(load_model(model), spare)
    return spare


@dataclass(frozen=True)
class Parting:
    node: Node
    value: str
    error: float


@dataclass(frozen=True)
class Comparison:
    source: str
    feeds: dict[str, Any]
    tested: Engine
    reference: Engine
    tolerance: float

    def output_errors(self) -> dict[str, float]:
        got, want = (engine.run(self.source, self.feeds) for engine in (self.tested, self.reference))
        names = [value.name for value in load_model(self.source).outputs]
        return dict(zip(names, map(relative_error, got, want)))

    def first_parting(self) -> Parting | None:
        """Looks at every node's outputs. Showing them stops fusion, and if that hides the difference,
        bisects over ever longer beginnings of the graph, which fuse as the whole does."""
        nodes = self._load().graph.nodes
        if parting := self._parting(len(nodes), every_value=True):
            return parting
        counts = range(1, len(nodes) + 1)
        index = bisect.bisect_left(counts, True, key=lambda count: self._parting(count) is not None)
        return self._parting(counts[index]) if index < len(counts) else None

    def _load(self) -> Model:
        model = load_model(self.source)
        remove_dead(model.graph)
        return model

    def _parting(self, count: int, every_value: bool = False) -> Parting | None:
        # A session rewrites its graph, so each engine gets one of its own.
        model, makers = self._beginning(count, every_value)
        got = self.tested.run(self._beginning(count, every_value)[0], self.feeds)
        want = self.reference.run(self._beginning(count, every_value)[0], self.feeds)
        for node, value, error in zip(makers, model.graph.outputs, map(relative_error, got, want)):
            if error > self.tolerance:
                return Parting(node, value.name, error)
        return None

    def _beginning(self, count: int, every_value: bool) -> tuple[Model, list[Node]]:
        """The first `count` nodes as a model that returns what the rest needs, and each output's node."""
        model = self._load()
        graph = model.graph
        readers = graph.nodes if every_value else graph.nodes[count:]
        needed = {*graph.outputs, *(value for node in readers for value in node.reads())}
        graph.nodes = graph.nodes[:count]
        shown = {value: node for value, node in graph.producers().items() if value in needed}
        unique = UniqueNames(value.name for value in graph.inputs)
        graph.outputs, model.outputs = list(shown), [Value(unique(value.name)) for value in shown]
        return model, list(shown.values())
