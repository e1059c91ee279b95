"""Operators that run other subgraphs."""

import numpy as np

from onnx_exec.converters.builder import Builder
from onnx_exec.converters.tflite.operation import Operation, translates
from onnx_exec.ir.graph import Graph, Value


def _arguments(op: Operation) -> list[Value]:
    if any(tensor in op.imaginary for tensor in op.inputs):
        raise op.unsupported("complex numbers")
    return op.all_stored()


@translates("STABLEHLO_COMPOSITE", moves=True)
def composite(build: Builder, op: Operation) -> list[Value]:
    return op.call(op.option("DecompositionSubgraphIndex"), _arguments(op))


@translates("IF", moves=True)
def branch(build: Builder, op: Operation) -> list[Value]:
    condition, *arguments = _arguments(op)

    def arm(name: str) -> Graph:
        return build.subgraph([], lambda: op.call(op.option(name + "SubgraphIndex"), arguments))

    return build.node("If", [condition], len(op.outputs), then_branch=arm("Then"), else_branch=arm("Else"))


@translates("WHILE", moves=True)
def loop(build: Builder, op: Operation) -> list[Value]:
    """ONNX's Loop takes its condition from the body, so the test appears there and before the loop."""

    def test(state: list[Value]) -> Value:
        return build.reshape(op.call(op.option("CondSubgraphIndex"), state)[0], [])

    def step(_count: Value, _going: Value, *state: Value) -> list[Value]:
        following = op.call(op.option("BodySubgraphIndex"), [*state])
        return [test(following), *following]

    inputs = [Value("", np.dtype(np.int64), ()), Value("", np.dtype(bool), ())]
    body = build.subgraph(inputs + [Value(dtype=tensor.dtype) for tensor in op.outputs], step)
    state = _arguments(op)
    return build.node("Loop", [None, test(state), *state], len(state), body=body)
