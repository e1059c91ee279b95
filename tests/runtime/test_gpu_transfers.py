"""Arrays on their way to and from a GPU: on a CPU driver that acts as one, and on any real GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from gpu_cases import TARGETS
from graphs import assert_same, normal, parse, reference

import onnx_exec
from onnx_exec.runtime import halved_plan, nvidia, pinned, transfers
from onnx_exec.runtime.opencl import OpenCLDevice


class EmulatedDriver(nvidia.Driver):
    """A CPU driver works in place on the memory that it is given."""

    def buffer(self, flags, own_flags, nbytes, address=None):
        if own_flags == nvidia.ON_HOST:
            return cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        return cl.Buffer(self._queue.context, flags, hostbuf=(ctypes.c_char * nbytes).from_address(address))


@pytest.fixture(params=["portable", "extended", "real"])
def gpu(request, monkeypatch):
    if request.param == "real":
        gpus = [device for device in onnx_exec.devices() if device.kind == "gpu"]
        return gpus[0] if gpus else pytest.skip("needs a GPU")
    if request.param == "extended":
        monkeypatch.setattr(nvidia, "driver", EmulatedDriver)
    return OpenCLDevice(request.getfixturevalue("cpu").handle, "gpu", "gpu", TARGETS["portable"])


def session_of(model, gpu):
    return onnx_exec.InferenceSession(model, gpu, small_work_on_host=False)


def test_a_tensor_larger_than_the_staging_area_comes_back_whole(gpu):
    data = np.arange(transfers.AREA_BYTES // 4 + 1001, dtype=np.int32)
    assert np.array_equal(gpu.tensor(data).numpy(), data)


@pytest.mark.parametrize("length", [5, pinned.LEAST_RESULT])
def test_results_that_are_kept_never_change(gpu, length):
    session = session_of(parse(f"g (float[{length}] x) => (y) {{ y = Neg(x) }}"), gpu)
    # A view is all that is left of each.
    kept = [session.run(None, {"x": np.full(length, n, np.float32)})[0][1:] for n in range(50)]
    assert all((result == -n).all() and result.flags.writeable for n, result in enumerate(kept))
    assert len(gpu.transfers.pinned._blocks) <= pinned.RESULT_BLOCKS


def test_pinned_memory_serves_again_once_its_array_is_gone(gpu):
    memory = gpu.transfers.pinned
    if (first := memory.result(1 << 20)) is None:
        pytest.skip("this driver cannot pin the process's own memory")
    address = first.ctypes.data
    assert memory.result(1 << 20).ctypes.data != address
    del first
    assert memory.result(1 << 20).ctypes.data == address
    assert memory.result(pinned.RESULT_BYTES + 1) is None


def test_launches_keep_their_order(gpu):
    nodes = "a = MatMul(x, w)  b = Softmax(a)  c = MatMul(b, w)  y = CumSum(c, axis)"
    model = parse(f"g (float[9,8] x) => (y) {{ {nodes} }}", w=normal(8, 8), axis=np.int64(0))
    session = session_of(model, gpu)
    for seed in range(3):
        feeds = {"x": normal(9, 8, seed=seed)}
        assert_same(session.run(None, feeds), reference(model, feeds))


def test_a_bad_index_fails_only_its_own_run(gpu):
    model = parse("g (int64[3] at) => (y) { y = Gather(table, at) }", table=normal(5, 4))
    session = session_of(model, gpu)
    good, bad = {"at": np.array([4, 0, -1])}, {"at": np.array([0, 5, 1])}
    with pytest.raises(onnx_exec.Error, match="out of range"):
        session.run(None, bad)
    assert_same(session.run(None, good), reference(model, good))
    for feeds in (good, bad, good):
        session.dispatch(feeds)
    with pytest.raises(onnx_exec.Error, match="out of range"):
        gpu.synchronize()
    assert_same(session.run(None, good), reference(model, good))


def test_threads_that_run_batches_in_halves_get_their_own_results(gpu, plans, monkeypatch):
    monkeypatch.setattr(halved_plan, "LEAST_BYTES", 0)
    rows = 2048
    model = parse(f"g (float[{rows},1024] x, float[{rows},1] z) => (y) {{ y = Add(x, z) }}")
    session, x = session_of(model, gpu), normal(rows, 1024)

    def is_right(seed):
        z = normal(rows, 1, seed=seed)
        return np.array_equal(session.run(None, {"x": x, "z": z})[0], x + z)

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(is_right, range(9)))
    assert [inputs[0].shape for inputs, *_ in plans] == [(rows // 2, 1024)]
    (whole,) = session.dispatch({"x": x, "z": x[:, :1]})
    assert np.array_equal(whole.numpy(), x + x[:, :1]) and len(plans) == 2
