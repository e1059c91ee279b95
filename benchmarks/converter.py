"""Measures the converter on the real models, and prints the tables of docs/converting.md.

python -m benchmarks.converter simplify [MODEL]...    # nodes and CPU seconds, against onnxslim
python -m benchmarks.converter precision [MODEL]...   # sizes and errors in onnxruntime
python -m benchmarks.converter layout                 # the Transposes that --layout nchw leaves
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxslim

import models
import onnx_exec
from models.catalog import MODELS
from onnx_exec.conversion.trial import Trial
from onnx_exec.converters.load import load_model

ONNX_MODELS = [name for name, model in MODELS.items() if model.suffix == ".onnx"]
TFLITE_MODELS = [name for name, model in MODELS.items() if model.suffix == ".tflite"]


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    row(*cells)
    row("---", *["--:"] * (len(cells) - 1))


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def count(model: onnx.ModelProto, op: str | None = None) -> int:
    return sum(op in (None, node.op_type) for node in nodes(model.graph))


def timed(convert: Callable[..., onnx.ModelProto], path: str, **options: Any) -> tuple[int, float]:
    start = time.process_time()
    model = convert(path, **options)
    return count(model), time.process_time() - start


def simplify(names: list[str]) -> None:
    heading("Model", "Nodes", "onnxslim", "Ours", "onnxslim s", "Ours s", "Ours without runs s")
    totals = np.zeros(3)
    for name in names or ONNX_MODELS:
        path = str(models.fetch(name))
        results = [timed(onnxslim.slim, path), timed(onnx_exec.convert, path)]
        counts, seconds = zip(*results, timed(onnx_exec.convert, path, check=False))
        totals += seconds
        row(name, count(onnx.load(path, load_external_data=False)), *counts[:2], *np.round(seconds, 2))
    row("Total", "", "", "", *totals.round(1))


def run_in_onnxruntime(model: str | bytes, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def worst_error(name: str, got: list[np.ndarray], want: list[np.ndarray]) -> str:
    if [x.shape for x in got] != [x.shape for x in want]:
        return "other length"
    if "gpt" in name:  # The logits' large common offset would hide any error.
        got, want = ([x - x.mean(-1, keepdims=True) for x in side] for side in (got, want))
    return f"{max(map(models.relative_error, got, want)):.1e}"


def precision(names: list[str]) -> None:
    heading("Model", "fp32", "fp16", "fp16, all rounded", "bf16", "fp16 size", "bf16 size", "Casts in fp16")
    for name in names or ONNX_MODELS:
        path, feeds = str(models.fetch(name)), models.inputs(name)
        want = run_in_onnxruntime(path, feeds)
        errors, sizes = [], []
        for kind in (None, "fp16", "bf16"):
            model = onnx_exec.convert(path, kind, check=False)
            data = model.SerializeToString()
            onnx.checker.check_model(data, full_check=True)
            sizes.append(len(data))
            errors.append(worst_error(name, run_in_onnxruntime(data, feeds), want))
            if kind == "fp16":
                # onnxruntime computes most fp16 nodes in fp32. A trial rounds each node's output to its type.
                errors.append(worst_error(name, Trial(load_model(model).graph).run(feeds), want))
                casts = count(model, "Cast")
        row(name, *errors, *(f"{size / sizes[0]:.2f}" for size in sizes[1:]), casts)


def layout(names: list[str]) -> None:
    heading("Model", "Convolutions", "Transposes as imported", "With --layout nchw")
    for name in names or TFLITE_MODELS:
        path = models.fetch(name)
        imported = sum(node.op == "Transpose" for node in load_model(path).graph.nodes)
        model = onnx_exec.convert(path, layout="nchw")
        row(name, count(model, "Conv"), imported, count(model, "Transpose"))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (simplify, precision, layout)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    arguments = parser.parse_args()
    tables[arguments.table](arguments.models)
