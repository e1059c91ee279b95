"""Batch inference on a Dask cluster, with one session on each worker.

    python examples/dask_inference.py model.onnx inputs/ outputs/ --scheduler tcp://HOST:8786

Each .npz file of the inputs is one batch, with an array for each input of the model. Its results go
to a file of the same name. Without --scheduler, the workers are processes on this machine.
"""

import argparse
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from distributed import Client, Future, LocalCluster, Worker, WorkerPlugin, get_worker

import onnx_exec

Batch = dict[str, np.ndarray]


@dataclass
class Sessions(WorkerPlugin):
    """Opens the model on every worker, also on those that join or restart later.

    `model` is bytes, an hf:// URL, or a path that every worker can read. `devices` is by worker name.
    A worker that it leaves out takes its own ONNX_EXEC_DEVICE, or else its best device.
    """

    model: str | bytes
    precision: str | None = None
    devices: Mapping[str, str] = field(default_factory=dict)
    name = "onnx_exec"

    def setup(self, worker: Worker) -> None:
        device = self.devices.get(str(worker.name))
        self.session = onnx_exec.InferenceSession(self.model, device, self.precision)


def run_batch(batch: Batch) -> Batch:
    session = get_worker().plugins[Sessions.name].session
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, batch)))


def infer(client: Client, batches: Iterable[Batch], in_flight: int = 16) -> Iterator[Batch]:
    """The results, in order. Only `in_flight` batches are in memory, however many there are."""
    pending: deque[Future] = deque()
    for batch in batches:
        # A batch travels in its task, not by `scatter`, so the scheduler can redo a dead worker's work.
        pending.append(client.submit(run_batch, batch, pure=False))
        if len(pending) >= in_flight:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def local_cluster(workers: int) -> LocalCluster:
    """Worker processes, named "0", "1" and so on, that only this machine can reach."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an hf:// URL, or a path that every worker can read")
    parser.add_argument("inputs", type=Path, help="a folder of .npz files")
    parser.add_argument("outputs", type=Path, help="another folder, for the results")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--workers", type=int, default=2, help="how many local workers to start otherwise")
    parser.add_argument("--precision", choices=["fp16", "bf16"])
    parser.add_argument("--device", nargs=2, action="append", default=[], metavar=("WORKER", "DEVICE"))
    arguments = parser.parse_args()
    files = sorted(arguments.inputs.glob("*.npz"))
    if not files:
        parser.error(f"{arguments.inputs} holds no .npz files")
    if arguments.outputs.resolve() == arguments.inputs.resolve():
        parser.error("the results would overwrite the inputs: name another folder for them")
    arguments.outputs.mkdir(parents=True, exist_ok=True)

    with Client(arguments.scheduler or local_cluster(arguments.workers)) as client:
        client.register_plugin(Sessions(arguments.model, arguments.precision, dict(arguments.device)))
        for file, result in zip(files, infer(client, (dict(np.load(file)) for file in files))):
            np.savez(arguments.outputs / file.name, **result)
            print(arguments.outputs / file.name)


if __name__ == "__main__":
    main()
