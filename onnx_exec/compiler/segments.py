"""Traces nodes until one cannot be traced. That one runs on the host, and the next segment follows it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnx_exec.compiler.signature import Signature, Slot
from onnx_exec.errors import ModelError
from onnx_exec.interpreter.folding import Folder
from onnx_exec.interpreter.walk import Environment
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.sizes import Untraceable
from onnx_exec.ir.source import Source
from onnx_exec.ir.tensor import NeedsValue, Tensor, ancestry
from onnx_exec.kernels.arrays.recurrence import repeating
from onnx_exec.kernels.opencl.functions import is_supported
from onnx_exec.kernels.opencl.target import Target

# The largest integer input whose elements tracing follows through arithmetic, and the largest of
# any type that it reads directly.
FOLLOWED_ELEMENTS = 8
READ_ELEMENTS = 256
# Work up to this size is quicker on the host than a launch is.
SMALL_ELEMENTS = 64
SMALL_PRIMITIVES = 48


@dataclass
class Trace:
    """Nodes from some start up to `end`. If there are none, `reason` says what stopped the first."""

    end: int
    reason: str
    signature: Signature
    inputs: dict[Value, Tensor]
    # What later nodes and the graph's outputs need: tensors, arrays, and lists of them.
    results: dict[Value, Any]

    def computed(self) -> list[Tensor]:
        """The results that a device has to produce."""
        found = {
            id(x): x
            for x in tensors_in(list(self.results.values()))
            if x.op not in ("input", "const", "sizes")
        }
        return list(found.values())

    def is_small(self) -> bool:
        work = ancestry(self.computed())
        # A user's OpenCL function may have no form for the host.
        if any(isinstance(x.attrs.get("function"), Source) for x in work):
            return False
        if len(work) > SMALL_PRIMITIVES or any(estimate(x.size) > SMALL_ELEMENTS for x in work):
            return False
        # Only small work is guarded by its size: a compiled plan serves small inputs too.
        return all(x.size <= SMALL_ELEMENTS for x in work)


def tensors_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, list):
        for item in x:
            yield from tensors_in(item)


class _Marking(Folder):
    """Notes on each new tensor which node made it and how it may be stored, and checks its type."""

    def __init__(self, target: Target) -> None:
        super().__init__(running=True)
        self.target = target

    def evaluate(self, node: Node, env: Environment) -> None:
        super().evaluate(node, env)
        results = [env[value] for value in node.writes()]
        for tensor in ancestry(list(tensors_in(results)), stop=lambda tensor: tensor.origin is not None):
            if not is_supported(tensor.dtype, self.target.doubles):
                raise Untraceable(f"the device does not compute in {tensor.dtype}")
            if tensor.op != "input":
                tensor.origin = node
        for value, result in zip(node.writes(), results, strict=True):
            mark(result, value)


def mark(x: Any, value: Value) -> None:
    if isinstance(x, Tensor) and x.dtype == dtypes.FLOAT32 and value.storage is not None:
        x.storage = value.storage


class Tracer:
    """Traces the segment that starts at one node, and remembers what its inputs have been."""

    def __init__(
        self, graph: Graph, start: int, last_use: Mapping[Value, int], target: Target, repeats: bool
    ) -> None:
        self.graph, self.start, self.last_use, self.target = graph, start, last_use, target
        # Whether the plan will be able to repeat a run of kernels.
        self.repeats = repeats
        # The inputs whose elements decide shapes or branches.
        self.read: set[Value] = set()
        self._history: list[dict[Slot, int]] = []

    def trace(self, env: Environment) -> Trace:
        try:
            trace = self._trace(env, self._history)
        except ModelError:
            # An operator may need plain numbers for its parameters, or at last for its sizes too.
            try:
                trace = self._trace(env, [_shapes_only(call) for call in self._history])
            except ModelError:
                trace = self._trace(env, [])
        self._history = [*self._history[:1], *self._history[1:][-7:], trace.signature.numbers]
        return trace

    def _trace(self, env: Environment, history: list[dict[Slot, int]]) -> Trace:
        with repeating(self.repeats):
            while (trace := self._attempt(env, Signature(history))) is None:
                pass
        return trace

    def _attempt(self, env: Environment, signature: Signature) -> Trace | None:
        """None if it turned out that more inputs have to be read."""
        interpreter = _Marking(self.target)
        traced: Environment = {}
        inputs: dict[Value, Tensor] = {}
        end, reason = self.start, ""
        try:
            for node in self.graph.nodes[self.start :]:
                for value in node.reads():
                    if value.const is None and value not in traced:
                        traced[value] = x = signature.admit(value, env[value], value in self.read)
                        if x is None:
                            raise Untraceable("its input is not a numeric tensor")
                        if isinstance(x, Tensor) and x.op == "input":
                            inputs[value] = x
                            mark(x, value)
                interpreter.evaluate(node, traced)
                end += 1
        except Untraceable as stop:
            if isinstance(stop, NeedsValue) and (sources := _readable_sources(stop.tensor, inputs)):
                self.read.update(sources)
                return None
            reason = str(stop)
        made = (value for node in self.graph.nodes[self.start : end] for value in node.writes())
        results = {value: traced[value] for value in made if self.last_use.get(value, -1) >= end}
        used = {id(x) for x in ancestry(list(tensors_in(list(results.values()))))}
        return Trace(
            end, reason, signature, {value: x for value, x in inputs.items() if id(x) in used}, results
        )


def _shapes_only(numbers: dict[Slot, int]) -> dict[Slot, int]:
    return {(value, position): number for (value, position), number in numbers.items() if position >= 0}


def _readable_sources(needed: Tensor, inputs: Mapping[Value, Tensor]) -> list[Value]:
    """The inputs that `needed` comes from, if a plan can afford to depend on their elements."""
    sources = {id(x) for x in ancestry([needed]) if x.op == "input"}
    found = {value: x for value, x in inputs.items() if id(x) in sources}
    base = needed
    while base.op in ("reshape", "slice") or base.attrs.get("function") == "cast":
        base = base.args[0]
    direct = base.op == "input"
    limit = READ_ELEMENTS if direct else FOLLOWED_ELEMENTS
    fits = all((direct or not dtypes.is_float(x.dtype)) and estimate(x.size) <= limit for x in found.values())
    return list(found) if fits else []
