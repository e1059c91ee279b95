"""What the standard says about an operator, and the check of a node against that."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import onnx
from onnx.defs import OpSchema

from onnx_exec.errors import ModelError
from onnx_exec.ir.graph import Node
from onnx_exec.kernels.ops.registry import Operator

NEWEST_OPSETS = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}


def canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


@lru_cache(maxsize=4096)
def find_schema(domain: str, op: str, opset: int) -> OpSchema | None:
    known = 0 < opset <= NEWEST_OPSETS.get(domain, 0) and onnx.defs.has(op, opset, domain)
    return onnx.defs.get_schema(op, opset, domain) if known else None


@lru_cache(maxsize=4096)
def attribute_schemas(schema: OpSchema) -> dict[str, Any]:
    return schema.attributes


def check_against_schema(node: Node, schema: OpSchema, attribute_types: Mapping[str, int] = {}) -> None:
    """`attribute_types` are those that a file gave, where the node comes from one."""
    for noun, count, least, most in (
        ("inputs", len(node.inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.outputs), min(schema.min_output, 1), schema.max_output),
    ):
        if not least <= count <= most:
            span = least if least == most else f"{least} to {most}" if most < 1000 else f"at least {least}"
            raise ModelError(f"{node} has {count} {noun}, but at opset {node.opset} it takes {span}.")
    for position in (n for n, value in enumerate(node.inputs) if value is None):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        # Exporters leave out Resize's roi and scales even at opset 11, which asks for empty tensors.
        forgiven = node.op == "Resize" and position > 0
        if formal.option != OpSchema.FormalParameterOption.Optional and not forgiven:
            raise ModelError(f"{node} leaves out its input {formal.name!r}, which it needs.")
    known = attribute_schemas(schema)
    for name in node.attrs:
        if name not in known:
            raise ModelError(
                f"{node} has an attribute {name!r}, which it does not take at opset {node.opset}. "
                f"It takes: {', '.join(sorted(known)) or 'none'}."
            )
        if name in attribute_types and (given := attribute_types[name]) != int(known[name].type):
            raise ModelError(
                f"{node} has an attribute {name!r} of type {onnx.AttributeProto.AttributeType.Name(given)}, "
                f"but it must be {known[name].type.name}."
            )
    for name, attribute in known.items():
        if attribute.required and name not in node.attrs:
            raise ModelError(f"{node} lacks the attribute {name!r}, which it needs at opset {node.opset}.")


def check_against_function(node: Node, operator: Operator) -> None:
    """For an operator outside the standard, whose only description is the function that computes it."""
    try:
        operator.signature.bind(*node.inputs, **node.attrs, **dict.fromkeys(operator.extras))
    except TypeError as error:
        raise ModelError(f"{node} has the wrong inputs or attributes: {error}.") from error
