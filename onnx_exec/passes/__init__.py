"""Rewrites of a graph of ONNX operators, shared by the runtime and the converter."""

from onnx_exec.ir.graph import Graph


def prepare(graph: Graph, precision: str | None = None) -> None:
    """What a session does to a graph before it runs it."""
