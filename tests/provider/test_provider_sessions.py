"""Running, failing and exiting through onnxruntime."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from graphs import assert_same, normal, parse, reference
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import onnx_exec
from onnx_exec import provider

DENSE = parse(
    "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(64, 64, scale=0.1)
)


def test_one_session_takes_any_size(through_onnxruntime, device):
    session, (group,) = through_onnxruntime(DENSE, device=device.id)
    for rows in (300, 500, 0, 1):
        feeds = {"x": normal(rows, 64)}
        assert_same(session.run(None, feeds), reference(DENSE, feeds))
    assert (group.calls, group.session.device.id) == (4, device.id)
    engines = {step.engine for step in group.session.profile({"x": normal(300, 64)})}
    assert engines == {"numpy" if device.kind == "numpy" else "opencl"}


@pytest.mark.parametrize("precision", ["fp16", None])
def test_precision_is_an_option(through_onnxruntime, precision):
    session, (group,) = through_onnxruntime(DENSE, precision=precision)
    feeds = {"x": normal(4, 64)}
    assert group.session.options.precision == precision
    assert_same(session.run(None, feeds), group.session.run(None, feeds), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float16", np.float16), ("double", np.float64), ("uint8", np.uint8), ("bool", np.bool_)],
)
def test_element_types_and_scalars(through_onnxruntime, name, dtype):
    model = parse(
        f"g ({name}[2,3] x, {name} s) => ({name}[3,2] y, {name} t) {{ y=Transpose(x) t=Identity(s) }}"
    )
    session, (group,) = through_onnxruntime(model)
    x, scalar = np.arange(6).reshape(2, 3).astype(dtype), np.array(1, dtype)
    assert_same(session.run(None, {"x": x, "s": scalar}), [x.T, scalar])
    assert group.calls == 1


def test_inputs_are_read_only_views_of_the_callers_memory(through_onnxruntime, monkeypatch):
    session, (group,) = through_onnxruntime(DENSE)
    x, seen, run = normal(4, 64), [], group.session.run_unchecked

    def watch(inputs):
        seen.extend((np.shares_memory(view, x), view.flags.writeable) for view in inputs)
        return run(inputs)

    monkeypatch.setattr(group.session, "run_unchecked", watch)
    session.run(None, {"x": x})
    assert seen == [(True, False)]


def test_threads(through_onnxruntime):
    session, _ = through_onnxruntime(DENSE)
    feeds = [{"x": normal(1 + index % 7, 64, seed=index)} for index in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, result in zip(feeds, results):
        assert_same(result, session.run(None, feed), rtol=0, atol=0)


def test_io_binding_writes_into_the_callers_array(through_onnxruntime):
    session, _ = through_onnxruntime(DENSE)
    x, y = normal(4, 64), np.zeros((4, 64), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert_same([y], reference(DENSE, {"x": x}))


def test_our_error_is_onnxruntimes_and_the_session_lives_on(through_onnxruntime):
    model = parse("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=np.float32([5, 6]))
    session, (group,) = through_onnxruntime(model)
    with pytest.raises(InvalidArgument, match="onnx_exec: InputError: .*out of range"):
        session.run(None, {"i": np.array([2])})
    assert session.run(None, {"i": np.array([1])})[0] == 6
    assert group.calls == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "abacus"}, "abacus"), ({"precision": "fp4"}, "fp4"), ({"devise": "gpu"}, "devise")],
)
def test_a_wrong_option_is_refused_rather_than_replaced(through_onnxruntime, options, message):
    with pytest.raises((Fail, InvalidArgument), match=f"onnx_exec: .*{message}"):
        through_onnxruntime(DENSE, **options)


def test_dropping_a_session_releases_its_groups(through_onnxruntime):
    session, (group,) = through_onnxruntime(DENSE)
    del session
    assert group not in provider.groups()


def test_other_systems_are_told_what_to_use(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(onnx_exec.Error, match="only on 64-bit little-endian Linux.*InferenceSession"):
        provider.register()


@pytest.mark.usefixtures("through_onnxruntime")
def test_an_old_or_missing_onnxruntime_is_named(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.9.0")
    with pytest.raises(onnx_exec.Error, match="this is 1.9.0.*pip install"):
        provider.register()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(onnx_exec.Error, match="not installed.*pip install"):
        provider.register()


INTERRUPT_AND_EXIT = """
import signal, sys
import numpy as np, onnxruntime
from onnx_exec import provider

provider.register()
providers = [(provider.NAME, {"device": "numpy"})]
sessions = [onnxruntime.InferenceSession(sys.stdin.buffer.read(), providers=providers)]
sessions.append(sessions)  # Only the last collection of garbage frees this.
feeds = {"x": np.ones((2, 64), np.float32)}

# Ctrl-C at a hundred arbitrary moments, some of them between onnxruntime's call and our first line.
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-5)
        while True:
            sessions[0].run(None, feeds)
    except BaseException as error:
        assert "KeyboardInterrupt" in repr(error), error
print(sessions[0].run(None, feeds)[0].shape)
"""


@pytest.mark.usefixtures("through_onnxruntime")
def test_the_process_survives_interrupts_and_exits_cleanly_with_a_session_alive():
    command = [sys.executable, "-c", INTERRUPT_AND_EXIT]
    done = subprocess.run(command, input=DENSE.SerializeToString(), capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"(2, 64)\n"), done.stderr
    assert b"Exception ignored" not in done.stderr
