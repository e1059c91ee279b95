"""The one graph structure, for ONNX operators and for primitives alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnx_exec.ir.sizes import Size

# In a declared shape, a string is a named size and None an unknown one.
type Dim = Size | str | None


@dataclass(eq=False, slots=True)
class Value:
    """An edge of a graph, compared by identity. What is not known about it is None."""

    name: str = ""
    dtype: np.dtype | None = None
    shape: tuple[Dim, ...] | None = None
    # Read-only, and shared between graphs: a pass makes a new Value rather than change it.
    const: np.ndarray | None = None
    # What wraps the tensor, outermost first: "optional", "seq", or "map(<key type>)".
    containers: tuple[str, ...] = ()
    # A narrower float type that the value may be kept in, should it ever reach memory.
    storage: np.dtype | None = None

    @staticmethod
    def constant(array: Any, name: str = "") -> Value:
        """A value that no node produces."""
        const = np.asarray(array).view()
        const.flags.writeable = False
        return Value(name, const.dtype, const.shape, const)

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {self.dtype}, {self.shape})"


@dataclass(eq=False, slots=True)
class Node:
    """One operator. None stands for an optional input or output that is left out.

    Attributes are plain Python: int, float, str, array, Graph, or a list of one of these.
    """

    op: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attrs: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    # The version of `domain` that gives the operator its meaning.
    opset: int = 0
    name: str = ""
    # For an operator that its standard defines as a function: the body, given typed inputs.
    body: Callable[[list[Value | None]], Graph] | None = None
    # For a primitive: the ONNX node that it was traced from.
    origin: Node | None = None

    @property
    def output(self) -> Value:
        """The first output, which no operator's caller may leave out."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    def subgraphs(self) -> list[Graph]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]

    def reads(self) -> list[Value]:
        """The inputs, and the outer values that the subgraphs use."""
        values = [value for value in self.inputs if value is not None]
        return values + [value for graph in self.subgraphs() for value in graph.captures()]

    def writes(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    def __str__(self) -> str:
        label = self.name or next((value.name for value in self.writes()), "")
        return f"{self.op} node {label!r}" if label else f"{self.op} node"

    __repr__ = __str__


@dataclass(eq=False)
class Graph:
    """Nodes in an order that they can run in. A subgraph uses outer Values directly."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    name: str = ""
    # Inputs that a caller may leave out. They are not constants.
    defaults: dict[Value, np.ndarray] = field(default_factory=dict)

    def walk(self) -> Iterator[Graph]:
        """This graph and all those nested in it, innermost first."""
        for node in self.nodes:
            for graph in node.subgraphs():
                yield from graph.walk()
        yield self

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of this graph and of those nested in it, each after those that it reads from."""
        for node in self.nodes:
            for graph in node.subgraphs():
                yield from graph.all_nodes()
            yield node

    def constants(self) -> dict[Value, np.ndarray]:
        """The constants that this graph and those nested in it use."""
        used = [value for node in self.all_nodes() for value in node.inputs]
        used += [value for graph in self.walk() for value in graph.outputs]
        return {value: value.const for value in used if value and value.const is not None}

    def weights(self) -> list[np.ndarray]:
        """Each constant and each default, once."""
        return [*self.constants().values(), *self.defaults.values()]

    def captures(self) -> list[Value]:
        """The outer values, constants aside, that this graph uses."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.writes())}
        used = [*(value for node in self.nodes for value in node.reads()), *self.outputs]
        return [value for value in dict.fromkeys(used) if value not in own and value.const is None]

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.writes()}

    def consumers(self) -> defaultdict[Value, list[Node]]:
        """The nodes that read each value, once per read. Graph outputs are not counted."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in node.reads():
                readers[value].append(node)
        return readers

    def substitute(self, replacements: Mapping[Value, Value]) -> None:
        """Make every use of a key, here and in subgraphs, a use of its replacement."""

        def resolve(value: Value) -> Value:
            while value in replacements:
                value = replacements[value]
            return value

        for graph in self.walk() if replacements else ():
            graph.outputs = [resolve(value) for value in graph.outputs]
            for node in graph.nodes:
                node.inputs = [value and resolve(value) for value in node.inputs]


@dataclass(eq=False)
class Model:
    """A graph with what its file says about it.

    Passes may replace the graph's outputs by other values, so their public names and declared
    types are kept in `outputs`, position by position.
    """

    graph: Graph
    outputs: list[Value]
    opsets: dict[str, int]
    ir_version: int = 10
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    version: int = 0
    description: str = ""
    graph_description: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    # Whether the file's format keeps images as NHWC, as TFLite does.
    channels_last: bool = False
    # The files of external data that the weights were read from.
    data_files: frozenset[Path] = frozenset()
