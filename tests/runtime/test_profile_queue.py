import threading

import pyopencl as cl
from gpu_cases import gpu_like
from graphs import normal, parse

import onnx_exec
from onnx_exec.runtime.gpu_plan import GpuPlan


def test_a_profiled_chain_waits_for_its_table(cpu, monkeypatch):
    """The table goes up on one queue, and the chain is timed on another. On a stale table it never ends."""
    device, uploads, chain, launch = gpu_like(cpu.handle, "chains"), [], GpuPlan._chain, GpuPlan._launch
    done = cl.command_execution_status.COMPLETE

    def chain_with_slow_upload(*args):
        call, delay = chain(*args), cl.UserEvent(device.queue.context)
        uploads.append(cl.enqueue_marker(device.queue, [delay]))
        threading.Timer(0.05, delay.set_status, [done]).start()
        return call

    def checked_launch(*args):
        assert uploads[-1].command_execution_status == done
        return launch(*args)

    model = parse("g (float[1,8] x) => (y) { a = MatMul(x, w)  y = MatMul(a, w) }", w=normal(8, 8))
    session, feeds = onnx_exec.InferenceSession(model, device, small_work_on_host=False), {"x": normal(1, 8)}
    session.run(None, feeds)
    monkeypatch.setattr(GpuPlan, "_chain", chain_with_slow_upload)
    monkeypatch.setattr(GpuPlan, "_launch", checked_launch)
    assert len(session.profile(feeds)) == len(uploads) == 2
