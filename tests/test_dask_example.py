import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
from distributed import Client
from graphs import assert_same, normal, parse

import onnx_exec

SCRIPT = Path(__file__).parents[1] / "examples" / "dask_inference.py"
MODEL = parse(
    "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(64, 64, scale=0.1)
).SerializeToString()
BATCHES = [{"x": normal(200 + index % 3, 64, seed=index)} for index in range(60)]


def assert_as_in_one_process(results, batches):
    session = onnx_exec.InferenceSession(MODEL, "numpy")
    assert_same([result["y"] for result in results], [session.run(None, batch)[0] for batch in batches])


def test_results_survive_a_killed_worker_and_each_worker_has_its_device():
    example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    others = [device.id for device in onnx_exec.devices() if device.kind != "numpy"]
    devices = {"0": others[0] if others else "numpy", "1": "numpy"}

    def device_of(dask_worker):
        return str(dask_worker.name), dask_worker.plugins["onnx_exec"].session.device.id

    with example.local_cluster(2) as cluster, Client(cluster) as client:
        client.register_plugin(example.Sessions(MODEL, devices=devices))
        victim = psutil.Process(cluster.workers[0].pid)
        listeners = psutil.Process().net_connections() + victim.net_connections()
        assert {each.laddr.ip for each in listeners if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        stream = example.infer(client, BATCHES)
        results = [next(stream) for _ in range(10)]
        victim.kill()
        results.extend(stream)

        client.wait_for_workers(2, timeout=120)
        assert cluster.workers[0].pid != victim.pid
        results.extend(example.infer(client, BATCHES))
        assert dict(client.run(device_of).values()) == devices
    assert_as_in_one_process(results, BATCHES * 2)


def test_the_command_writes_a_file_for_each_batch(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    for index, batch in enumerate(BATCHES[:3]):
        np.savez(tmp_path / f"{index}.npz", **batch)
    command = [sys.executable, SCRIPT, "model.onnx", ".", "out", "--workers", "1", "--device", "0", "numpy"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert_as_in_one_process([np.load(tmp_path / "out" / f"{index}.npz") for index in range(3)], BATCHES[:3])
