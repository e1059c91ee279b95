"""Times onnx_exec against PyTorch on one NVIDIA GPU, and writes the tables of docs/gpu.md.

python -m benchmarks.gpu measure results.json [MODEL]...
python -m benchmarks.gpu report results.json

It needs PyTorch with CUDA, timm, transformers, onnxscript and onnxruntime, but no network: weights are
seeded. Each case compiles in a process of its own, all at once. Then they are timed one after another.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import onnx_exec
from benchmarks import pages, seeded
from models import relative_error

TITLES = {
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "vit_b16": "ViT-B/16",
    "minilm": "MiniLM, 128 tokens",
}
# The same network from timm, where that is faster in PyTorch than the module that is exported.
TWINS = {"vit_b16": "vit_base_patch16_224"}
TOLERANCES = {"fp16": 2e-2, "fp32": 1e-4}
REPEATS = 1000
# PyTorch's threads for filling pinned memory. With one for every core, its copies stall for milliseconds.
COPY_THREADS = 8
# The contenders take turns this many times, for this many seconds each.
ROUNDS, SECONDS = 3, 0.04
Call = Callable[[], Any]
Feed = dict[str, np.ndarray]


class Case(NamedTuple):
    name: str
    batch: int
    # fp32 is measured on the portable templates, without any PTX.
    precision: str


def reference(path: Path, feed: Feed) -> np.ndarray:
    """onnxruntime's fp32 results for the first and the last example."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, {k: x[[0, -1]] for k, x in feed.items()})[0]


def ours(case: Case, path: Path, feed: Feed, result: dict[str, Any]) -> dict[str, Call]:
    start = time.perf_counter()
    device: Any = next(device for device in onnx_exec.devices() if device.kind == "gpu")
    if case.precision == "fp32":
        device.target = replace(device.target, features=frozenset(), local_bytes=device.handle.local_mem_size)
    session = onnx_exec.InferenceSession(path, device, None if case.precision == "fp32" else case.precision)
    (first,) = session.run(None, feed)
    result["first result, onnx_exec"] = time.perf_counter() - start
    result["device"] = f"{device.name}, driver {device.handle.driver_version}"
    tensors = {key: device.tensor(x) for key, x in feed.items()}

    def on_device() -> list[Any]:
        outputs = session.dispatch(tensors)
        device.synchronize()
        return outputs

    expected = reference(path, feed)
    result["error"] = max(relative_error(y[[0, -1]], expected) for y in (first, on_device()[0].numpy()))
    return {"device: onnx_exec": on_device, "numpy: onnx_exec": lambda: session.run(None, feed)}


def captured(function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, Any]:
    """A CUDA graph of the call, and the tensor that it writes."""
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            function(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function(*inputs)


def replays(label: str, module: Any, feed: Feed, dtype: Any, layout: Any) -> dict[str, Call]:
    """The ways to call a module: on device data of its own type and layout, and on NumPy arrays."""
    import torch

    def converted(x: Any) -> Any:
        return x.to(dtype, memory_format=layout) if x.is_floating_point() else x

    arrays = [torch.from_numpy(x) for x in feed.values()]
    pinned, raw = [x.pin_memory() for x in arrays], [x.cuda() for x in arrays]
    inputs = [converted(x) for x in raw]
    graph, output = captured(module, inputs)
    whole, wide = captured(lambda *xs: module(*map(converted, xs)).float(), raw)

    def on_device() -> Any:
        graph.replay()
        torch.cuda.synchronize()
        # A graph keeps nothing alive.
        return module, inputs, output

    def pageable() -> np.ndarray:
        for target, x in zip(raw, arrays):
            target.copy_(x, non_blocking=True)
        whole.replay()
        return wide.cpu().numpy()

    def staged(fill: Callable[[Any, Any], Any]) -> np.ndarray:
        for target, stage, x in zip(raw, pinned, arrays):
            fill(stage, x)
            target.copy_(stage, non_blocking=True)
        whole.replay()
        return torch.empty(wide.shape, pin_memory=True).copy_(wide).numpy()

    return {
        f"device: {label}": on_device,
        f"numpy: {label}": pageable,
        f"numpy: {label}, pinned": lambda: staged(torch.Tensor.copy_),
        f"numpy: {label}, pinned on one thread": lambda: staged(
            lambda to, x: np.copyto(to.numpy(), x.numpy())
        ),
    }


def pytorch(case: Case, feed: Feed, result: dict[str, Any]) -> dict[str, Call]:
    import timm
    import torch
    import torch._inductor.config

    from models.torch_modules import build

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    peer = timm.create_model(TWINS[case.name]).eval() if case.name in TWINS else build(case.name, False)
    dtype = torch.half if case.precision == "fp16" else torch.float
    layouts = {"eager": torch.channels_last}
    if case.precision == "fp32":
        layouts["eager, planar"] = torch.contiguous_format
    modules = {
        label: (copy.deepcopy(peer).to("cuda", dtype, memory_format=layout), layout)
        for label, layout in layouts.items()
    }
    modules["compiled"] = torch.compile(modules["eager"][0]), torch.channels_last

    def capture(timed_search: bool) -> dict[str, Call]:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark, torch._inductor.config.freezing = timed_search, True
        calls = {}
        for label, (module, layout) in modules.items():
            start = time.perf_counter()
            calls.update(replays(label + ", cudnn.benchmark" * timed_search, module, feed, dtype, layout))
            if label == "compiled" and not timed_search:
                result["first result, torch.compile"] = time.perf_counter() - start
        return calls

    result["peer"] = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    by_rule = capture(timed_search=False)
    # cuDNN's choices are remembered for each thread.
    with ThreadPoolExecutor(1) as thread:
        return by_rule | thread.submit(capture, timed_search=True).result()


def race(calls: dict[str, Call]) -> dict[str, float]:
    """Each call's median seconds."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(ROUNDS):
        for label, call in calls.items():
            call()
            end = time.perf_counter() + SECONDS
            while (start := time.perf_counter()) < end:
                call()
                times[label].append(time.perf_counter() - start)
    return {label: statistics.median(seconds) for label, seconds in times.items()}


def run_case(case: Case, folder: Path, ready: Any, turn: Any) -> dict[str, Any]:
    import torch

    # No compiler may find an earlier run's work.
    for variable in ("ONNX_EXEC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = tempfile.mkdtemp(dir=folder)
    result: dict[str, Any] = case._asdict()
    try:
        feed = seeded.feed(case.name, case.batch)
        calls = ours(case, seeded.model(case.name), feed, result)
        calls.update(pytorch(case, feed, result))
    except BaseException:
        ready.abort()
        raise
    ready.wait()
    try:
        with turn:
            torch.set_num_threads(COPY_THREADS)
            kinds = ("device", "numpy") if case.precision == "fp16" else ("device",)
            result["seconds"] = race(
                {label: call for label, call in calls.items() if label.startswith(kinds)}
            )
            print(json.dumps(result), flush=True)
    finally:
        ready.wait()
    if case.precision == "fp16":
        runs = (calls["device: onnx_exec"]()[0].numpy().view(np.uint32) for _ in range(REPEATS))
        first = next(runs)
        result["repeatable"] = all(np.array_equal(first, other) for other in runs)
    return result


def measure(cases: Sequence[Case]) -> list[dict[str, Any]]:
    names = list(dict.fromkeys(case.name for case in cases))
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, context.Manager() as manager:
        with ProcessPoolExecutor(len(names), context) as pool:
            list(pool.map(seeded.model, names))
        shared = Path(scratch), manager.Barrier(len(cases)), manager.Lock()
        with ProcessPoolExecutor(len(cases), context, max_tasks_per_child=1) as pool:
            return [job.result() for job in [pool.submit(run_case, case, *shared) for case in cases]]


def speed_table(results: list[dict[str, Any]], kind: str, precision: str) -> str:
    batches = sorted({r["batch"] for r in results if r["precision"] == precision})
    rows: dict[str, list[str]] = {}
    header, means = ["Model"], ["Geometric mean"]
    for batch in batches:
        ratios = []
        for result in (r for r in results if (r["batch"], r["precision"]) == (batch, precision)):
            times = {label: t for label, t in result["seconds"].items() if label.startswith(kind)}
            own = times.pop(f"{kind}: onnx_exec")
            ratios.append(min(times.values()) / own)
            cells = [f"{own * 1e3:.3f}", f"{min(times.values()) * 1e3:.3f}", f"{ratios[-1]:.2f}x"]
            rows.setdefault(result["name"], [TITLES[result["name"]]]).extend(cells)
        header += [f"Batch {batch}, ms", "PyTorch, ms", "Speed"]
        means += ["", "", f"**{statistics.geometric_mean(ratios):.2f}x**"]
    return pages.table(header, [*rows.values(), means])


def report(results: list[dict[str, Any]], page: Path) -> None:
    pages.rewrite(page, "machine", f"{results[0]['device']}, against {results[0]['peer']}.")
    pages.rewrite(page, "device", speed_table(results, "device", "fp16"))
    pages.rewrite(page, "numpy", speed_table(results, "numpy", "fp16"))
    pages.rewrite(page, "portable", speed_table(results, "device", "fp32"))
    header = ["Model", "First result, s", "torch.compile, s", "Error", f"Same bits in {REPEATS:,} runs"]
    rows = [
        [
            f"{TITLES[r['name']]}, batch {r['batch']}, {r['precision']}",
            f"{r['first result, onnx_exec']:.1f}",
            f"{r['first result, torch.compile']:.1f}",
            f"{r['error']:.1e}",
            {True: "yes", False: "no", None: "not run"}[r.get("repeatable")],
        ]
        for r in results
    ]
    pages.rewrite(page, "start", pages.table(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["measure", "report"])
    parser.add_argument("file", type=Path)
    parser.add_argument("names", nargs="*", metavar="MODEL", default=list(TITLES))
    arguments = parser.parse_args()
    if arguments.action == "report":
        report(json.loads(arguments.file.read_text()), Path(__file__).parents[1] / "docs" / "gpu.md")
        return
    kinds = [(1, "fp16"), (64, "fp16"), (64, "fp32")]
    results = measure([Case(name, *kind) for kind in kinds for name in arguments.names])
    arguments.file.write_text(json.dumps(results, indent=1) + "\n")
    if any(r["error"] > TOLERANCES[r["precision"]] or not r.get("repeatable", True) for r in results):
        raise SystemExit("Some results are wrong, or differ between runs.")


if __name__ == "__main__":
    main()
