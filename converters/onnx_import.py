"""From an ONNX ModelProto to our graph. The proto is only read, and nothing refers to it afterwards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from onnx_exec.converters import limits, onnx_schemas
from onnx_exec.converters.external_data import ExternalData
from onnx_exec.converters.onnx_order import describe, in_running_order, subgraphs
from onnx_exec.converters.onnx_schemas import NEWEST_OPSETS, canonical
from onnx_exec.converters.onnx_scope import Scope
from onnx_exec.converters.onnx_values import declared, densify, read_tensor, text, type_proto
from onnx_exec.errors import LimitError, ModelError, UnsupportedError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Model, Node, Value
from onnx_exec.kernels.ops.registry import lookup

FunctionKey = tuple[str, str, str]

_CONSTANT_DTYPES: dict[str, np.dtype] = {
    "value_float": dtypes.FLOAT32,
    "value_int": dtypes.INT64,
    "value_string": dtypes.STRING,
}


def import_onnx(proto: onnx.ModelProto, external: ExternalData | None = None) -> Model:
    opsets = _opsets(proto.opset_import) or ({"": 1} if proto.ir_version < 3 else {})
    importer = _Importer(external or ExternalData(), proto.functions, proto.ir_version)
    importer.count_inlined(proto.graph.node)
    graph = importer.graph(proto.graph, Scope(opsets), depth=0)
    importer.refuse_unknown()
    return Model(
        graph,
        [declared(info.name, info.type) for info in proto.graph.output],
        {**importer.used_opsets, **opsets},
        ir_version=proto.ir_version,
        producer_name=text(proto.producer_name),
        producer_version=text(proto.producer_version),
        domain=text(proto.domain),
        version=proto.model_version,
        description=text(proto.doc_string),
        graph_description=text(proto.graph.doc_string),
        metadata={text(entry.key): text(entry.value) for entry in proto.metadata_props},
    )


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {canonical(text(entry.domain)): entry.version for entry in entries}


def _check_depth(depth: int, where: str) -> None:
    if depth > limits.MAX_NESTING:
        raise LimitError(
            f"Subgraphs and functions are nested more than {limits.MAX_NESTING} deep at {where}. "
            "Flatten the model."
        )


class _Importer:
    def __init__(
        self, external: ExternalData, functions: Iterable[onnx.FunctionProto] = (), ir_version: int = 4
    ) -> None:
        self.used_opsets: dict[str, int] = {}
        self._external = external
        self._functions = {(canonical(f.domain), f.name, f.overload): f for f in functions}
        self._ir_version = ir_version
        self._unknown: set[str] = set()
        self._function_sizes: dict[FunctionKey, int] = {}
        self._inlined_nodes = 0
        self._densified_bytes = 0

    def refuse_unknown(self) -> None:
        if self._unknown:
            raise UnsupportedError(
                f"The model uses what onnx_exec does not know: {'; '.join(sorted(self._unknown))}. "
                "Export it with standard operators at a known opset, or register your own operators."
            )

    def count_inlined(self, nodes: Iterable[onnx.NodeProto], callers: tuple[FunctionKey, ...] = ()) -> int:
        """How many nodes inlining will make, so that recursion and explosions are refused at once."""
        count = 0
        for node in nodes if self._functions else ():
            key = (canonical(node.domain), node.op_type, node.overload)
            if key in callers:
                chain = " -> ".join(text(name) for _, name, _ in (*callers, key))
                raise ModelError(f"{describe(node)} calls its own function ({chain}). Use a Loop instead.")
            if key in self._functions and key not in self._function_sizes:
                _check_depth(len(callers), describe(node))
                self._function_sizes[key] = self.count_inlined(self._functions[key].node, (*callers, key))
            count += bool(callers) + self._function_sizes.get(key, 0)
            count += sum(self.count_inlined(graph.node, callers) for graph in subgraphs(node))
            self._check_inlined(count, node)
        return count

    @staticmethod
    def _check_inlined(count: int, node: onnx.NodeProto) -> None:
        if count > limits.MAX_INLINED_NODES:
            raise LimitError(
                f"The model's functions expand to more than {limits.MAX_INLINED_NODES:,} nodes at "
                f"{describe(node)}. Use a Loop for repeated work."
            )

    def graph(self, proto: onnx.GraphProto, scope: Scope, depth: int) -> Graph:
        graph = Graph(name=text(proto.name))
        where = f"Graph {graph.name!r}"
        _check_depth(depth, where)
        for tensor in proto.initializer:
            scope.define(tensor.name, Value.constant(self._tensor(tensor), text(tensor.name)), where)
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            scope.define(name, Value.constant(self._sparse(sparse), text(name)), where)
        initializers = dict(scope.values)
        for info in proto.input:
            initializer = initializers.pop(info.name, None)
            if initializer and (self._ir_version < 4 or depth):
                continue
            value = declared(info.name, info.type)
            if initializer:
                assert initializer.const is not None
                graph.defaults[value] = initializer.const
                del scope.values[info.name]
            graph.inputs.append(value)
            scope.define(info.name, value, where)
        self._add_nodes(proto.node, scope, graph.nodes, depth)
        computed = graph.producers() if depth else {}
        for info in proto.output:
            output = scope.find(info.name, f"The output list of graph {graph.name!r}")
            if output is None:
                raise ModelError(f"{where} has an output with no value ({info.name!r}).")
            if output in computed:
                # A Loop that runs zero times has only this to tell the types of its results by.
                known = declared(info.name, info.type)
                output.dtype, output.shape, output.containers = known.dtype, known.shape, known.containers
            graph.outputs.append(output)
        return graph

    def inline(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        caller: Scope,
        nodes: list[Node],
        depth: int,
    ) -> Scope:
        """Add a function's nodes to `nodes`. `caller` brings the attributes, and the result the values."""
        where = f"Function {function.name!r}"
        _check_depth(depth, where)
        opsets = {**caller.opsets, **_opsets(function.opset_import)}
        defaults = {
            text(attribute.name): (attribute, Scope(opsets)) for attribute in function.attribute_proto
        }
        scope = Scope(opsets, {**defaults, **caller.arguments}, caller.prefix)
        for index, name in enumerate(function.input):
            scope.define(name, inputs[index] if index < len(inputs) else None, where)
        self._add_nodes(function.node, scope, nodes, depth)
        return scope

    def _add_nodes(
        self, protos: Sequence[onnx.NodeProto], scope: Scope, nodes: list[Node], depth: int
    ) -> None:
        for proto in in_running_order(protos):
            if scope.prefix:
                self._inlined_nodes += 1
                self._check_inlined(self._inlined_nodes, proto)
            inputs = [scope.find(name, proto) for name in proto.input]
            function = self._functions.get((canonical(proto.domain), proto.op_type, proto.overload))
            if function is None:
                outputs = self._add_node(proto, inputs, scope, nodes, depth)
            else:
                outputs = self._call(function, proto, inputs, scope, nodes, depth)
            for name, value in zip(proto.output, outputs):
                scope.define(name, value, proto)

    def _call(
        self,
        function: onnx.FunctionProto,
        proto: onnx.NodeProto,
        inputs: list[Value | None],
        scope: Scope,
        nodes: list[Node],
        depth: int,
    ) -> list[Value | None]:
        if len(inputs) > len(function.input) or len(proto.output) > len(function.output):
            raise ModelError(
                f"{describe(proto)} has {len(inputs)} inputs and {len(proto.output)} outputs, but its "
                f"function has only {len(function.input)} and {len(function.output)}."
            )
        prefix = f"{scope.prefix}{text(proto.name or proto.op_type)}/"
        caller = Scope(scope.opsets, scope.attributes(proto), prefix)
        inner = self.inline(function, inputs, caller, nodes, depth + 1)
        outputs = []
        for outer_name, inner_name in zip(proto.output, function.output):
            value = inner.find(inner_name, proto) if outer_name else None
            if value is not None and value not in inputs:
                value.name = scope.prefix + text(outer_name)
            outputs.append(value)
        return outputs

    def _add_node(
        self, proto: onnx.NodeProto, inputs: list[Value | None], scope: Scope, nodes: list[Node], depth: int
    ) -> list[Value | None]:
        op, domain = text(proto.op_type), canonical(text(proto.domain))
        if domain not in scope.opsets:
            raise ModelError(
                f"{describe(proto)} is in the domain {domain or 'ai.onnx'!r}, of which the model imports no "
                "opset. The file is cut short, or its opset_import needs that entry."
            )
        opset = scope.opsets[domain]
        self.used_opsets.setdefault(domain, opset)
        outputs = [Value(scope.prefix + text(name)) if name else None for name in proto.output]
        name = proto.name and scope.prefix + text(proto.name)
        node = Node(op, inputs, outputs, {}, domain, opset, name or "")
        attributes = scope.attributes(proto)
        for key, (attribute, written_in) in attributes.items():
            node.attrs[key] = self._attribute(attribute, written_in, node, depth)

        schema, operator = onnx_schemas.find_schema(domain, op, opset), lookup(domain, op, opset)
        newest = NEWEST_OPSETS.get(domain, opset)
        if opset > newest:
            self._unknown.add(f"opset {opset} of {domain or 'ai.onnx'} (the newest known is {newest})")
        elif schema:
            while outputs[1:] and outputs[-1] is None and schema.max_output < 1000:
                outputs.pop()
            types = {key: attribute.type for key, (attribute, _) in attributes.items()}
            onnx_schemas.check_against_schema(node, schema, types)
            if (domain, op) == ("", "Constant"):
                return [_constant(node)]
            node.body = None if operator else StandardBody.of(node, schema, attributes)
        elif operator:
            onnx_schemas.check_against_function(node, operator)
        if not (operator or node.body or (opset > newest and op == "Constant")):
            self._unknown.add(f"{domain}{'.' if domain else ''}{op} (opset {opset})")
        nodes.append(node)
        return outputs

    def _attribute(self, attribute: AttributeProto, scope: Scope, node: Node, depth: int) -> Any:
        def convert(item: Any) -> Any:
            if isinstance(item, bytes):
                return item.decode()
            if isinstance(item, onnx.TensorProto):
                return Value.constant(self._tensor(item)).const
            if isinstance(item, onnx.SparseTensorProto):
                return Value.constant(self._sparse(item)).const
            if isinstance(item, onnx.GraphProto):
                return self.graph(item, replace(scope, outer=scope, values={}), depth + 1)
            return declared("", item) if isinstance(item, onnx.TypeProto) else item

        try:
            if attribute.type in (AttributeProto.UNDEFINED, AttributeProto.GRAPHS):
                raise ValueError("it has no type, or is a list of graphs")
            value = helper.get_attribute_value(attribute)
            if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
                return value
            return [convert(item) for item in value] if isinstance(value, list) else convert(value)
        except ValueError as error:
            raise ModelError(
                f"The attribute {attribute.name!r} of {node} cannot be read: {error}."
            ) from error

    def _tensor(self, tensor: onnx.TensorProto) -> np.ndarray:
        return read_tensor(tensor, self._external)

    def _sparse(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        values, shape, name = self._tensor(sparse.values), tuple(sparse.dims), sparse.values.name
        self._densified_bytes += abs(math.prod(shape)) * values.itemsize
        if self._densified_bytes > limits.MAX_DENSIFIED_BYTES:
            raise LimitError(
                f"With {name!r} of shape {list(shape)}, the model's sparse tensors take more than "
                f"{limits.MAX_DENSIFIED_BYTES:,} bytes when dense. Store them as dense external data."
            )
        return densify(values, self._tensor(sparse.indices), shape, name)


def _constant(node: Node) -> Value:
    if len(node.attrs) != 1 or node.outputs[0] is None:
        raise ModelError(f"{node} must have one output and exactly one attribute, its value.")
    ((key, value),) = node.attrs.items()
    return Value.constant(np.asarray(value, _CONSTANT_DTYPES.get(key.removesuffix("s"))), node.output.name)


@dataclass(frozen=True)
class StandardBody:
    """The function that the standard defines a node by, built once the types of its inputs are known."""

    # Serialised, since a message would keep the whole of its model in memory.
    call: bytes
    opset: int
    function_opset: int

    @staticmethod
    def of(
        node: Node, schema: OpSchema, attributes: dict[str, tuple[AttributeProto, Scope]]
    ) -> StandardBody | None:
        versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
        if not versions or any(graph.captures() for graph in node.subgraphs()):
            return None
        outputs = [f"output{index}" if value else "" for index, value in enumerate(node.outputs)]
        call = helper.make_node(node.op, [], outputs, node.name, domain=node.domain)
        for name, (attribute, _) in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        version = max((version for version in versions if version <= node.opset), default=min(versions))
        return StandardBody(call.SerializeToString(), node.opset, version)

    def __call__(self, typed: list[Value | None]) -> Graph:
        call = onnx.NodeProto.FromString(self.call)
        inputs = [value and replace(value, name=f"input{index}") for index, value in enumerate(typed)]
        call.input.extend(value.name if value else "" for value in inputs)
        schema = onnx.defs.get_schema(call.op_type, self.opset, call.domain)
        function = self._function(schema, call, inputs)
        caller = Scope(
            {"": NEWEST_OPSETS[""], call.domain: self.function_opset}, prefix=f"{call.name or call.op_type}/"
        )
        defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        caller.arguments = {name: (default, caller) for name, default in defaults.items()}
        caller.arguments.update(caller.attributes(call))

        importer, graph = _Importer(ExternalData()), Graph([value for value in inputs if value])
        scope = importer.inline(function, inputs, caller, graph.nodes, depth=0)
        importer.refuse_unknown()
        for wanted, name in zip(call.output, function.output):
            output = scope.find(name, call) if wanted else None
            graph.outputs.append(output or Value.constant(np.empty(0, np.float32)))
        return graph

    def _function(self, schema: Any, call: onnx.NodeProto, inputs: list[Value | None]) -> onnx.FunctionProto:
        if self.function_opset in schema.function_opset_versions:
            data = schema.get_function_with_opset_version(self.function_opset)
        else:
            types = [type_proto(value or Value()).SerializeToString() for value in inputs]
            data = schema.get_context_dependent_function_with_opset_version(
                self.function_opset, call.SerializeToString(), types
            )
        if not data:
            raise UnsupportedError(
                f"The standard gives {describe(call)} no meaning for these attributes and types."
            )
        return onnx.FunctionProto.FromString(data)
