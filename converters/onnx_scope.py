"""The names of an ONNX file: values, the attributes that functions are called with, and opsets."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx
from onnx import AttributeProto

from onnx_exec.converters.onnx_order import describe
from onnx_exec.converters.onnx_values import text
from onnx_exec.errors import ModelError
from onnx_exec.ir.graph import Value


@dataclass
class Scope:
    """What names mean in one graph, or in one call of a function."""

    opsets: dict[str, int]
    # The attributes that a function was called with, each with the scope that it was written in.
    arguments: dict[str, tuple[AttributeProto, Scope]] = field(default_factory=dict)
    # Goes before the names within a function, to tell its calls apart.
    prefix: str = ""
    outer: Scope | None = None
    # None is an optional input that a function's caller left out.
    values: dict[str, Value | None] = field(default_factory=dict)

    def find(self, name: str, reader: onnx.NodeProto | str) -> Value | None:
        if not name or name in self.values:
            return self.values.get(name)
        if self.outer is None:
            raise ModelError(
                f"{describe(reader)} needs {name!r}, which no input, initializer or node defines."
            )
        return self.outer.find(name, reader)

    def define(self, name: str, value: Value | None, definer: onnx.NodeProto | str) -> None:
        if name in self.values:
            raise ModelError(
                f"{describe(definer)} defines {name!r} a second time. Give each value its own name."
            )
        if name:
            self.values[name] = value

    def attributes(self, node: onnx.NodeProto) -> dict[str, tuple[AttributeProto, Scope]]:
        """References are followed. One to an attribute that the caller left out is left out too."""
        found = {}
        for attribute in node.attribute:
            name, reference = text(attribute.name), attribute.ref_attr_name
            # By ONNX's convention, a name that begins with two underscores is a tool's own note.
            if not name.startswith("__") and (not reference or reference in self.arguments):
                found[name] = self.arguments[reference] if reference else (attribute, self)
        return found
