import numpy as np
import pytest
from graphs import parse

from onnx_exec import ModelError
from onnx_exec.converters.load import load_model
from onnx_exec.ir.printer import format_graph
from onnx_exec.ir.verify import verify


@pytest.fixture
def graph():
    text = """g (float[n] x, bool c) => (float[n] y) {
        a = Clip(x, "", top)
        y = If(c) <then_branch = t () => (float[n] p) { p = Elu <alpha = 2.0> (a) },
                   else_branch = e () => (float[n] p) { p = Neg(a) }> }"""
    return load_model(parse(text, top=np.float32(6))).graph


def test_listing(graph):
    assert format_graph(graph).splitlines() == [
        "g(x: float32[n], c: bool[]):",
        "  a = Clip(x, _, top<float32[] 6.0>)",
        "  y = If(c)",
        "    then_branch = t():",
        "      p: float32[n] = Elu(a, alpha=2.0)",
        "      return p",
        "    else_branch = e():",
        "      p_1: float32[n] = Neg(a)",
        "      return p_1",
        "  return y",
    ]


def test_use_before_definition(graph):
    verify(graph)
    graph.nodes.reverse()
    with pytest.raises(ModelError, match="Elu node 'p' uses 'a'"):
        verify(graph)


def test_second_definition(graph):
    graph.nodes.append(graph.nodes[0])
    with pytest.raises(ModelError, match="Clip node 'a' defines 'a'"):
        verify(graph)


def test_value_that_escapes_its_subgraph(graph):
    graph.outputs = graph.nodes[1].subgraphs()[0].outputs
    with pytest.raises(ModelError, match="uses 'p'"):
        verify(graph)
