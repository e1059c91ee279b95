"""Runs a graph exactly as it is written, with no passes, so that a conversion has something to answer to."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_exec.feeds import Feeds
from onnx_exec.interpreter.walk import Environment, Interpreter, read
from onnx_exec.ir import dtypes
from onnx_exec.ir.cleanup import RANDOM_OPERATORS
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.names import UniqueNames
from onnx_exec.runtime.discovery import select

# Other inputs than the samples will give somewhat larger values.
LARGEST_SAFE_HALF = float(np.finfo(np.float16).max) / 2


def name_random_nodes(graph: Graph) -> None:
    """A trial's draws follow the nodes' names, which conversion keeps if they are unique."""
    unique = UniqueNames()
    for node in graph.all_nodes():
        if node.name or node.op in RANDOM_OPERATORS:
            node.name = unique(node.name or node.op)


class Trial(Interpreter):
    """With `watch`, it gathers in `overflowing` the float32 values that come near the limit of float16."""

    def __init__(self, graph: Graph, watch: bool = False) -> None:
        super().__init__(self._draws)
        self.overflowing: set[Value] = set()
        self._graph, self._watch = graph, watch
        self._generators: dict[str, np.random.Generator] = {}

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        graph = self._graph
        self._generators.clear()
        env = Feeds(graph, select("numpy")).environment(feeds)
        last_reads = {value: node for node in graph.nodes for value in node.reads()}
        for node in graph.nodes:
            self.evaluate(node, env)
            for value in node.reads():
                if last_reads[value] is node and value not in graph.outputs:
                    env.pop(value, None)
        return [read(env, value) for value in graph.outputs]

    def evaluate(self, node: Node, env: Environment) -> None:
        super().evaluate(node, env)
        # A subgraph's inputs are written by no node, so what a node reads is looked at too.
        for value in filter(None, (*node.inputs, *node.outputs) if self._watch else ()):
            x = env.get(value)
            if isinstance(x, np.ndarray) and x.dtype == dtypes.FLOAT32 and (abs(x) > LARGEST_SAFE_HALF).any():
                self.overflowing.add(value)

    def _draws(self, node: Node, seed: float | None) -> np.random.Generator:
        return self._generators.setdefault(node.name, np.random.default_rng(zlib.crc32(node.name.encode())))
