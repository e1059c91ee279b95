"""Compares a converted model's results with the original's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_exec.accuracy import TOLERANCES, relative_error
from onnx_exec.conversion.report import Report
from onnx_exec.conversion.trial import Trial
from onnx_exec.errors import Error
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Model, Value
from onnx_exec.samples import sample_inputs

Samples = Sequence[Mapping[str, Any]]

# On noise, float32 rounding alone can pass the usual tolerance. A wrong rewrite is far beyond this one.
NOISE_TOLERANCE = 1e-3
# A last digit that differs can move a quantised value by a whole step.
QUANTISED_TOLERANCE = 6e-2


class Check:
    """Runs the original at once, since conversion rewrites it. What it finds goes into the report."""

    def __init__(self, model: Model, samples: Samples, report: Report) -> None:
        self._report, self._names = report, [value.name for value in model.outputs]
        self._own_tolerance = _own_tolerance(model.graph)
        self._has_samples = bool(samples)
        try:
            self._feeds = samples or [sample_inputs(model.graph)]
            self._expected = [Trial(model.graph).run(feeds) for feeds in self._feeds]
            report.checked_on = "samples" if samples else "generated inputs"
        except Error as error:
            if samples:
                raise
            self._feeds, self._expected = [], []
            report.warnings.append(
                "The result was not checked, because the original does not run on generated inputs. "
                f"To check it, supply some with --sample FILE, or samples= in Python. It said: {error}"
            )

    def before_narrowing(self, graph: Graph, watch: bool) -> set[Value]:
        """On noise, check the rewrites by themselves. On samples, find what would overflow float16."""
        trial = Trial(graph, watch and self._has_samples)
        if not self._has_samples:
            self._judge(self._errors(self._run(trial)), max(NOISE_TOLERANCE, self._own_tolerance))
        elif watch:
            self._run(trial)
        return trial.overflowing

    def final(self, graph: Graph, precision: str | None, tolerance: float | None) -> None:
        results = self._run(Trial(graph))
        self._report.errors = self._errors(results)
        if self._has_samples or not precision:
            usual = TOLERANCES[precision] if self._has_samples else NOISE_TOLERANCE
            self._report.tolerance = max(usual, self._own_tolerance) if tolerance is None else tolerance
            self._judge(self._report.errors, self._report.tolerance)
            return
        for got, want in zip(results, self._expected):
            for name, new, old in zip(self._names, got, want):
                if _count_not_finite(new) > _count_not_finite(old):
                    self._report.failures.append(
                        f"In {precision}, output {name!r} has new NaNs or infinities. Give sample inputs, so "
                        "that what overflows is kept in float32."
                    )

    def _run(self, trial: Trial) -> list[list[Any]]:
        try:
            return [trial.run(feeds) for feeds in self._feeds]
        except Error as error:
            self._report.failures.append(f"The converted model does not run: {error}")
            return []

    def _errors(self, results: list[list[Any]]) -> dict[str, float]:
        """The worst error of each output."""
        rows = [list(map(relative_error, got, want)) for got, want in zip(results, self._expected)]
        return {name: max(column) for name, column in zip(self._names, zip(*rows))}

    def _judge(self, errors: dict[str, float], tolerance: float) -> None:
        for name, error in errors.items():
            if not error <= tolerance:
                self._report.failures.append(
                    f"Output {name!r} has an error of {error:.2e} on the {self._report.checked_on}, and the "
                    f"tolerance is {tolerance:g}."
                )


def _own_tolerance(graph: Graph) -> float:
    """What the model's own types allow for."""
    nodes = list(graph.all_nodes())
    if any(node.op in ("QuantizeLinear", "DynamicQuantizeLinear") for node in nodes):
        return QUANTISED_TOLERANCE
    types = {value.dtype for node in nodes if node.op != "Cast" for value in node.inputs if value}
    return max((TOLERANCES[name] for name, dtype in dtypes.PRECISIONS.items() if dtype in types), default=0.0)


def _count_not_finite(result: Any) -> int:
    if isinstance(result, list | dict):
        return sum(map(_count_not_finite, result.values() if isinstance(result, dict) else result))
    array = np.asarray(result)
    return int(np.count_nonzero(~np.isfinite(array))) if dtypes.is_float(array.dtype) else 0
