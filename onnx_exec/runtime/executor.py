"""Runs a graph: segment by segment on an OpenCL device, and node by node on the host."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_exec.errors import DeviceError, NumericError
from onnx_exec.interpreter.draws import Draws
from onnx_exec.interpreter.walk import Environment, Interpreter, read
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.options import Options
from onnx_exec.runtime.device import Device, DeviceTensor
from onnx_exec.runtime.profile import ProfiledStep

if TYPE_CHECKING:
    from onnx_exec.runtime.segment import Segment


class _Lifetimes:
    """When each value of a graph is last read."""

    def __init__(self, graph: Graph) -> None:
        self.captures = graph.captures()
        self.last_use = {
            value: n for n, node in enumerate(graph.nodes) for value in (*node.writes(), *node.reads())
        }
        self.last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
        self.dead: defaultdict[int, list[Value]] = defaultdict(list)
        for value, position in self.last_use.items():
            if value.const is None:
                self.dead[position].append(value)


class Executor:
    """Holds what the calls of a session share. It may be called from many threads."""

    def __init__(self, graph: Graph, device: Device, options: Options) -> None:
        self.graph, self.device, self.options = graph, device, options
        self.draws, self.bodies = Draws(options.seed), dict[Any, Graph]()
        self.workspace = None
        if device.kind != "numpy":
            # Imported here, so that the NumPy device starts no driver.
            from onnx_exec.runtime.workspace import Workspace

            self.workspace = Workspace(device)  # type: ignore[arg-type]
        self._lifetimes: dict[Graph, _Lifetimes] = {}
        self._segments: dict[tuple[Graph, int], Segment] = {}

    @property
    def device_bytes(self) -> int:
        return self.workspace.nbytes if self.workspace else 0

    def run(
        self, env: Environment, profile: list[ProfiledStep] | None = None, on_device: bool = False
    ) -> list[Any]:
        """The graph's outputs. `env` holds its inputs, and is used up."""
        try:
            if on_device:
                return self._dispatch(env, profile)
            return _on_host(_Call(self, profile).run(self.graph, env, on_device))
        except self.device.failures as error:
            raise DeviceError(
                f"{self.device.name} failed while running the model: {error}. "
                "If it is short of memory, use smaller inputs. Otherwise try another device."
            ) from error

    def _dispatch(self, env: Environment, profile: list[ProfiledStep] | None) -> list[Any]:
        """An output must not be an input, or another output, that the caller may write or release."""
        taken = list(env.values())
        for x in _Call(self, profile).run(self.graph, env, on_device=True):
            shared = isinstance(x, DeviceTensor) and any(x is other for other in taken)
            taken.append(self.device.tensor(x) if shared or isinstance(x, np.ndarray) else x)
        return taken[len(taken) - len(self.graph.outputs) :]

    def lifetimes(self, graph: Graph) -> _Lifetimes:
        if graph not in self._lifetimes:
            self._lifetimes[graph] = _Lifetimes(graph)
        return self._lifetimes[graph]

    def segment(self, graph: Graph, start: int) -> "Segment":
        if (graph, start) not in self._segments:
            from onnx_exec.compiler.segments import Tracer
            from onnx_exec.runtime.segment import Segment

            assert self.workspace is not None
            device = self.workspace.device
            tracer = Tracer(graph, start, self.lifetimes(graph).last_use, device.target, device.shares_memory)
            self._segments.setdefault((graph, start), Segment(tracer, self.workspace, self.options))
        return self._segments[graph, start]


def _on_host(x: Any) -> Any:
    if isinstance(x, list):
        return [_on_host(item) for item in x]
    return x.numpy() if isinstance(x, DeviceTensor) else x


class _Call(Interpreter):
    """One call of a session. Subgraphs of nodes on the host come back here, and get segments of their own."""

    def __init__(self, executor: Executor, profile: list[ProfiledStep] | None) -> None:
        self.executor, self.profile = executor, profile
        self.random, self._bodies = executor.draws, executor.bodies

    def call(self, graph: Graph, outer: Environment, *inputs: Any) -> list[Any]:
        env = {value: outer[value] for value in self.executor.lifetimes(graph).captures}
        env.update(zip(graph.inputs, inputs, strict=True))
        return self.run(graph, env, on_device=False)

    def run(self, graph: Graph, env: Environment, on_device: bool) -> list[Any]:
        executor, position = self.executor, 0
        if executor.workspace is None:
            self._run_on_host(graph, range(len(graph.nodes)), env, "")
        while executor.workspace and position < len(graph.nodes):
            variant, values, binding = executor.segment(graph, position).choose(env)
            if variant.host_reason is not None:
                self._run_on_host(graph, range(position, variant.end), env, variant.host_reason)
            else:
                outputs, inputs = [], [env[value] for value in variant.inputs]
                if variant.plan and binding:
                    if self.profile is not None or executor.options.check_finite:
                        outputs = variant.plan.run_stepwise(
                            binding, inputs, self.profile, executor.options.check_finite
                        )
                        outputs = outputs if on_device else _on_host(outputs)
                    else:
                        outputs = variant.plan.run(binding, inputs, on_device)
                for value, get in variant.results:
                    env[value] = get(env, outputs, values)
            position = variant.end
        return [read(env, value) for value in graph.outputs]

    def _run_on_host(self, graph: Graph, positions: range, env: Environment, reason: str) -> None:
        dead, profile = self.executor.lifetimes(graph).dead, self.profile
        for position in positions:
            node = graph.nodes[position]
            for value in node.reads():
                if isinstance(env.get(value), DeviceTensor | list):
                    env[value] = _on_host(env[value])
            start, listed = time.perf_counter(), len(profile or ())
            self.evaluate(node, env)
            self._after(node, env)
            if profile is not None:
                # The steps of a subgraph are listed by themselves.
                seconds = time.perf_counter() - start - sum(step.seconds for step in profile[listed:])
                profile.append(ProfiledStep((node.op,), "numpy", seconds, (node.name,), reason))
            for value in dead.get(position, ()):
                env.pop(value, None)

    def _after(self, node: Node, env: Environment) -> None:
        for value in node.writes():
            x = env[value]
            if not isinstance(x, np.ndarray):
                continue
            if value.storage is not None and x.dtype == dtypes.FLOAT32:
                with np.errstate(over="ignore"):
                    x = env[value] = x.astype(value.storage).astype(x.dtype)
            if self.executor.options.check_finite and dtypes.is_float(x.dtype) and not np.isfinite(x).all():
                raise NumericError(f"{node} is the first to produce NaN or infinity.")
