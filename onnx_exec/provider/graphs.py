"""Views of onnxruntime's graphs, and their copies as protos. A view is valid during one callback only."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx
from onnx import AttributeProto

from onnx_exec.provider import tensors
from onnx_exec.provider.c_api import Handle, api, failure, ffi, query, query_list, text

_TENSOR_TYPE = 1
# onnxruntime's numbers for the kinds of attribute.
_INT, _INTS, _FLOAT, _FLOATS, _STRING, _TENSOR = 1, 2, 3, 4, 5, 8


class OrtValueInfo:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        # An optional input or output that is left out has no handle and no name.
        self.name: str = query(api.GetValueInfoName, handle, "Text") if handle else ""

    @cached_property
    def _tensor_info(self) -> Handle | None:
        info = query(api.GetValueInfoTypeInfo, self.handle)
        if info and query(api.GetOnnxTypeFromTypeInfo, info, "int") == _TENSOR_TYPE:
            return query(api.CastTypeInfoToTensorInfo, info)
        return None

    @property
    def element(self) -> int:
        """ONNX's number for the element type, or zero if this is not known to be a tensor."""
        return query(api.GetTensorElementType, self._tensor_info, "int") if self._tensor_info else 0

    @property
    def shape(self) -> list[int | None] | None:
        if not self._tensor_info or not api.TensorTypeAndShape_HasShape(self._tensor_info):
            return None
        sizes = ffi.new("int64_t[]", query(api.GetDimensionsCount, self._tensor_info, "size_t"))
        api.GetDimensions(self._tensor_info, sizes, len(sizes))
        return [size if size >= 0 else None for size in sizes]

    @property
    def is_constant(self) -> bool:
        return query(api.ValueInfo_IsConstantInitializer, self.handle, "bool")

    def declare(self, shape: list[int | None] | None) -> onnx.ValueInfoProto:
        if not self.element:
            return onnx.ValueInfoProto(name=self.name)
        return onnx.helper.make_tensor_value_info(self.name, self.element, shape)

    def add_as_initializer(self, graph: onnx.GraphProto) -> None:
        value = query(api.ValueInfo_GetInitializerValue, self.handle)
        tensors.fill_proto(graph.initializer.add(name=self.name), value)


class OrtNode:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.op: str = query(api.Node_GetOperatorType, handle, "Text")
        self.domain: str = query(api.Node_GetDomain, handle, "Text")
        self.inputs = _values(query_list(api.Node_GetNumInputs, api.Node_GetInputs, handle))
        self.outputs = _values(query_list(api.Node_GetNumOutputs, api.Node_GetOutputs, handle))

    @cached_property
    def reads(self) -> list[OrtValueInfo]:
        """The inputs, and the outer values that the subgraphs use."""
        captured = query_list(api.Node_GetNumImplicitInputs, api.Node_GetImplicitInputs, self.handle)
        return [value for value in self.inputs + _values(captured) if value.name]

    @property
    def writes(self) -> list[OrtValueInfo]:
        return [value for value in self.outputs if value.name]

    @property
    def is_taken(self) -> bool:
        """Whether an earlier provider has claimed the node."""
        return bool(query(api.Node_GetEpName, self.handle, "Text"))

    @cached_property
    def subgraphs(self) -> dict[str, OrtGraph]:
        count = query(api.Node_GetNumSubgraphs, self.handle, "size_t")
        graphs, names = ffi.new("Handle[]", count), ffi.new("Text[]", count)
        if count:
            api.Node_GetSubgraphs(self.handle, graphs, count, names)
        return {text(name): OrtGraph(graph) for name, graph in zip(names, graphs)}

    def walk(self) -> Iterator[OrtNode]:
        """This node, and all those nested in it."""
        yield self
        for graph in self.subgraphs.values():
            for node in graph.nodes:
                yield from node.walk()

    def add_to(self, graph: onnx.GraphProto) -> None:
        node = graph.node.add(op_type=self.op, domain=self.domain)
        node.name = query(api.Node_GetName, self.handle, "Text")
        node.input.extend(value.name for value in self.inputs)
        node.output.extend(value.name for value in self.outputs)
        for handle in query_list(api.Node_GetNumAttributes, api.Node_GetAttributes, self.handle):
            attribute = node.attribute.add(name=query(api.OpAttr_GetName, handle, "Text"))
            if attribute.name in self.subgraphs:
                attribute.type = AttributeProto.GRAPH
                self.subgraphs[attribute.name].fill_proto(attribute.g)
            else:
                _fill_attribute(attribute, handle)


@dataclass
class OrtGraph:
    handle: Handle

    @cached_property
    def nodes(self) -> list[OrtNode]:
        """In an order that they can run in."""
        return [OrtNode(node) for node in query_list(api.Graph_GetNumNodes, api.Graph_GetNodes, self.handle)]

    @property
    def inputs(self) -> list[OrtValueInfo]:
        return _values(query_list(api.Graph_GetNumInputs, api.Graph_GetInputs, self.handle))

    @property
    def outputs(self) -> list[OrtValueInfo]:
        return _values(query_list(api.Graph_GetNumOutputs, api.Graph_GetOutputs, self.handle))

    @property
    def parent(self) -> OrtNode | None:
        """The If, Loop or Scan that holds this graph."""
        handle = query(api.Graph_GetParentNode, self.handle)
        return OrtNode(handle) if handle else None

    @cached_property
    def opsets(self) -> dict[str, int]:
        count = query(api.Graph_GetNumOperatorSets, self.handle, "size_t")
        domains, versions = ffi.new("Text[]", count), ffi.new("int64_t[]", count)
        api.Graph_GetOperatorSets(self.handle, domains, versions, count)
        return {text(domain): version for domain, version in zip(domains, versions)}

    def fill_proto(self, graph: onnx.GraphProto) -> None:
        """Copy a subgraph."""
        constants = _values(query_list(api.Graph_GetNumInitializers, api.Graph_GetInitializers, self.handle))
        for constant in constants:
            constant.add_as_initializer(graph)
        graph.input.extend(value.declare(None) for value in self.inputs)
        # A Loop of no turns takes the shapes of its results from these.
        graph.output.extend(value.declare(value.shape) for value in self.outputs)
        for node in self.nodes:
            node.add_to(graph)


def _values(handles: list[Handle]) -> list[OrtValueInfo]:
    return [OrtValueInfo(handle) for handle in handles]


def _fill_attribute(attribute: AttributeProto, handle: Handle) -> None:
    kind = query(api.OpAttr_GetType, handle, "int")
    if kind == _TENSOR:
        attribute.type = AttributeProto.TENSOR
        value = ffi.gc(query(api.OpAttr_GetTensorAttributeAsOrtValue, handle), api.ReleaseValue)
        tensors.fill_proto(attribute.t, value)
        return
    data = _attribute_bytes(handle, kind)
    if kind == _INT:
        attribute.type, attribute.i = AttributeProto.INT, memoryview(data).cast("q")[0]
    elif kind == _FLOAT:
        attribute.type, attribute.f = AttributeProto.FLOAT, memoryview(data).cast("f")[0]
    elif kind == _STRING:
        attribute.type, attribute.s = AttributeProto.STRING, data
    elif kind == _INTS:
        attribute.type = AttributeProto.INTS
        attribute.ints.extend(memoryview(data).cast("q"))
    elif kind == _FLOATS:
        attribute.type = AttributeProto.FLOATS
        attribute.floats.extend(memoryview(data).cast("f"))
    else:
        attribute.type = AttributeProto.STRINGS
        attribute.strings.extend(data.split(b"\0")[:-1])


def _attribute_bytes(handle: Handle, kind: int) -> bytes:
    size = ffi.new("size_t *")
    # Offered no room, onnxruntime reports a failure and says how much it needs.
    api.ReleaseStatus(api.ReadOpAttr(handle, kind, ffi.NULL, 0, size))
    data = ffi.new("char[]", size[0])
    if status := api.ReadOpAttr(handle, kind, data, len(data), size):
        raise failure(status)
    return ffi.buffer(data)[:]
