"""The table of operators: one function per name and first opset."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx_exec.ir.graph import Graph


@dataclass(frozen=True)
class Operator:
    name: str
    domain: str
    since: int
    function: Callable[..., Any]
    widen: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def extras(self) -> frozenset[str]:
        """The keywords that the function takes from the interpreter, and not from attributes."""
        return frozenset(self.signature.parameters.keys() & {"opset", "outputs", "random"})


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, as a function from its inputs to the list of its outputs."""

    graph: Graph
    function: Callable[..., list[Any]]
    # Whether the model is being folded or traced, rather than run.
    ahead_of_time: bool

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.function(*inputs)


OPERATORS: defaultdict[tuple[str, str], list[Operator]] = defaultdict(list)


def op[Function: Callable[..., Any]](
    name: str, since: int = 1, *, domain: str = "", widen: bool = False
) -> Callable[[Function], Function]:
    """Register array code as operator `name`, from opset `since` until the next registration.

    Inputs are positional, with None for those left out, and attributes are keywords. The function
    returns one value, or a tuple of them. A sequence is a list, an empty optional is None, a map is
    a dict, and a graph attribute is a function from inputs to a list of outputs. Inputs are read-only.

    Three keywords are not attributes, and are passed to a function that names them: `opset`,
    `outputs` (how many the node has), and `random` (from a seed, or None, to a NumPy generator;
    calling it keeps the node from being folded or compiled).

    With `widen`, float16 and bfloat16 inputs arrive as float32, and float32 results are narrowed to
    the type of the first float input.
    """

    def register(function: Function) -> Function:
        others = [form for form in OPERATORS[domain, name] if form.since != since]
        forms = [*others, Operator(name, domain, since, function, widen)]
        OPERATORS[domain, name] = sorted(forms, key=lambda form: -form.since)
        return function

    return register


def lookup(domain: str, name: str, opset: int) -> Operator | None:
    return next((form for form in OPERATORS.get((domain, name), ()) if form.since <= opset), None)
