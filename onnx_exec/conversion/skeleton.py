"""A model as a ModelProto without its weights, which onnx's own tools take quickly and at any size."""

import onnx
import onnx.inliner

from onnx_exec.converters.onnx_export import MAX_SMALL_BYTES, export_model
from onnx_exec.converters.onnx_import import import_onnx
from onnx_exec.ir.graph import Model, Value
from onnx_exec.ir.names import UniqueNames


class Skeleton:
    """The large constants are inputs of `proto`, and `model()` puts them back."""

    def __init__(self, model: Model) -> None:
        graph = model.graph
        unique = UniqueNames(value.name for value in (*graph.inputs, *model.outputs))
        entries = {
            value: Value(unique(value.name or "constant"), value.dtype, value.shape)
            for value, array in graph.constants().items()
            if array.nbytes > MAX_SMALL_BYTES
        }
        self._weights = {
            entry.name: Value.constant(value.const, entry.name) for value, entry in entries.items()
        }
        self._defaults = {value.name: array for value, array in graph.defaults.items()}
        inputs, defaults = graph.inputs, graph.defaults
        graph.substitute(entries)
        graph.inputs, graph.defaults = [*inputs, *entries.values()], {}
        try:
            self.proto = export_model(model)
        finally:
            graph.substitute({entry: value for value, entry in entries.items()})
            graph.inputs, graph.defaults = inputs, defaults

    def model(self) -> Model:
        """The model as it will be read from its file."""
        model = import_onnx(self.proto)
        graph = model.graph
        graph.substitute({v: self._weights[v.name] for v in graph.inputs if v.name in self._weights})
        graph.inputs = [value for value in graph.inputs if value.name not in self._weights]
        graph.defaults = {v: self._defaults[v.name] for v in graph.inputs if v.name in self._defaults}
        return model

    def complaint(self) -> str | None:
        """What ONNX's full checker finds wrong."""
        try:
            onnx.checker.check_model(self.proto, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
            return " ".join(str(error).split())
        return None
