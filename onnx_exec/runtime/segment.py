"""The plans for the nodes from one position on, and the choice among them for each call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnx_exec.compiler.halves import halve
from onnx_exec.compiler.schedule import schedule
from onnx_exec.compiler.segments import Trace, Tracer
from onnx_exec.compiler.signature import Signature
from onnx_exec.interpreter.walk import Environment
from onnx_exec.ir import sizes
from onnx_exec.ir.graph import Value
from onnx_exec.ir.tensor import Tensor
from onnx_exec.kernels.opencl.generate import generate
from onnx_exec.options import Options
from onnx_exec.runtime import halved_plan
from onnx_exec.runtime.buffer_plan import BufferPlan
from onnx_exec.runtime.gpu_plan import GpuPlan
from onnx_exec.runtime.locks import Lock
from onnx_exec.runtime.plan import Binding, Plan
from onnx_exec.runtime.shared_plan import SharedPlan
from onnx_exec.runtime.tuning import Tuner
from onnx_exec.runtime.workspace import Workspace

MAX_VARIANTS = 16
MAX_REMEMBERED_CALLS = 256
# From the environment, the plan's outputs and the symbols' values, to one result.
Getter = Callable[[Environment, list[Any], list[int]], Any]


@dataclass
class Variant:
    """How to run the nodes up to `end` for the inputs that fit `signature`."""

    end: int
    signature: Signature
    # Why the nodes run on the host, if they do.
    host_reason: str | None = None
    plan: Plan | None = None
    inputs: tuple[Value, ...] = ()
    results: tuple[tuple[Value, Getter], ...] = ()


Choice = tuple[Variant, list[int], Binding | None]


class Segment:
    def __init__(self, tracer: Tracer, workspace: Workspace, options: Options) -> None:
        self.tracer, self.workspace, self.options = tracer, workspace, options
        self.variants: list[Variant] = []
        self._lock = Lock()
        # The inputs that any variant looks at, whether it reads them, and the choices made so far.
        self._memo: tuple[list[tuple[Value, bool]], dict[Hashable, Choice]] = [], {}

    def choose(self, env: Environment) -> Choice:
        watched, choices = self._memo
        choice = choices.get(_key(watched, env))
        if choice is None:
            with self._lock:
                choice = self._find(env)
                watched, choices = self._memo
                if len(choices) >= MAX_REMEMBERED_CALLS:
                    choices.clear()
                choices[_key(watched, env)] = choice
        return choice

    def _find(self, env: Environment) -> Choice:
        for variant in self.variants:
            if (values := variant.signature.match(env)) is not None:
                break
        else:
            variant = self._compile(self.tracer.trace(env))
            values = [sizes.hint(symbol.size) or 0 for symbol in variant.signature.symbols]
            self.variants = [*self.variants[-MAX_VARIANTS + 1 :], variant]
            used = dict.fromkeys(value for known in self.variants for value in known.signature.inputs)
            self._memo = [(value, value in self.tracer.read) for value in used], {}
        return variant, values, variant.plan.bind(values) if variant.plan else None

    def _compile(self, trace: Trace) -> Variant:
        if trace.end == self.tracer.start:
            return Variant(trace.end + 1, trace.signature, trace.reason)
        computed, symbols = trace.computed(), trace.signature.symbols
        if computed and self.options.small_work_on_host and trace.is_small():
            return Variant(trace.end, trace.signature, "it is too small to be worth a launch")
        filled = [x for x in computed if not sizes.same(x.size, 0)]
        plan = self._plan(list(trace.inputs.values()), filled, symbols) if filled else None
        outputs = {id(x): n for n, x in enumerate(filled)}
        inputs = {id(x): value for value, x in trace.inputs.items()}

        def getter(x: Any) -> Getter:
            if isinstance(x, list):
                items = [getter(item) for item in x]
                return lambda *state: [item(*state) for item in items]
            if (position := outputs.get(id(x))) is not None:
                return lambda env, results, values: results[position]
            if (value := inputs.get(id(x))) is not None:
                return lambda env, results, values: env[value]
            if isinstance(x, Tensor) and x.op != "const":
                return _sizes_getter(x, symbols)
            constant = np.broadcast_to(x, x.shape) if hasattr(x, "shape") else x
            return lambda *_: constant

        results = tuple((value, getter(x)) for value, x in trace.results.items())
        return Variant(trace.end, trace.signature, None, plan, tuple(trace.inputs), results)

    def _plan(self, inputs: list[Tensor], outputs: list[Tensor], symbols: list[sizes.Symbol]) -> Any:
        device, options = self.workspace.device, self.options

        def compiled(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            tunes = options.tune and not device.target.is_cpu
            choose = Tuner(device, symbols).generate if tunes else generate
            steps = schedule(inputs, outputs, symbols, device.target, options, choose)
            kind = SharedPlan if device.shares_memory else BufferPlan if device.target.is_cpu else GpuPlan
            return kind(steps, [x.shape for x in outputs], self.workspace)

        if not (device.target.is_cpu or symbols):
            large = sum(x.size * x.dtype.itemsize for x in inputs) >= halved_plan.LEAST_BYTES
            if half := large and halve(inputs, outputs):
                return halved_plan.HalvedPlan(partial(compiled, inputs, outputs), partial(compiled, *half))
        return compiled(inputs, outputs)


def _sizes_getter(x: Tensor, symbols: list[sizes.Symbol]) -> Getter:
    """For a tensor of sizes, or an empty one."""
    elements = sizes.evaluator(x.attrs["array"].flat if x.op == "sizes" else [], symbols)
    shape, dtype = sizes.evaluator(x.shape, symbols), x.dtype
    return lambda env, results, values: np.array(elements(*values)).astype(dtype).reshape(shape(*values))


def _key(watched: list[tuple[Value, bool]], env: Environment) -> Hashable:
    key = []
    for value, read in watched:
        x = env[value]
        try:
            key.append((x.dtype, x.shape, np.asarray(x).tobytes() if read else None))
        except AttributeError:
            key.append(type(x))  # type: ignore[arg-type]
    return tuple(key)
