"""Runs the backend tests that come with the installed onnx package, judged by ONNX's own comparison."""

import random
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnx_exec.backend import Backend
from onnx_exec.errors import InputError
from onnx_exec.runtime.device import Device

KINDS = ("node", "simple", "real")
# Inputs and expected outputs, in the graph's order.
DataSet = tuple[list[Any], list[Any]]


@dataclass(frozen=True)
class Result:
    name: str
    kind: str
    # Why the case failed, or None if it passed.
    failure: str | None = None
    # Whether it passed on an OpenCL device, and no step of it ran on the host.
    on_device: bool = False


def cases(
    kinds: Iterable[str] = KINDS, pattern: str = "", sample: int | None = None, seed: int = 0
) -> list[TestCase]:
    """The cases whose name has a match for the regular expression, or a seeded sample of them."""
    try:
        wanted = re.compile(pattern)
    except re.error as error:
        raise InputError(f"The filter {pattern!r} is not a regular expression: {error}.") from error
    found = []
    for kind in dict.fromkeys(kinds):
        if kind not in KINDS:
            raise InputError(f"ONNX has no tests of kind {kind!r}. Use {', '.join(KINDS)}.")
        # ONNX generates the node cases on import, and overflows on purpose while it does.
        with warnings.catch_warnings(action="ignore"):
            found += [case for case in load_model_tests(kind=kind) if wanted.search(case.name)]
    found.sort(key=lambda case: case.name)
    if sample is None or sample >= len(found):
        return found
    return [found[n] for n in sorted(random.Random(seed).sample(range(len(found)), sample))]


def _array(x: Any) -> Any:
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def _stored(prefix: Path, declared: Iterable[onnx.ValueInfoProto]) -> Iterator[Any]:
    for n, value in enumerate(declared):
        content = Path(f"{prefix}_{n}.pb").read_bytes()
        if value.type.HasField("sequence_type"):
            yield numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        else:
            yield _array(onnx.load_tensor_from_string(content))


def load(case: TestCase) -> tuple[onnx.ModelProto, list[DataSet]]:
    """A case's model and data. All of it is in the onnx package, and nothing is written or fetched."""
    if case.model is not None:
        pairs = case.data_sets or ()
        return case.model, [([*map(_array, inputs)], [*map(_array, outputs)]) for inputs, outputs in pairs]
    path = (
        Path(case.model_dir, "model.onnx")
        if case.model_dir
        else Path(onnx.__path__[0]).parent / str(case.url)
    )
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs, outputs = [value for value in model.graph.input if value.name not in weights], model.graph.output
    if not case.model_dir:
        expected = _stored(path.with_name(f"{path.stem}_output"), outputs)
        return model, [([Runner.generate_dummy_data(value) for value in inputs], [*expected])]
    folders = sorted(path.parent.glob("test_data_set_*"))
    return model, [([*_stored(f / "input", inputs)], [*_stored(f / "output", outputs)]) for f in folders]


def _compare(outputs: Sequence[Any], expected: Sequence[Any], case: TestCase) -> None:
    """Sequences are opened here: ONNX's comparison skips their length, and raises on a scalar in one."""
    for actual, wanted in zip(outputs, expected, strict=True):
        if isinstance(actual, list) and isinstance(wanted, list):
            _compare(actual, wanted, case)
        else:
            Runner.assert_similar_outputs([wanted], [actual], case.rtol, case.atol)


def run_case(case: TestCase, device: Device) -> Result:
    on_device = device.kind != "numpy"
    try:
        model, data_sets = load(case)
        prepared = Backend.prepare(model, device, small_work_on_host=False, seed=0)
        for inputs, expected in data_sets:
            _compare(prepared.run(inputs), expected, case)
            steps = prepared.session.profile(prepared.feeds(inputs)) if on_device else []
            on_device &= all(step.engine != "numpy" for step in steps)
    except Exception as error:  # Whatever goes wrong fails this case, and the others still run.
        return Result(case.name, case.kind, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return Result(case.name, case.kind, on_device=on_device)
