import numpy as np
import pytest
from graphs import normal, parse
from targets import variant_of

import onnx_exec
from onnx_exec.errors import InputError

DOUBLE = parse("g (float[N] x) => (float[N] y) { y = Add(x, x) }")
X = normal(100)


@pytest.fixture(params=["own", "width16_on_buffers"])
def session(request, device):
    if request.param != "own":
        if device.kind != "cpu":
            pytest.skip("only a CPU driver has two kinds of memory")
        device = variant_of(device, request.param)
    return onnx_exec.InferenceSession(DOUBLE, device)


def test_a_chain_across_sessions(session):
    other, y = onnx_exec.InferenceSession(DOUBLE, session.device), session.device.tensor(X)
    for each in [session, other] * 10:
        (y,) = each.dispatch({"x": y})
    np.testing.assert_array_equal(y.numpy(), X * 2**20)


def test_a_write_takes_its_turn_after_dispatched_work(session):
    x, results = session.device.tensor(X), []
    for n in range(20):
        x.write(X + n)
        results += session.dispatch({"x": x})
    np.testing.assert_array_equal([y.numpy() for y in results], [2 * (X + n) for n in range(20)])


def test_an_array_may_change_as_soon_as_dispatch_returns(session):
    x = X.copy()
    (y,) = session.dispatch({"x": x})
    x[:] = 0
    np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_release_waits_for_the_work_and_then_refuses_use(session):
    x = session.device.tensor(X)
    (y,) = session.dispatch({"x": x})
    x.release()
    np.testing.assert_array_equal(y.numpy(), 2 * X)
    for use in x.numpy, lambda: x.write(X), lambda: session.run(None, {"x": x}):
        with pytest.raises(InputError, match="released"):
            use()


@pytest.mark.parametrize(
    "array", [np.float32(3), X[:0], X[::-3], X.astype(">f4"), X.reshape(4, 25).T, X > 0, X.astype(np.float16)]
)
def test_round_trip(session, array):
    back = session.device.tensor(array).numpy()
    assert back.shape == array.shape
    np.testing.assert_array_equal(back, array)


@pytest.mark.parametrize("array", [X[:5], X.astype(np.float64)])
def test_a_write_that_does_not_fit_changes_nothing(session, array):
    x = session.device.tensor(X)
    with pytest.raises(InputError, match="cannot take"):
        x.write(array)
    np.testing.assert_array_equal(x.numpy(), X)


def test_a_tensor_of_another_device_is_refused(opencl):
    with pytest.raises(InputError, match="numpy"):
        onnx_exec.InferenceSession(DOUBLE, opencl).dispatch({"x": onnx_exec.devices()[-1].tensor(X)})
