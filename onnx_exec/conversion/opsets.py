"""A model at another version of the default domain."""

from collections.abc import Callable

import onnx
import onnx.inliner

from onnx_exec.conversion.skeleton import Skeleton
from onnx_exec.converters.onnx_order import subgraphs
from onnx_exec.errors import ConversionError
from onnx_exec.ir.graph import Model
from onnx_exec.passes.older_opsets import OLDEST_RESTATED, carries_over, restate

_REFUSALS = (
    ValueError,
    IndexError,
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def at_opset(model: Model, opset: int) -> Model:
    """ONNX's version converter knows few steps down between the newer opsets, so those are our own."""
    present = model.opsets[""]
    try:
        model = _spelled_out(model, opset)
        if opset < present and present >= OLDEST_RESTATED:
            restate(model.graph, present, opset)
            model.opsets[""] = max(opset, OLDEST_RESTATED)
        if model.opsets[""] == opset:
            return model
        return _transformed(model, lambda proto: onnx.version_converter.convert_version(proto, opset))
    except _REFUSALS as error:
        reason = str(error).rpartition("failed: ")[2].strip(" .\n")
        raise ConversionError(
            f"The model cannot be taken from opset {present} to {opset}: {reason}. "
            "Choose another opset, or export the model at this one."
        ) from error


def _spelled_out(model: Model, opset: int) -> Model:
    """With the operators that `opset` lacks inlined, where the standard defines them as functions."""
    standard = (node for node in model.graph.all_nodes() if not node.domain)
    lacking = sorted({("", node.op) for node in standard if not carries_over(node, opset)})

    def inline(proto: onnx.ModelProto) -> onnx.ModelProto:
        _declare_initializers(proto.graph)
        typed = onnx.shape_inference.infer_shapes(proto)
        return onnx.inliner.inline_selected_functions(typed, lacking, inline_schema_functions=True)

    return _transformed(model, inline) if lacking else model


def _declare_initializers(graph: onnx.GraphProto) -> None:
    """The inliner looks for types only among the declared values."""
    for tensor in graph.initializer:
        graph.value_info.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    for node in graph.node:
        for subgraph in subgraphs(node):
            _declare_initializers(subgraph)


def _transformed(model: Model, tool: Callable[[onnx.ModelProto], onnx.ModelProto]) -> Model:
    skeleton = Skeleton(model)
    result = tool(skeleton.proto)
    # ONNX's tools make up names for the outputs' unknown sizes.
    del result.graph.output[:]
    result.graph.output.extend(skeleton.proto.graph.output)
    skeleton.proto = result
    return skeleton.model()
