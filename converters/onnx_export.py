"""From our graph to an ONNX ModelProto."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from onnx_exec.converters.onnx_schemas import attribute_schemas, check_against_schema, find_schema
from onnx_exec.converters.onnx_values import type_proto
from onnx_exec.errors import ConversionError, ModelError
from onnx_exec.ir.graph import Graph, Model, Node, Value
from onnx_exec.ir.names import UniqueNames
from onnx_exec.kernels.ops.registry import lookup

# Shapes and axes stay in the model file, and in the subgraph that uses them, where other tools look.
MAX_SMALL_BYTES = 1024

MakeTensor = Callable[[np.ndarray, str], onnx.TensorProto]


def export_model(model: Model, make_tensor: MakeTensor = numpy_helper.from_array) -> onnx.ModelProto:
    return _Exporter(model, make_tensor).proto


class _Exporter:
    def __init__(self, model: Model, make_tensor: MakeTensor) -> None:
        self._make_tensor = make_tensor
        self._names: dict[Value, str] = {}
        self._small_constants: dict[Value, str] = {}
        self._unique = UniqueNames(value.name for value in (*model.graph.inputs, *model.outputs))
        self._unique_node = UniqueNames()
        used = {node.domain: node.opset for node in model.graph.all_nodes()}
        self._opsets = {**used, **model.opsets}
        # Identity may be needed, even where the model has no other operator of the default domain.
        self._opsets.setdefault("", 16)
        imports = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        self.proto = onnx.ModelProto(
            # Before version 4, every initializer had to be an input as well.
            ir_version=max(model.ir_version, 4, helper.find_min_ir_version_for(imports, ignore_unknown=True)),
            opset_import=imports,
            producer_name=model.producer_name,
            producer_version=model.producer_version,
            domain=model.domain,
            model_version=model.version,
            doc_string=model.description,
        )
        helper.set_model_props(self.proto, model.metadata)
        self.proto.graph.doc_string = model.graph_description
        self._main_graph(model, self.proto.graph)

    def _main_graph(self, model: Model, proto: onnx.GraphProto) -> None:
        graph = model.graph
        self._names.update({value: value.name for value in graph.inputs})
        for value, array in graph.defaults.items():
            proto.initializer.append(self._make_tensor(array, value.name))
        owners = {value.name: value for value in graph.inputs}
        for public, value in zip(model.outputs, graph.outputs, strict=True):
            if owners.setdefault(public.name, value) is not value:
                raise ConversionError(
                    f"Output {public.name!r} shares its name with another value. Rename it."
                )
        self._fill(graph, proto, model.outputs)

    def _subgraph(self, graph: Graph, proto: onnx.GraphProto) -> None:
        self._names.update({value: self._unique(value.name) for value in graph.inputs})
        outputs = [
            Value(self._unique(value.name), value.dtype, value.shape, containers=value.containers)
            for value in graph.outputs
        ]
        self._fill(graph, proto, outputs)

    def _fill(self, graph: Graph, proto: onnx.GraphProto, outputs: list[Value]) -> None:
        """`outputs` have the names and types that the graph's outputs are to be known by."""
        proto.name = graph.name or "graph"
        unnamed = set(graph.producers())
        for public, value in zip(outputs, graph.outputs):
            if value in unnamed:
                unnamed.remove(value)
                self._names[value] = public.name
        proto.input.extend(_value_info(self._names[value], value) for value in graph.inputs)
        proto.output.extend(_value_info(public.name, public) for public in outputs)
        # Small constants are declared anew in each graph.
        outer_constants, self._small_constants = self._small_constants, {}
        for node in graph.nodes:
            self._node(node, proto)
        for name, value in {public.name: value for public, value in zip(outputs, graph.outputs)}.items():
            if (source := self._name(value, proto)) != name:
                proto.node.add(op_type="Identity", input=[source], output=[name])
        self._small_constants = outer_constants

    def _name(self, value: Value | None, proto: onnx.GraphProto) -> str:
        """The name to read a value by. A constant is declared on its first use."""
        if value is None:
            return ""
        if value.const is None:
            return self._names[value]
        is_small = value.const.nbytes <= MAX_SMALL_BYTES
        names, home = (self._small_constants, proto) if is_small else (self._names, self.proto.graph)
        if value not in names:
            names[value] = self._unique(value.name or "constant")
            home.initializer.append(self._make_tensor(value.const, names[value]))
        return names[value]

    def _node(self, node: Node, graph: onnx.GraphProto) -> None:
        for value in node.writes():
            if value not in self._names:
                self._names[value] = self._unique(value.name or node.op)
        proto = graph.node.add(
            op_type=node.op,
            input=[self._name(value, graph) for value in node.inputs],
            output=[self._name(value, graph) for value in node.outputs],
        )
        if node.name:
            proto.name = self._unique_node(node.name)
        if node.domain:
            proto.domain = node.domain
        schema = find_schema(node.domain, node.op, node.opset)
        known = attribute_schemas(schema) if schema else {}
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                self._subgraph(value, proto.attribute.add(name=name, type=AttributeProto.GRAPH).g)
            elif value is not None:
                kind = int(known[name].type) if name in known else None
                proto.attribute.append(_attribute(name, value, kind))
        if node.opset != self._opsets[node.domain]:
            _check_same_meaning(node, proto, self._opsets[node.domain])


def _value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=name, type=None if value.dtype is None else type_proto(value))


def _attribute(name: str, value: Any, kind: Any) -> AttributeProto:
    """`kind` is the schema's type, without which 1 and 1.0, or two empty lists, cannot be told apart."""

    def convert(item: Any) -> Any:
        if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            return float(item)
        if kind in (AttributeProto.INT, AttributeProto.INTS):
            return int(item)
        if isinstance(item, np.ndarray):
            return numpy_helper.from_array(item)
        return type_proto(item) if isinstance(item, Value) else item

    if isinstance(value, list | tuple):
        kind = kind or (None if value else AttributeProto.INTS)
        return helper.make_attribute(name, [convert(item) for item in value], attr_type=kind)
    return helper.make_attribute(name, convert(value))


def _check_same_meaning(node: Node, proto: onnx.NodeProto, opset: int) -> None:
    """A file has one opset per domain, but a node from a function or a pass may have another."""
    own, target = (find_schema(node.domain, node.op, version) for version in (node.opset, opset))
    if own and target and own.since_version == target.since_version:
        return
    refusal = ConversionError(
        f"{node} is written for opset {node.opset}, and differs at the model's opset {opset}. "
        "Export the model with one opset throughout."
    )
    operator = lookup(node.domain, node.op, node.opset)
    is_same_code = operator is lookup(node.domain, node.op, opset)
    if not (operator and is_same_code) or "opset" in operator.extras or (own and not target):
        raise refusal
    try:
        if target:
            check_against_schema(node, target, {entry.name: entry.type for entry in proto.attribute})
    except ModelError as error:
        raise refusal from error
