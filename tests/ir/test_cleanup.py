import numpy as np
from graphs import normal, parse

from onnx_exec.converters.load import load_model
from onnx_exec.ir.cleanup import merge_duplicates, remove_dead
from onnx_exec.ir.sizes import Guards, Symbol
from onnx_exec.ir.tensor import Tensor, to_graph
from onnx_exec.ir.verify import verify


def merged(text, **weights):
    graph = load_model(parse(text, **weights)).graph
    merge_duplicates(graph)
    remove_dead(graph)
    verify(graph)
    return [node.op for inner in graph.walk() for node in inner.nodes]


def test_equal_nodes_on_equal_small_constants_merge():
    text = "g (float[2] x) => (float[2] y) { a = Add(x, c) b = Add(x, d) dead = Neg(x) y = Mul(a, b) }"
    assert merged(text, c=normal(2), d=normal(2)) == ["Add", "Mul"]


def test_signed_zeros_attributes_and_random_draws_stay_apart():
    text = """g (float[2] x) => (float[2] y) {
        a = Div(x, zero)  b = Div(x, minus_zero)
        c = Elu<alpha = 1.0>(x)  d = Elu<alpha = 2.0>(x)
        e = RandomNormalLike(x)  f = RandomNormalLike(x)
        y = Sum(a, b, c, d, e, f) }"""
    assert len(merged(text, zero=np.float32(0), minus_zero=np.float32(-0.0))) == 7


def test_a_branch_reuses_outer_nodes_but_not_the_other_branch():
    text = """g (float[2] x, bool c) => (float[2] y, float[2] n) {
        n = Neg(x)
        y = If(c) <then_branch = t () => (float[2] a) { m = Neg(x) a = Abs(m) },
                   else_branch = e () => (float[2] b) { k = Neg(x) b = Abs(k) }> }"""
    assert merged(text) == ["Abs", "Abs", "Neg", "If"]


def test_primitives_differ_by_output_type_and_record_no_guard():
    guards = Guards()
    n = Symbol("n", 2, hint=4, guards=guards).size
    x = Tensor("input", [], np.dtype(np.float32), (n, 4))
    results = [x.reshape(4, n), x.reshape(4, n), x.reshape(2 * n, 2), x.astype(np.int32), x.astype(np.int8)]
    graph, assumed = to_graph([x], results), dict(guards.assumed)
    merge_duplicates(graph)
    assert len(graph.nodes) == 4
    assert graph.outputs[0] is graph.outputs[1]
    assert guards.assumed == assumed
