"""The interpreter. On arrays it is the NumPy engine; on traced tensors it records primitives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_exec.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.sizes import Untraceable
from onnx_exec.ir.tensor import Tensor
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.registry import Operator, Subgraph, lookup

Environment = dict[Value, Any]
Random = Callable[[Node, float | None], np.random.Generator]


def read(env: Environment, value: Value | None) -> Any:
    return None if value is None else env[value] if value.const is None else value.const


def is_tensor(x: Any) -> bool:
    return isinstance(x, np.ndarray | Tensor)


def _describe(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if is_tensor(x) else type(x).__name__


def _refuse_random(node: Node, seed: float | None) -> np.random.Generator:
    raise Untraceable("it draws random numbers")


class Interpreter:
    """Without `random`, a node that draws random numbers raises `Untraceable`, as folding needs."""

    def __init__(self, random: Random = _refuse_random) -> None:
        self.random = random
        self._bodies: dict[tuple[Any, ...], Graph] = {}

    def call(self, graph: Graph, outer: Environment, *inputs: Any) -> list[Any]:
        """The outputs of a graph, which may use the values of `outer`."""
        env = {value: outer[value] for value in graph.captures()}
        env.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            self.evaluate(node, env)
        return [read(env, value) for value in graph.outputs]

    def evaluate(self, node: Node, env: Environment) -> None:
        """Run one node, and add its outputs to `env`. A failure is an `Error` that names the node."""
        inputs = [read(env, value) for value in node.inputs]
        operator = lookup(node.domain, node.op, node.opset)
        try:
            with np.errstate(all="ignore"):
                if operator:
                    results = self._apply(operator, node, inputs, env)
                else:
                    results = self.call(self._body(node, inputs), {}, *(x for x in inputs if x is not None))
        except (Error, Untraceable):
            raise
        except MemoryError as error:
            raise LimitError(f"{node} needs more memory than this machine has: {error}") from error
        except IndexError as error:
            raise InputError(f"{node} was given an index out of range: {error}") from error
        except Exception as error:
            given = ", ".join(map(_describe, inputs))
            raise ModelError(f"{node} cannot run on ({given}): {error}") from error
        if any(node.outputs[len(results) :]):
            raise ModelError(f"{node} lists {len(node.outputs)} outputs, but it has only {len(results)}")
        for value, result in zip(node.outputs, results, strict=False):
            if value is not None:
                env[value] = np.asarray(result) if isinstance(result, np.generic) else result

    def _apply(self, operator: Operator, node: Node, inputs: list[Any], env: Environment) -> Sequence[Any]:
        ahead_of_time = self.random is _refuse_random
        keywords = {
            k: Subgraph(v, partial(self.call, v, env), ahead_of_time) if isinstance(v, Graph) else v
            for k, v in node.attrs.items()
        }
        # Opset 1 has this hint about memory on many operators. It changes no result.
        keywords.pop("consumed_inputs", None)
        extras = {"opset": node.opset, "outputs": len(node.outputs), "random": partial(self.random, node)}
        keywords.update({name: extras[name] for name in operator.extras})
        narrow = None
        if operator.widen:
            narrow = next((x.dtype for x in inputs if is_tensor(x) and dtypes.is_float(x.dtype)), None)
            inputs = [wide(x) if is_tensor(x) else x for x in inputs]
        result = operator.function(*inputs, **keywords)
        results = result if isinstance(result, tuple) else (result,)
        if narrow is None or narrow.itemsize >= 4:
            return results
        return [x.astype(narrow) if x is not None and x.dtype == dtypes.FLOAT32 else x for x in results]

    def _body(self, node: Node, inputs: list[Any]) -> Graph:
        if node.body is None:
            raise UnsupportedError(f"{node} is not an operator that onnx_exec knows at opset {node.opset}")
        key = (node, *((x.dtype, x.ndim) if is_tensor(x) else type(x) for x in inputs))
        if key not in self._bodies:
            typed = [
                Value("", x.dtype, (None,) * x.ndim) if is_tensor(x) else None if x is None else Value()
                for x in inputs
            ]
            self._bodies[key] = node.body(typed)
        return self._bodies[key]
