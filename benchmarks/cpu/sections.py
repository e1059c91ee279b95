"""What each section measures. A section yields the label and the results of each row."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import models
from benchmarks import seeded
from benchmarks.cpu import worker
from benchmarks.cpu.measure import Case, Row, alternate, load_and_check, noting_failure, race
from benchmarks.cpu.worker import Worker
from models.catalog import CHECKPOINTS

Rows = Iterator[tuple[str, Row]]

NINE = {
    "resnet50": "ResNet-50",
    "resnet18": "ResNet-18",
    "mobilenetv2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "convnext_tiny": "ConvNeXt-T",
    "vit_b16": "ViT-B/16",
    "minilm": "MiniLM",
    "whisper_tiny_encoder": "Whisper-tiny encoder",
    "ppocr_det": "PP-OCR detector",
}
MEDIAPIPE = {
    "hand_landmark_full": "Hand landmark",
    "selfie_segmentation": "Selfie segmentation",
    "face_detection_short_range": "Face detection",
}
OTHERS = {
    "minilm_int8": "MiniLM int8",
    "piper": "Piper",
    "ppocr_rec": "PP-OCR recogniser",
    "silero": "Silero",
}
TITLES = NINE | MEDIAPIPE | OTHERS
# Small differences grow in a waveform, and wherever activations are quantised.
WIDER_TOLERANCES = {"piper": 1e-2, "minilm_int8": 6e-2}
SMALLER_BATCHES = {"vit_b16": 8, "whisper_tiny_encoder": 8}
GEMM = 3072, 512, 512


@dataclass
class Setup:
    """The engines that this machine has, and what the command line asked for."""

    engines: list[str]
    folder: Path
    only: list[str] | None = None
    seeded: bool = False

    def having(self, *engines: str) -> list[str]:
        """The first is the reference, which no section can do without."""
        return [engines[0], *(engine for engine in engines[1:] if engine in self.engines)]

    def chosen(self, names: Any) -> list[str]:
        return [name for name in names if self.only is None or name in self.only]

    def cases(self, names: Any) -> Iterator[Case]:
        for name in self.chosen(names):
            yield _seeded(name) if self.seeded and name in CHECKPOINTS else case(name)


def case(name: str, note: str = "", feeds: Sequence[dict[str, np.ndarray]] = ()) -> Case:
    label = f"{TITLES[name]}, {note}" if note else TITLES[name]
    return Case(label, str(models.fetch(name)), [*feeds] or [models.inputs(name)], WIDER_TOLERANCES.get(name))


def ceiling(setup: Setup) -> Rows:
    rows, depth, columns = GEMM
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        gemm (float[{rows}, {depth}] x) => (float[{rows}, {columns}] y) {{ y = MatMul(x, w) }}
    """)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(random.random((depth, columns), np.float32), "w")
    )
    onnx.save(model, path := setup.folder / "gemm.onnx")
    gemm = Case(f"{rows}x{depth}x{columns}", str(path), [{"x": random.random((rows, depth), np.float32)}])
    return race(setup.having("onnxruntime", "openvino", "pocl", "intel", "numpy"), [gemm])


def latency(setup: Setup) -> Rows:
    return race(setup.having("onnxruntime", "openvino", "pocl", "intel"), setup.cases(NINE))


def batch16(setup: Setup) -> Rows:
    def batched(name: str) -> Case:
        batch = SMALLER_BATCHES.get(name, 16)
        return case(name, f"batch {batch}", [models.inputs(name, batch)])

    return race(setup.having("onnxruntime", "openvino", "pocl"), map(batched, setup.chosen(NINE)))


def fp16(setup: Setup) -> Rows:
    return race(setup.having("onnxruntime", "pocl", "pocl:fp16"), setup.cases(NINE))


def bf16(setup: Setup) -> Rows:
    """Only on a CPU with instructions for it, so that elsewhere stored results stand."""
    engines = setup.having("onnxruntime", "openvino", "openvino:bf16", "pocl", "pocl:bf16")
    return race(engines, setup.cases(NINE if "pocl:bf16" in engines else []), cores=2)


def _sentences(lengths: Sequence[int]) -> list[dict[str, np.ndarray]]:
    longest = models.inputs("minilm", length=256)
    return [{name: x[:, :length].copy() for name, x in longest.items()} for length in lengths]


def others(setup: Setup) -> Rows:
    cases = list(setup.cases(OTHERS))
    if setup.chosen(["minilm"]):
        lengths = np.random.default_rng(0).integers(5, 256, 200, endpoint=True).tolist()
        cases.append(case("minilm", "200 calls of random lengths", _sentences(lengths)))
    return race(setup.having("onnxruntime", "pocl"), cases)


def shapes(setup: Setup) -> Rows:
    def distinct(choices: Any, count: int) -> list[Any]:
        return np.random.default_rng(0).choice(choices, 3 + count, replace=False).tolist()

    sides = [(height, width) for height in range(96, 513, 32) for width in range(96, 641, 32)]
    streams = {
        "minilm": lambda: _sentences(distinct(range(5, 257), 40)),
        "ppocr_det": lambda: [models.inputs("ppocr_det", size=size) for size in distinct(sides, 12)],
        "ppocr_rec": lambda: [models.inputs("ppocr_rec", size=(48, n)) for n in distinct(range(64, 641), 12)],
        "piper": lambda: [models.inputs("piper", length=n) for n in distinct(range(10, 100), 12)],
    }
    for name in setup.chosen(streams):
        stream, result = case(name, feeds=streams[name]()), dict[str, Any]()
        with Worker() as peer, Worker() as ours, noting_failure(result):
            reference = peer.submit(worker.load, "onnxruntime", stream.path, stream.feeds)
            first, _ = ours.submit(worker.load, "pocl", stream.path, stream.feeds[:3]).result()
            want, _ = reference.result()
            later, extra, programs = ours.submit(worker.meet_shapes, stream.feeds[3:]).result()
            result.update(stream.check("pocl", first + later, want), extra=extra, programs=programs)
        yield stream.label, {"pocl": result}


def start(setup: Setup) -> Rows:
    def first_result(engine: str, model: Case, environment: dict[str, str]) -> tuple[Any, float]:
        worker.settle()
        with Worker(environment=environment) as process:
            return process.submit(worker.load, engine, model.path, model.feeds).result()

    for model in setup.cases(NINE):
        # Every engine finds the weights in the operating system's file cache.
        for file in Path(model.path).parent.iterdir():
            file.read_bytes()
        want, seconds = first_result("onnxruntime", model, {})
        row = {"onnxruntime": model.check("onnxruntime", want, want) | {"blocks": [[seconds]]}}
        with tempfile.TemporaryDirectory() as empty:
            caches = {"ONNX_EXEC_CACHE_DIR": f"{empty}/ours", "POCL_CACHE_DIR": f"{empty}/pocl"}
            for state in ("cold", "warm"):
                with noting_failure(row.setdefault(state, {})):
                    got, seconds = first_result("pocl", model, caches)
                    row[state].update(model.check("pocl", got, want), blocks=[[seconds]])
        yield model.label, row


def memory(setup: Setup) -> Rows:
    larger: dict[str, tuple[str, dict[str, Any]]] = {
        "vit_b16": ("batch 10", {"batch": 10}),
        "ppocr_det": ("10x the pixels", {"size": (1024, 1504)}),
    }
    for name in setup.chosen(larger):
        note, sizes = larger[name]
        for model in (case(name), case(name, note, [models.inputs(name, **sizes)])):
            # Fill the kernel cache first, so that the driver's compiler is not counted.
            with Worker() as process:
                process.submit(worker.load, "pocl", model.path, model.feeds).exception()
            with Worker() as peer, Worker() as ours:
                workers = {"onnxruntime": peer, "pocl": ours}
                row = load_and_check(workers, model)
                for engine, process in workers.items():
                    if "failure" not in row[engine]:
                        row[engine]["peak_bytes"] = process.submit(worker.peak_bytes, 1).result()
                alternate(workers, row)
            yield model.label, row


def numpy(setup: Setup) -> Rows:
    return race(["onnxruntime", "numpy"], setup.cases(["resnet50", "minilm"]))


def tflite(setup: Setup) -> Rows:
    return race(setup.having("litert", "pocl"), setup.cases(MEDIAPIPE), cores=2)


def _seeded(name: str) -> Case:
    return Case(f"{TITLES[name]} (seeded weights)", str(seeded.model(name)), [seeded.feed(name)])


def scaling(setup: Setup) -> Rows:
    cases = list(setup.cases(["resnet50", "mobilenetv2", "vit_b16"]))
    most = len(os.sched_getaffinity(0))
    for cores in sorted({most, *(2**power for power in range(most.bit_length()))}):
        for label, row in race(setup.having("onnxruntime", "pocl"), cases, cores):
            yield f"{label}, {cores} core{'s' * (cores > 1)}", row


SECTIONS = {
    section.__name__: section
    for section in (
        ceiling,
        latency,
        batch16,
        fp16,
        bf16,
        others,
        shapes,
        start,
        memory,
        numpy,
        tflite,
        scaling,
    )
}
