import numpy as np
import onnx
import pytest
from graphs import assert_same, normal, parse, reference

from onnx_exec import ConversionError
from onnx_exec.converters.load import load_model
from onnx_exec.converters.onnx_export import export_model
from onnx_exec.ir.graph import Value


def exported(model):
    proto = export_model(model)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def test_subgraphs_survive_when_every_inner_name_clashes():
    original = parse(
        """g (float[400] x, int64 n) => (float[400] y, float[?, 400] all) {
            a = Neg(x)
            y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[400] v) =>
                                              (bool on, float[400] next, float[400] seen) {
                on = Identity(go)  t = Mul(v, w)  u = Add(t, one)  next = Add(u, a)  seen = Identity(next) }>
        }""",
        w=normal(400),
        one=np.float32(1),
    )
    model = load_model(original)
    for graph in model.graph.walk():
        for value in graph.producers():
            value.name = "x"
    body = model.graph.nodes[1].attrs["body"]
    body.outputs = [body.inputs[1], body.outputs[1], body.outputs[1]]
    feeds = {"x": normal(400, seed=1), "n": np.array(3)}
    assert_same(reference(exported(model), feeds), reference(original, feeds))


def test_outputs_keep_their_names_whatever_they_became():
    model = load_model(
        parse("""g (float[2] x) => (float[2] a, float[2] b, float[2] c, float[2] d) {
            a = Neg(x)  b = Neg(x)  c = Neg(x)  d = Neg(x) }""")
    )
    graph = model.graph
    graph.nodes = graph.nodes[3:]
    graph.outputs = [graph.inputs[0], Value.constant(np.zeros(2, np.float32), "d"), *graph.outputs[3:] * 2]
    proto = exported(model)
    assert [output.name for output in proto.graph.output] == list("abcd")
    assert np.array(reference(proto, {"x": np.ones(2, np.float32)}))[:, 0].tolist() == [1, 0, -1, -1]


def test_attribute_types_come_from_the_schema():
    model = load_model(parse("g (float[2] x) => (float[1] y) { a = Elu(x) y = ReduceMax(a) }", opset=13))
    model.graph.nodes[0].attrs["alpha"], model.graph.nodes[1].attrs["axes"] = 2, []
    kinds = [node.attribute[0].type for node in exported(model).graph.node]
    assert kinds == [onnx.AttributeProto.FLOAT, onnx.AttributeProto.INTS]


def test_metadata_defaults_and_declared_types_survive():
    original = parse(
        "g (seq(float[n, ?]) s, map(int64, float) m, float w) => (float y) { y = Neg(w) }", w=np.float32(2)
    )
    original.doc_string, original.model_version = "About", 7
    onnx.helper.set_model_props(original, {"licence": "CC0"})
    proto = exported(load_model(original))
    for field in ("doc_string", "model_version", "metadata_props"):
        assert getattr(proto, field) == getattr(original, field)
    assert (proto.graph.input, proto.graph.initializer) == (original.graph.input, original.graph.initializer)


def test_node_that_means_something_else_at_the_models_opset_is_refused():
    model = load_model(parse("g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax(x) }"))
    model.graph.nodes[0].opset = 11
    with pytest.raises(ConversionError, match="Softmax node 'y' is written for opset 11"):
        export_model(model)
