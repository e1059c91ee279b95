"""Walks a file's subgraphs, and hands each operator to its translation."""

from dataclasses import replace

import numpy as np

from onnx_exec.converters.builder import Builder
from onnx_exec.converters.onnx_schemas import check_against_schema, find_schema
from onnx_exec.converters.tflite.operation import TRANSLATIONS, Operation, quantize
from onnx_exec.converters.tflite.reader import File, Operator, Tensor
from onnx_exec.errors import Error, ModelError, UnsupportedError
from onnx_exec.ir.graph import Model, Value

# Subgraphs are translated anew for each use, so a file whose subgraphs call each other must be stopped.
MOST_USES_OF_A_SUBGRAPH = 1000


def import_tflite(data: bytes) -> Model:
    importer = None
    try:
        importer = _Importer(File(data))
        return importer.model()
    except Error:
        raise
    except Exception as error:
        # A flatbuffer is a web of unchecked offsets, so damage shows as almost any exception.
        place = f" at {importer.build.label}" if importer and importer.build.label else ""
        raise ModelError(
            f"The TFLite model is damaged or cut short{place}: {error}. Download or convert it again."
        ) from error


def _refuse(features: list[str]) -> None:
    if features:
        listed = ", ".join(sorted(set(features)))
        raise UnsupportedError(
            f"The TFLite model uses operators that onnx_exec cannot import: {listed}. "
            "Convert it without them, or run it with LiteRT."
        )


class _Importer:
    def __init__(self, file: File) -> None:
        self.file, self.build = file, Builder()
        self.operators = [file.operators(index) for index in range(file.subgraph_count)]
        self.uses = [0] * file.subgraph_count
        self.imaginary: dict[Tensor, Value] = {}
        # Forms of known operators that cannot be translated, gathered so that one error lists them all.
        self.refused: list[str] = []

    def model(self) -> Model:
        _refuse([op.name for subgraph in self.operators for op in subgraph if op.name not in TRANSLATIONS])
        inputs, outputs = (self._declare(indices) for indices in self.file.ends(0))
        if not outputs:
            raise ValueError("it has no outputs")
        results = self.call(0, inputs)
        _refuse(self.refused)
        model = self.build.model(inputs, dict(zip(outputs, results)), "main")
        # Some translations pass on as many inputs as the file lists, and the passes rely on the count.
        for node in model.graph.all_nodes():
            if schema := find_schema(node.domain, node.op, node.opset):
                check_against_schema(node, schema)
        model.description = self.file.description
        model.channels_last = True
        return model

    def _declare(self, indices: list[int]) -> list[Value]:
        """The model's inputs or outputs. TFLite allows equal names, which get a number here."""
        values: dict[str, Value] = {}
        for index in indices:
            tensor = self.file.tensor(0, index)
            if tensor.dtype.kind == "c":
                self.refused.append(f"the complex input or output {tensor.name!r}")
            name = tensor.name
            while name in values:
                name += f"_{len(values)}"
            values[name] = Value(name, tensor.dtype, tensor.shape)
        return [*values.values()]

    def call(self, subgraph: int, arguments: list[Value]) -> list[Value]:
        inputs, outputs = ([self.file.tensor(subgraph, i) for i in end] for end in self.file.ends(subgraph))
        self.uses[subgraph] += 1
        if self.uses[subgraph] > MOST_USES_OF_A_SUBGRAPH:
            raise ValueError(f"subgraph {subgraph} is called without end")
        scope = _Scope(zip(inputs, arguments, strict=True))
        for position, operator in enumerate(self.operators[subgraph]):
            self.build.label = f"{operator.name} {position}"
            self._translate(subgraph, operator, scope)
        self.build.label = ""
        return [scope[tensor] for tensor in outputs]

    def _translate(self, subgraph: int, operator: Operator, scope: dict[Tensor, Value]) -> None:
        inputs = [None if index == -1 else self.file.tensor(subgraph, index) for index in operator.inputs]
        outputs = [self.file.tensor(subgraph, index) for index in operator.outputs]
        name, options, lookup = operator.name, operator.options, scope.__getitem__
        op = Operation(self.build, name, options, inputs, outputs, lookup, self.call, self.imaginary)
        try:
            results = self._results(op)
            if any(tensor in self.imaginary for tensor in inputs) and outputs[0].dtype.kind == "c":
                if not TRANSLATIONS[op.name].moves:
                    raise op.unsupported("complex numbers")
                other_part = replace(op, lookup=lambda tensor: self.imaginary.get(tensor) or scope[tensor])
                self.imaginary.update(zip(outputs, self._results(other_part)))
        except UnsupportedError as error:
            self.refused.append(str(error))
            results = [Value() for _ in outputs]
        for tensor, value in zip(outputs, results, strict=True):
            value.name = value.name or tensor.name
            scope[tensor] = value

    def _results(self, op: Operation) -> list[Value]:
        translation = TRANSLATIONS[op.name]
        result = translation.function(self.build, op)
        results = result if isinstance(result, list) else [result]
        if len(results) != len(op.outputs):
            raise ValueError(f"it lists {len(op.outputs)} outputs, but has {len(results)}")
        if translation.activates:
            results = [op.activate(x) for x in results]
        if translation.moves:
            return results
        return [quantize(self.build, x, tensor) for x, tensor in zip(results, op.outputs)]


class _Scope(dict[Tensor, Value]):
    """The values of one subgraph's tensors. Constants enter when they are first read."""

    def __missing__(self, tensor: Tensor) -> Value:
        data = tensor.data
        if data is None and 0 in tensor.shape:
            data = np.empty([size or 0 for size in tensor.shape], tensor.dtype)
        if data is None:
            raise ValueError(f"tensor {tensor.name!r} has no data, and is read before anything writes it")
        if tensor.dtype.kind == "c":
            raise UnsupportedError(f"the complex constant {tensor.name!r}")
        self[tensor] = Value.constant(data, tensor.name)
        return self[tensor]
