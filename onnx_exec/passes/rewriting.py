"""The sweep that applies rules to a graph.

A rule is shown one node, whose inputs are already rewritten, and looks back at their producers. It
returns None to leave the node, or the values that replace its outputs. Nodes that it adds are shown
to the rules in their turn, so one sweep in linear time follows a chain of rewrites to its end.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from onnx_exec.interpreter.folding import Allowance
from onnx_exec.ir.cleanup import remove_dead
from onnx_exec.ir.graph import Graph, Node, Value

type Replacement = Value | Sequence[Value | None] | None


@dataclass(frozen=True)
class Rule:
    # The standard operators that the rule is shown. With none, it is shown every node.
    operators: frozenset[str]
    apply: Callable[[Node, "Editor"], Replacement]


def rule(*operators: str) -> Callable[[Callable[[Node, "Editor"], Replacement]], Rule]:
    return lambda apply: Rule(frozenset(operators), apply)


def rewrite(graph: Graph, *rules: Rule) -> bool:
    """Apply the rules to the graph and its subgraphs, and say whether any of them did something."""
    remove_dead(graph)
    editor = Editor(graph, rules)
    editor.sweep(graph)
    if editor.changed:
        remove_dead(graph)
    return editor.changed


class Editor:
    """What a rule may ask about the graph, and add to it."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self.changed = False
        self.allowance = Allowance(graph)
        # How often each value is read, by live nodes and as an output, in all graphs.
        self.uses: Counter[Value | None] = Counter()
        for inner in graph.walk():
            self.uses.update(inner.outputs)
            self.uses.update(value for node in inner.nodes for value in node.inputs)
        self._rules_for = cache(lambda op: [r for r in rules if op in r.operators or not r.operators])
        self._replaced: dict[Value, Value] = {}
        self._producers: dict[Value | None, Node] = {}
        self._outer_producers: list[dict[Value | None, Node]] = []
        self._nodes: list[Node] = []
        self._shown: list[Node] = []

    def producer(self, value: Value | None, *operators: str) -> Node | None:
        """The standard node of this graph that writes the value, if it is one of `operators`."""
        node = self._producers.get(value)
        return node if node and not node.domain and node.op in operators else None

    def private(self, value: Value | None, *operators: str) -> Node | None:
        """Like `producer`, but only if the value has a single use."""
        return self.producer(value, *operators) if self.uses[value] == 1 else None

    def source(self, node: Node | None, *operators: str, position: int = 0) -> Node | None:
        """The `producer` of an input. It takes None, so that a pattern can be followed back in one go."""
        return node and self.producer(node.inputs[position], *operators)

    def sees(self, value: Value) -> bool:
        """Whether a node here may read the value, which an earlier node wrote."""
        return any(value in producers for producers in (self._producers, *self._outer_producers))

    def add(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        """The output of a new standard node. Inputs that are not values become constants."""
        node = Node(op, _as_values(inputs), [Value()], attrs, opset=self._shown[-1].opset)
        return self._insert(node)[0]

    def add_with_axes(self, op: str, x: Value, axes: list[int]) -> Value:
        """A Squeeze or an Unsqueeze, whose axes were an attribute before opset 13."""
        is_old = self._shown[-1].opset < 13
        return self.add(op, x, axes=axes) if is_old else self.add(op, x, np.array(axes, np.int64))

    def copy(self, node: Node, *inputs: Any, **attrs: Any) -> list[Value]:
        """The outputs of a node like this one, with other inputs and some other attributes."""
        outputs = [value and Value() for value in node.outputs]
        changed = {name: attr for name, attr in (node.attrs | attrs).items() if attr is not None}
        return self._insert(replace(node, inputs=_as_values(inputs), outputs=outputs, attrs=changed))

    def _insert(self, node: Node) -> list[Value]:
        """Put a node before the one being shown, and return what its outputs have become."""
        self.uses.update(node.inputs)
        self._visit(node)
        return [self._resolve(value) for value in node.writes()]

    def inline(self, graph: Graph) -> list[Value]:
        """Move the nodes of a subgraph of the node being shown into this graph."""
        for node in graph.nodes:
            self._visit(node)
        outputs = [self._resolve(value) for value in graph.outputs]
        self.uses.subtract(outputs)
        return outputs

    def sweep(self, graph: Graph) -> None:
        outer_nodes = self._nodes
        self._outer_producers.append(self._producers)
        self._nodes, self._producers = [], {}
        for node in graph.nodes:
            self._visit(node)
        graph.nodes = self._nodes
        graph.outputs = [self._resolve(value) for value in graph.outputs]
        self._nodes, self._producers = outer_nodes, self._outer_producers.pop()

    def _resolve(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def _visit(self, node: Node) -> None:
        node.inputs = [value and self._resolve(value) for value in node.inputs]
        self._shown.append(node)
        results = (each.apply(node, self) for each in self._rules_for("" if node.domain else node.op))
        result = next((result for result in results if result is not None), None)
        self._shown.pop()
        if result is not None:
            self._replace(node, [result] if isinstance(result, Value) else result)
            return
        for subgraph in node.subgraphs():
            self.sweep(subgraph)
        self._nodes.append(node)
        self._producers.update(dict.fromkeys(node.writes(), node))

    def _replace(self, node: Node, results: Sequence[Value | None]) -> None:
        self.changed = True
        for old, new in zip(node.writes(), results, strict=False):
            if new is None:
                continue
            self._replaced[old] = new
            self.uses[new] += self.uses[old]
            new.name = new.name or old.name
            if new in self._producers:
                self._producers[new].name = self._producers[new].name or node.name
                new.dtype = old.dtype if new.dtype is None else new.dtype
                new.shape = old.shape if new.shape is None else new.shape
        self._release(node)

    def _release(self, node: Node) -> None:
        """Stop counting the reads of a node that is gone, and of those that only it needed."""
        gone = [node]
        while gone:
            for value in gone.pop().inputs:
                self.uses[value] -= 1
                source = self._producers.get(value)
                if source and not any(self.uses[output] for output in source.writes()):
                    gone.append(source)


def _as_values(items: Sequence[Any]) -> list[Value | None]:
    return [item if item is None or isinstance(item, Value) else Value.constant(item) for item in items]


def operand(node: Node, position: int) -> Value | None:
    """An input that may be left out."""
    return node.inputs[position] if position < len(node.inputs) else None


def required(node: Node, position: int = 0) -> Value:
    value = node.inputs[position]
    assert value is not None
    return value


def constant(node: Node | None, position: int) -> np.ndarray | None:
    value = None if node is None else operand(node, position)
    return None if value is None else value.const


def parameter(node: Node, name: str, position: int, default: Any = None) -> Any:
    """As plain Python, what was an attribute in older opsets and is an input now.

    It is `default` where left out, and None where it is only known at run time.
    """
    value = operand(node, position)
    if value is None:
        return node.attrs.get(name, default)
    return None if value.const is None else value.const.tolist()


def integers(node: Node, name: str, position: int, default: Sequence[int] | None = None) -> list[int] | None:
    """A `parameter` that is a list, which files sometimes give as a scalar."""
    given = parameter(node, name, position, default)
    return None if given is None else np.ravel(given).tolist()


class Operands(NamedTuple):
    variable: Value
    constant: Value
    # The constant's elements.
    numbers: np.ndarray


def split_constant(node: Node | None) -> Operands | None:
    """The two sides of `x op c`, or of `c op x` where the order does not matter."""
    # Attributes mean the broadcasting of opsets before 7.
    if node is None or node.attrs or len(node.inputs) != 2:
        return None
    left, right = required(node, 0), required(node, 1)
    if right.const is None and node.op in ("Add", "Mul"):
        left, right = right, left
    return None if right.const is None else Operands(left, right, right.const)
