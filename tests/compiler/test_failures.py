"""What a session says when a run goes wrong, and that it goes on working."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from graphs import check, normal, parse
from targets import variant_of

import onnx_exec
from onnx_exec.errors import BuildError, DeviceError, InputError, LimitError, NumericError
from onnx_exec.kernels.opencl import functions

X = normal(5, 3)


@pytest.fixture(params=["numpy", "own", "width16_on_buffers"])
def engine(request):
    return "numpy" if request.param == "numpy" else variant_of(request.getfixturevalue("cpu"), request.param)


def open_session(text, device, weights=None, **options):
    return onnx_exec.InferenceSession(
        parse(text, **weights or {}), device, small_work_on_host=False, **options
    )


@pytest.mark.parametrize(
    "nodes", ["y = Gather(x, at)", "a = Neg(x)  b = Unsqueeze(at, one)  y = ScatterND(a, b, rows)"]
)
def test_an_index_out_of_range(engine, nodes):
    weights = {"one": [1], "rows": normal(2, 3)}
    session = open_session(f"g (float[5,3] x, int64[2] at) => (float[?,3] y) {{ {nodes} }}", engine, weights)
    good = {"x": X, "at": [4, -5]}
    (want,) = session.run(None, good)
    ways = [
        lambda feeds: session.run(None, feeds),
        lambda feeds: session.profile(feeds),
        lambda feeds: session.dispatch(feeds)[0].numpy(),
        lambda feeds: (session.dispatch(feeds), session.dispatch(good), session.device.synchronize()),
    ]
    for way in ways:
        for bad in 5, -6, 2**32, -(2**63):
            with pytest.raises(InputError, match="out of range"):
                way({"x": X, "at": [0, bad]})
            np.testing.assert_array_equal(session.dispatch(good)[0].numpy(), want)


@pytest.mark.parametrize(
    "nodes", ["a = Neg(x)  y = Gather(a, at)", "a = Expand(x, shape)  y = Gather(a, at)"]
)
def test_an_index_is_checked_even_where_any_row_would_do(engine, nodes):
    session = open_session(f"g (float[1,3] x, int64[N] at) => (y) {{ {nodes} }}", engine, {"shape": [4, 3]})
    np.testing.assert_array_equal(abs(session.run(None, {"x": X[:1], "at": [0, -1]})[0]), abs(X[[0, 0]]))
    with pytest.raises(InputError, match="out of range"):
        session.run(None, {"x": X[:1], "at": [0, 4]})


def test_an_empty_axis_has_no_greatest_element(engine):
    with pytest.raises(onnx_exec.Error, match="ArgMax.*empty"):
        open_session("g (float[N,3] x) => (y) { y = ArgMax(x) }", engine).run(None, {"x": X[:0]})


def test_check_finite_names_the_first_step(engine):
    text = "g (float[5,3] x) => (float[?,?] y) { a = MatMul(x, w)  b = Sqrt(a)  y = MatMul(b, w) }"
    weights = {"w": abs(normal(3, 3))}
    session = open_session(text, engine, weights, check_finite=True)
    with pytest.raises(NumericError, match="Sqrt"):
        session.run(None, {"x": -abs(X)})
    assert np.isfinite(session.run(None, {"x": abs(X)})).all()
    assert np.isnan(open_session(text, engine, weights).run(None, {"x": -abs(X)})).all()


@pytest.mark.parametrize("result", ["Neg(wide)", "ReduceSum(wide)"], ids=["stored", "never_stored"])
@pytest.mark.parametrize("before", [(), (2, 3)], ids=["fixed", "symbolic"])
def test_more_elements_than_kernels_index_are_refused_before_allocating(cpu, result, before):
    session = open_session(
        f"g (float[1] x, int64[2] shape) => (float[?,?] y) {{ wide = Expand(x, shape)  y = {result} }}", cpu
    )
    for side in before:
        session.run(None, {"x": [1.0], "shape": [side, side]})
    tracemalloc.start()
    with pytest.raises(LimitError, match="4,294,967,296 elements"):
        session.run(None, {"x": [1.0], "shape": [2**16, 2**16]})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24
    assert abs(session.run(None, {"x": [1.0], "shape": [4, 4]})[0].sum()) == 16


@pytest.mark.parametrize("nodes", ["y = Expand(x, shape)", "y = ConstantOfShape(shape)"])
def test_a_result_that_no_machine_holds(engine, nodes):
    session = open_session(
        f"g (float[1] x) => (float[?,?] y) {{ {nodes} }}", engine, {"shape": [2**29, 2**29]}
    )
    for call in (lambda feeds: session.run(None, feeds)), session.dispatch:
        with pytest.raises(LimitError):
            call({"x": [1.0]})


def test_a_kernel_that_does_not_build(cpu, monkeypatch):
    session = open_session("g (float[5,3] x) => (float[5,3] y) { y = Cos(x) }", cpu)
    with monkeypatch.context() as patch:
        patch.setitem(functions._FLOAT, "cos", "no_such_name")
        with pytest.raises(BuildError) as caught:
            session.run(None, {"x": X})
    message = str(caught.value)
    assert cpu.name in message and "Cos" in message and "no_such_name" in message
    assert "no_such_name" in Path(re.search(r"source is in (.*\.cl)", message)[1]).read_text()
    np.testing.assert_allclose(session.run(None, {"x": X})[0], np.cos(X), 1e-5)


def test_names_from_the_model_stay_out_of_the_source(cpu):
    model = parse("g (float[secret_size] secret_in) => (float[?] secret_out) { secret_out = Abs(secret_in) }")
    model.graph.node[0].name = "secret_node */\n#error"
    session = onnx_exec.InferenceSession(model, cpu, small_work_on_host=False)
    for length in 3, 4:
        assert "secret" not in session.profile({"secret_in": normal(length)})[0].source


def test_a_failed_launch_names_the_device_and_leaves_the_session_usable(cpu, monkeypatch):
    model, feeds = parse("g (float[99] x) => (y) { y = Neg(x) }"), {"x": normal(99)}
    session, launch = check(model, feeds, cpu), cl.enqueue_nd_range_kernel
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match=r"failed while running.*INVALID"):
        patch.setattr(
            cl, "enqueue_nd_range_kernel", lambda queue, kernel, *_: launch(queue, kernel, (3,), (2,))
        )
        session.run(None, feeds)
    np.testing.assert_array_equal(session.run(None, feeds)[0], -feeds["x"])
