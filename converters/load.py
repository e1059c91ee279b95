from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_exec.ir.graph import Graph, Model, Node, Value


def load_model(source: Any) -> Model:
    proto = (
        source
        if isinstance(source, onnx.ModelProto)
        else onnx.load_from_string(source)
        if isinstance(source, bytes)
        else onnx.load(source)
    )
    opsets = {entry.domain: entry.version for entry in proto.opset_import}

    def attribute(value: Any, scope: Any) -> Any:
        if isinstance(value, list):
            return [attribute(item, scope) for item in value]
        if isinstance(value, onnx.GraphProto):
            return build(value, scope)
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    def declared(info: Any) -> Value:
        tensor = info.type.tensor_type
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if tensor.elem_type else None
        return Value(info.name, dtype, tuple(d.dim_param or d.dim_value for d in tensor.shape.dim))

    def build(source: Any, outer: Any) -> Graph:
        constants = {t.name: Value.constant(numpy_helper.to_array(t), t.name) for t in source.initializer}
        graph = Graph([declared(info) for info in source.input if info.name not in constants])
        scope = {**outer, **constants, **{value.name: value for value in graph.inputs}, "": None}
        for node in source.node:
            attrs = {a.name: attribute(helper.get_attribute_value(a), scope) for a in node.attribute}
            if node.op_type == "Constant" and "value" in attrs:
                scope[node.output[0]] = Value.constant(attrs["value"], node.output[0])
                continue
            scope.update({name: Value(name) for name in node.output if name})
            ends = [scope[name] for name in node.input], [scope[name] for name in node.output]
            graph.nodes.append(Node(node.op_type, *ends, attrs, node.domain, opsets[node.domain], node.name))
        graph.outputs = [scope[info.name] for info in source.output]
        return graph

    return Model(build(proto.graph, {}), [declared(info) for info in proto.graph.output], opsets)
