import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from graphs import assert_same, normal, parse, reference
from onnx import helper, numpy_helper

from onnx_exec import InferenceSession, LimitError, ModelError, UnsupportedError
from onnx_exec.converters import limits
from onnx_exec.converters.load import load_model
from onnx_exec.ir.verify import verify
from onnx_exec.kernels.ops.registry import OPERATORS

X = {"x": np.array([-1, 2], np.float32)}


def run(model, feeds=X):
    return InferenceSession(model, "numpy").run(None, feeds)


def body(nodes, **options):
    return parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", **options)


def with_functions(nodes, *functions, opset=18):
    header = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]>'
    model = body(nodes)
    model.opset_import.add(domain="local", version=1)
    model.functions.extend(onnx.parser.parse_function(header + text) for text in functions)
    return model


def test_every_form_of_constant_becomes_a_value():
    model = parse("""g () => (float a, int64[2] b, string[1] c, float[2] d) {
        a = Constant <value_float = 0.5> ()
        b = Constant <value_ints = [1, 2]> ()
        c = Constant <value_strings = ["é"]> ()
        d = Constant <value = float[2] {3, 4}> () }""")
    graph = load_model(model).graph
    assert not graph.nodes
    assert_same([value.const for value in graph.outputs], reference(model, {}))


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializer(indices):
    model = parse("g () => (float[2, 2] w) {}")
    values = numpy_helper.from_array(np.array([5, 6], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])
    model.graph.sparse_initializer.append(sparse)
    assert run(model, {})[0].tolist() == [[0, 5], [6, 0]]
    model.graph.sparse_initializer[0].dims[:] = [1 << 20, 1 << 20]
    with pytest.raises(LimitError, match="'w'"):
        load_model(model)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.complex64])
def test_rare_element_types(dtype):
    weight = np.array([1, 2, 3]).astype(dtype)
    const = load_model(parse("g () => (w) {}", w=weight)).graph.outputs[0].const
    assert (const.dtype, const.tolist()) == (weight.dtype, weight.tolist())


def test_initializer_that_is_an_input_is_a_default_from_ir_version_4():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=np.ones(2, np.float32))
    assert run(model)[0].tolist() == [0, 3]
    assert run(model, {**X, "w": [10, 10]})[0].tolist() == [9, 12]
    model.ir_version = 3
    assert [value.name for value in load_model(model).graph.inputs] == ["x"]


def test_default_domain_may_be_spelled_out():
    model = body("y = Relu(x)")
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    assert run(model)[0].tolist() == [0, 2]


def test_nodes_are_sorted_by_what_their_subgraphs_read_and_the_proto_is_untouched():
    model = body(
        """y = If(c) <then_branch = t () => (float[2] p) { p = Neg(late) },
                      else_branch = e () => (float[2] q) { q = Abs(x) }>
        late = Relu(x)""",
        c=True,
    )
    before = model.SerializeToString()
    assert run(model)[0].tolist() == [0, -2]
    assert model.SerializeToString() == before


def test_long_chain_in_reverse_order():
    model = parse("g (float[2] v0) => (float[2] v5000) {}")
    model.graph.node.extend(helper.make_node("Neg", [f"v{n}"], [f"v{n + 1}"]) for n in reversed(range(5000)))
    graph = load_model(model).graph
    verify(graph)
    assert len(graph.nodes) == 5000


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Neg(y) y = Add(a, x)", "Add node 'y' is part of a cycle"),
        ("y = Add(x, ghost)", "Add node 'y' needs 'ghost'"),
        ("y = Neg(x) y = Abs(x)", "Abs node 'y' defines 'y'"),
        ("x = Constant <value_float = 1.0> () y = Abs(x)", "defines 'x' a second time"),
        ("z = Neg(x)", "output list .* needs 'y'"),
        ("y = Add(x)", "Add node 'y' has 1 inputs, but at opset 18 it takes 2"),
        ('y = Add(x, "")', "Add node 'y' leaves out its input 'B'"),
        ("y, z = Neg(x)", "Neg node 'y' has 2 outputs"),
        ("y = Elu <beta = 1.0> (x)", "Elu node 'y' has an attribute 'beta'.*It takes: alpha"),
        ('y = Elu <alpha = "one"> (x)', "'alpha' of type STRING, but it must be FLOAT"),
        ("y = Cast(x)", "Cast node 'y' lacks the attribute 'to'"),
        ("y = com.microsoft.Gelu <odd = 1> (x)", "Gelu node 'y' has the wrong inputs or attributes"),
        ("y = elsewhere.Neg(x)", "'elsewhere', of which the model imports no opset"),
    ],
)
def test_faults_name_the_node(nodes, message):
    with pytest.raises(ModelError, match=message):
        load_model(body(nodes))


def test_all_unknown_operators_are_listed():
    with pytest.raises(UnsupportedError, match=r"Frob .*Gelu \(opset 18\).*com.microsoft.Nicate"):
        load_model(body("a = Frob(x) b = com.microsoft.Nicate(a) y = Gelu(b)"))


def test_newer_opset_is_refused_only_where_it_is_used():
    with pytest.raises(UnsupportedError, match="opset 999 of ai.onnx"):
        load_model(body("y = Relu(x)", opset=999))
    model = body("y = Relu(x)")
    model.opset_import[2].version = 999
    assert run(model)[0].tolist() == [0, 2]


def test_functions_with_references_defaults_and_left_out_inputs():
    model = with_functions(
        "a = local.Outer <k = 0.5> (x) b = local.Outer(x) y = Add(a, b)",
        "Outer <k> (v) => (w) { w = local.Inner <slope: float = @k> (v) }",
        """Inner <slope: float = 0.25> (v, low) => (w) {
            t = LeakyRelu <alpha: float = @slope> (v)
            w = Clip(t, low) }""",
    )
    assert run(model)[0].tolist() == [-0.75, 4]


def test_function_overloads():
    model = with_functions("y = local.F(x)", "F (v) => (w) { w = Neg(v) }", "F (v) => (w) { w = Abs(v) }")
    model.functions[0].overload = model.graph.node[0].overload = "negated"
    assert run(model)[0].tolist() == [1, -2]


def test_function_keeps_its_own_opset():
    model = with_functions("y = local.F(x)", "F (v) => (w) { w = Clip <max = 1.0> (v) }", opset=10)
    assert run(model)[0].tolist() == [-1, 1]


def test_recursion_is_refused():
    functions = "F (v) => (w) { w = local.G(v) }", "G (v) => (w) { w = local.F(v) }"
    with pytest.raises(ModelError, match="F -> G -> F"):
        load_model(with_functions("y = local.F(x)", *functions))


@pytest.mark.parametrize(
    ("depth", "calls", "message"),
    [(2000, "w = local.F{0}(v)", "nested"), (25, "t = local.F{0}(v) w = local.F{0}(t)", "expand to more")],
)
def test_functions_past_the_limits(depth, calls, message):
    chain = [f"F{n} (v) => (w) {{ {calls.format(n + 1)} }}" for n in range(depth)]
    with pytest.raises(LimitError, match=message):
        load_model(with_functions("y = local.F0(x)", *chain, f"F{depth} (v) => (w) {{ w = Neg(v) }}"))


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 100])
def test_subgraphs_past_the_limit(depth):
    model = body("", c=True)
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "branch"
    with pytest.raises(LimitError, match="nested"):
        load_model(model.SerializeToString())


@pytest.mark.parametrize(
    ("nodes", "op"),
    [("y = Selu <gamma = 2.0> (x)", "Selu"), ('y = Clip(x, "", top)', "Clip")],
    ids=["with defaults", "dependent on context"],
)
def test_operator_without_code_runs_by_its_standard_body(nodes, op, monkeypatch):
    monkeypatch.delitem(OPERATORS, ("", op))
    model = body(nodes, top=np.float32(1))
    assert load_model(model).graph.nodes[0].body
    assert_same(run(model), reference(model, X))


def test_weights_do_not_share_the_protos_memory():
    model = body("y = Add(x, w)", w=normal(2))
    session = InferenceSession(model, "numpy")
    want = session.run(None, X)
    model.graph.initializer[0].raw_data = bytes(8)
    assert_same(session.run(None, X), want)
