"""Sessions under threads, in other processes, over long use, and when interrupted."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from graphs import assert_same, normal, parse, reference

import onnx_exec
from onnx_exec.runtime.locks import Lock

WIDTH = 512
WEIGHTS = normal(WIDTH, WIDTH, scale=0.05)
DENSE = parse(
    f"g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{ a = MatMul(x, w)  y = Softmax(a) }}", w=WEIGHTS
)
REPEATED = parse(
    f"""g (int64 turns, float[{WIDTH},{WIDTH}] x) => (float[{WIDTH},{WIDTH}] y) {{
        y = Loop(turns, "", x) <body = b (int64 i, bool go, float[?,?] last) => (bool on, float[?,?] next) {{
            on = Identity(go)
            product = MatMul(last, w)
            next = Tanh(product)
        }}>
    }}""",
    w=WEIGHTS,
)
FEEDS = [{"x": normal(rows, WIDTH)} for rows in (2, 3, 5, 8, 13, 21, 34)]
MEGABYTE = 2**20

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and timer signals")


def small_and_full(small, full):
    return [small, pytest.param(full, marks=pytest.mark.slow)]


def open_session(model, device):
    return onnx_exec.InferenceSession(model, device, small_work_on_host=False)


def start_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0
    return output


def resident_bytes():
    gc.collect()
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("calls", small_and_full(25, 500))
def test_eight_threads_agree_with_one_and_share_the_weights(device, calls):
    alone = open_session(DENSE, device)
    want = [alone.run(None, feeds)[0] for feeds in FEEDS]
    assert_same(want, [reference(DENSE, feeds)[0] for feeds in FEEDS])
    shared, start = open_session(DENSE, device), threading.Barrier(8)

    def work(seed):
        choices = np.random.default_rng(seed).integers(len(FEEDS), size=calls)
        start.wait()
        return [(choice, shared.run(None, FEEDS[choice])[0]) for choice in choices]

    with ThreadPoolExecutor(8) as pool:
        results = [pair for pairs in pool.map(work, range(8)) for pair in pairs]
    # Checked only now, so that an output which a later call overwrote shows too.
    assert_same([y for _, y in results], [want[choice] for choice, _ in results], rtol=1e-5, atol=1e-8)
    if device.kind != "numpy":
        assert {step.engine for step in shared.profile(FEEDS[0])} == {"opencl"}
        assert WEIGHTS.nbytes <= shared.device_bytes < 2 * WEIGHTS.nbytes


def test_an_error_stays_with_the_thread_that_caused_it(device):
    model = parse("g (int64[64] i) => (float[64,512] y) { y = Gather(w, i) }", w=WEIGHTS)
    session = open_session(model, device)

    def is_refused(index):
        try:
            (y,) = session.run(None, {"i": np.full(64, index)})
        except onnx_exec.Error:
            return True
        np.testing.assert_array_equal(y[-1], WEIGHTS[index])
        return False

    indices = [WIDTH if call % 3 == 0 else call for call in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(is_refused, indices)) == [index == WIDTH for index in indices]


def test_other_threads_run_while_a_session_waits(device):
    session, feeds = open_session(DENSE, device), {"x": normal(16384, WIDTH)}
    session.run(None, feeds)
    interval, turns = sys.getswitchinterval(), 0
    # Python now never takes the GIL from the running thread, so we get it only when it is given up.
    sys.setswitchinterval(1000)
    try:
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(session.run, None, feeds)
            while not running.done():
                turns += 1
                time.sleep(0)
    finally:
        sys.setswitchinterval(interval)
    assert turns > 50


@pytest.fixture
def ctrl_c_after():
    """A function that arranges a KeyboardInterrupt after some seconds."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield partial(signal.setitimer, signal.ITIMER_REAL)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@posix_only
def test_ctrl_c_ends_a_run_that_would_last_for_ever(device, ctrl_c_after):
    session, feeds = open_session(REPEATED, device), {"turns": np.array(2), "x": normal(WIDTH, WIDTH)}
    want = session.run(None, feeds)
    for seconds in (0.01, 0.023, 0.1):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c_after(seconds)
            session.run(None, {**feeds, "turns": np.array(2**60)})
        assert_same(session.run(None, feeds), want)


@posix_only
def test_ctrl_c_leaves_no_lock_held(ctrl_c_after):
    lock = Lock()

    def hold():
        with lock:
            pass

    for microseconds in range(10, 510):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c_after(microseconds * 1e-6)
            for _ in range(10**7):
                hold()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lock.acquire, blocking=False).result()


@posix_only
def test_no_kernel_outlives_ctrl_c_at_any_moment(device, ctrl_c_after):
    session, feeds = open_session(DENSE, device), {"x": normal(100, WIDTH)}
    want = session.run(None, feeds)
    for microseconds in range(10, 310, 5):
        try:
            ctrl_c_after(microseconds * 1e-6)
            # Python drops an interrupt that strikes in a finaliser, so this must end by itself.
            for _ in range(1000):
                session.run(None, feeds)
        except KeyboardInterrupt:
            pass
        # These take the memory of the abandoned output, which a stray kernel would write to.
        bystanders = [np.zeros_like(want[0]) for _ in range(2)]
        assert_same(session.run(None, feeds), want, rtol=0, atol=0)
        assert not np.any(bystanders)


@pytest.mark.parametrize("calls", small_and_full(500, 10_000))
def test_many_calls_leave_memory_flat(device, calls):
    session = open_session(DENSE, device)

    def run(count):
        for call in range(count):
            session.run(None, FEEDS[call % len(FEEDS)])
        return resident_bytes(), session.device_bytes

    (host_before, device_before), (host_after, device_after) = run(100), run(calls)
    assert device_after == device_before
    assert host_after - host_before < 2 * MEGABYTE


@pytest.mark.parametrize("sessions", small_and_full(20, 200))
def test_dropped_sessions_leave_memory_flat(device, sessions):
    def make_and_drop(count):
        for _ in range(count):
            open_session(DENSE, device).run(None, FEEDS[0])
        return resident_bytes()

    # Each session has a megabyte of weights. A CPU driver's buffers are resident memory too.
    before = make_and_drop(10)
    assert make_and_drop(sessions) - before < 10 * MEGABYTE


def test_a_dropped_session_frees_its_weights_without_the_collector(device):
    open_session(DENSE, device).run(None, FEEDS[0])
    gc.disable()
    tracemalloc.start()
    try:
        open_session(DENSE, device).run(None, FEEDS[0])
        assert tracemalloc.get_traced_memory()[0] < WEIGHTS.nbytes / 2
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.fixture
def pickled(device, tmp_path):
    """A file with a session that has run, a feed, and its result."""
    session = open_session(DENSE, device)
    path = tmp_path / "session.pickle"
    path.write_bytes(pickle.dumps((session, FEEDS[0], session.run(None, FEEDS[0]))))
    return path


LOAD = """
import os, pickle, signal, sys
import numpy as np
import onnx_exec

def load_and_run():
    global session, feeds, want
    with open(sys.argv[1], "rb") as file:
        session, feeds, want = pickle.load(file)
    run()

def run():
    np.testing.assert_allclose(session.run(None, feeds), want, rtol=1e-5)
    print("right on", session.device.id, flush=True)

def in_fork(work):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        signal.alarm(60)  # A child that hangs dies, and fails the test.
        try:
            work()
        except onnx_exec.Error as error:
            print("refused:", " ".join(str(error).split()), flush=True)
        sys.exit()
"""


def test_processes_take_a_pickled_session_and_share_one_kernel_cache(device, pickled, tmp_path):
    assert pickled.stat().st_size < 1.1 * WEIGHTS.nbytes
    cache = str(tmp_path / "cache")
    workers = [start_python(LOAD + "load_and_run()", pickled, ONNX_EXEC_CACHE_DIR=cache) for _ in range(2)]
    assert [output_of(worker) for worker in workers] == [f"right on {device.id}\n"] * 2


@posix_only
def test_a_fork_works_before_the_driver_starts_and_is_refused_after(device, pickled):
    steps = "in_fork(load_and_run); load_and_run(); in_fork(run); in_fork(load_and_run); run()"
    early, parent, *late, parent_again = output_of(start_python(LOAD + steps, pickled)).splitlines()
    right = f"right on {device.id}"
    assert early == parent == parent_again == right
    if device.kind == "numpy":
        assert late == [right] * 2
    else:
        assert [line.startswith("refused:") and "spawn" in line for line in late] == [True] * 2


def test_the_process_exits_cleanly_with_dispatched_work_under_way(device, pickled):
    steps = "load_and_run(); session.dispatch({'x': np.tile(feeds['x'], (16384, 1))})"
    assert output_of(start_python(LOAD + steps, pickled)) == f"right on {device.id}\n"


def test_importing_starts_no_driver():
    script = "import sys, onnx_exec, onnx_exec.provider; print('pyopencl' in sys.modules)"
    assert output_of(start_python(script)) == "False\n"
