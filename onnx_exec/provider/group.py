"""A group of nodes that onnxruntime has handed to our engine."""

from collections.abc import Mapping

import onnx

from onnx_exec.errors import InputError
from onnx_exec.provider import tensors
from onnx_exec.provider.c_api import OK
from onnx_exec.provider.graphs import OrtGraph, OrtNode
from onnx_exec.session import InferenceSession

OPTIONS = ("device", "precision")


class Group:
    """`operators` are the ONNX operators claimed, `session` runs them, and `calls` counts its runs."""

    def __init__(self, graph: OrtGraph, fused: OrtNode, options: Mapping[str, str]) -> None:
        if unknown := sorted(options.keys() - OPTIONS):
            raise InputError(f"Unknown provider options {unknown}. The options are {list(OPTIONS)}.")
        # onnxruntime passes every option through str().
        device, precision = (None if options.get(name) == "None" else options.get(name) for name in OPTIONS)
        self.operators = tuple(node.op for node in graph.nodes)
        self.session = InferenceSession(_model(graph, fused), device, precision)
        self.calls = 0
        self._input_types = [tensors.VIEWABLE[value.element] for value in fused.inputs]
        self._output_types = [tensors.VIEWABLE[value.element] for value in fused.outputs]

    def compute(self, _info: int, _state: int, context: int) -> int:
        results = self.session.run_unchecked(tensors.read_inputs(context, self._input_types))
        tensors.write_outputs(context, results, self._output_types)
        self.calls += 1
        return OK


def _model(graph: OrtGraph, fused: OrtNode) -> onnx.ModelProto:
    """The group as a model whose inputs and outputs are those of the node that replaces it."""
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    for domain in {inner.domain for node in graph.nodes for inner in node.walk()}:
        model.opset_import.add(domain=domain, version=graph.opsets[domain])
    for value in fused.inputs:
        # Only ranks are declared. onnxruntime has checked the caller's sizes, and it lets a model be
        # wrong about those of inner values, or use one name for different sizes.
        shape = value.shape
        model.graph.input.append(value.declare(None if shape is None else [None] * len(shape)))
    model.graph.output.extend(value.declare(None) for value in fused.outputs)
    defined = {value.name for value in fused.inputs}
    for node in graph.nodes:
        for value in node.reads:
            if value.name not in defined:
                value.add_as_initializer(model.graph)
                defined.add(value.name)
        node.add_to(model.graph)
        defined.update(value.name for value in node.writes)
    return model
