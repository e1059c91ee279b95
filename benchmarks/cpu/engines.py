"""Opens a model in each engine. Only the engine in use is imported, so that its memory is its own."""

import importlib
import importlib.util
import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], list[Any]]

_MODULES = {
    "onnxruntime": ["onnxruntime"],
    "openvino": ["openvino"],
    "litert": ["ai_edge_litert.interpreter"],
}
_OUR_MODULES = ["onnx_exec", "onnx_exec.runtime.segment"]
_VECTOR_FLAGS = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_bf16": "bf16", "amx_tile": "AMX"}


def import_engine(engine: str) -> None:
    for module in _MODULES.get(engine.partition(":")[0], _OUR_MODULES):
        importlib.import_module(module)


def open_model(engine: str, path: str, feed: Feed) -> Run:
    """`engine` is a peer or the id of one of our devices, and may end in ":fp16" or ":bf16"."""
    name, _, precision = engine.partition(":")
    threads = len(os.sched_getaffinity(0))
    if name == "onnxruntime":
        return _onnxruntime(path, threads)
    if name == "openvino":
        return _openvino(path, threads, feed, precision or "f32")
    if name == "litert":
        return _litert(path, threads)
    import onnx_exec

    return partial(onnx_exec.InferenceSession(path, name, precision or None).run, None)


def _onnxruntime(path: str, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def _openvino(path: str, threads: int, feed: Feed, precision: str) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in feed.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True, share_outputs=True).to_tuple())


def _litert(path: str, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=threads)
    interpreter.allocate_tensors()
    inputs = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(feed: Feed) -> list[Any]:
        for name, x in feed.items():
            interpreter.set_tensor(inputs[name], x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def available() -> list[str]:
    """The engines that this machine can run."""
    import onnx_exec

    found = [device.id for device in onnx_exec.devices() if device.kind in ("cpu", "numpy")]
    found += [name for name, (module,) in _MODULES.items() if importlib.util.find_spec(module.split(".")[0])]
    if "openvino" in found:
        import openvino

        if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            found.append("openvino:bf16")
    if "pocl" in found:
        found += ["pocl:fp16", *["pocl:bf16"] * ("bf16" in _cpu())]
    return found


def describe() -> dict[str, Any]:
    """The CPU, and the version of each engine."""
    import onnx_exec
    from onnx_exec.runtime.opencl import OpenCLDevice

    engines = available()
    versions = {}
    for package in ("onnx-exec", "numpy", "onnxruntime", "openvino", "ai-edge-litert"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for device in onnx_exec.devices():
        if isinstance(device, OpenCLDevice) and device.kind == "cpu":
            versions[device.id] = device.handle.driver_version
    return {"cpu": _cpu(), "cores": len(os.sched_getaffinity(0)), "versions": versions, "engines": engines}


def _cpu() -> str:
    """A virtual machine's CPU often has a vague name, so its vector instructions are added."""
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", info, re.MULTILINE)
    name = model[1] if model else platform.machine()
    vectors = [title for flag, title in _VECTOR_FLAGS.items() if flag in info.split()]
    return f"{name} ({', '.join(vectors)})" if vectors else name
