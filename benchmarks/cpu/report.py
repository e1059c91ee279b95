"""Turns stored results into the page's tables and its chart."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cpu.measure import Result, Row, is_right, median_seconds
from benchmarks.cpu.sections import GEMM
from benchmarks.pages import table

NAMES = {
    "onnxruntime": "onnxruntime",
    "openvino": "OpenVINO",
    "openvino:bf16": "OpenVINO bf16",
    "litert": "LiteRT",
    "pocl": "Ours, PoCL",
    "pocl:fp16": "Ours, fp16",
    "pocl:bf16": "Ours, bf16",
    "intel": "Ours, Intel",
    "numpy": "Ours, NumPy",
    "cold": "Ours, cold",
    "warm": "Ours, warm",
}
PEERS = ("onnxruntime", "openvino")
MISSED = "†"


def number(value: float) -> str:
    """Three significant digits, or the whole part."""
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value) or 1)), 0)}f}"


@dataclass
class Figure:
    """A column with one engine's measurement."""

    title: str
    engine: str
    show: Callable[[Result], str]

    def cell(self, row: Row) -> str:
        result = row.get(self.engine)
        if result is None or "failure" in result:
            return "n/a" if result is None else "failed"
        return self.show(result) + MISSED * (not is_right(result))

    def mean(self, rows: Sequence[Row]) -> str:
        return ""


@dataclass
class Speed:
    """A column with the time of the fastest of `against` over that of `engine`."""

    title: str
    engine: str
    against: Sequence[str]

    def ratio(self, row: Row) -> float | None:
        timed = {name: result for name, result in row.items() if "failure" not in result}
        theirs = [median_seconds(timed[name]) for name in self.against if name in timed]
        return min(theirs) / median_seconds(timed[self.engine]) if theirs and self.engine in timed else None

    def cell(self, row: Row) -> str:
        return self.mean([row])

    def mean(self, rows: Sequence[Row]) -> str:
        """There is no mean unless every row has a ratio."""
        ratios = [ratio for row in rows if (ratio := self.ratio(row))]
        if len(ratios) < len(rows):
            return "n/a"
        missed = not all(is_right(row[self.engine]) for row in rows)
        return f"{statistics.geometric_mean(ratios):.2f}x" + MISSED * missed


def times(*engines: str, unit: str = "ms") -> list[Figure]:
    scale = {"ms": 1e3, "s": 1}[unit]
    return [Figure(f"{NAMES[e]}, {unit}", e, lambda r: number(median_seconds(r) * scale)) for e in engines]


def _rate(result: Result) -> str:
    return number(2 * math.prod(GEMM) / median_seconds(result) / 1e9)


def _peak(result: Result) -> str:
    return number(result["peak_bytes"] / 2**20)


ERROR = Figure("Our error", "pocl", lambda result: f"{result['error']:.1e}")
SPEED = Speed("Speed", "pocl", PEERS)
COLUMNS: dict[str, list[Figure | Speed]] = {
    "ceiling": [Figure(f"{NAMES[e]}, GFLOP/s", e, _rate) for e in (*PEERS, "pocl", "intel", "numpy")],
    "latency": [
        *times(*PEERS, "pocl", "intel"),
        Speed("Speed, PoCL", "pocl", PEERS),
        Speed("Speed, Intel", "intel", PEERS),
    ],
    "batch16": [*times(*PEERS, "pocl"), SPEED],
    "fp16": [*times("pocl", "pocl:fp16"), Speed("fp16 against our fp32", "pocl:fp16", ["pocl"])],
    "bf16": [
        *times(*PEERS, "pocl", "openvino:bf16", "pocl:bf16"),
        Speed("fp32 against the faster peer", "pocl", PEERS),
        Speed("bf16 against onnxruntime", "pocl:bf16", ["onnxruntime"]),
        Speed("bf16 against OpenVINO bf16", "pocl:bf16", ["openvino:bf16"]),
    ],
    "others": [*times("onnxruntime", "pocl"), SPEED, ERROR],
    "shapes": [
        Figure("New shapes", "pocl", lambda result: str(len(result["extra"]))),
        Figure("Programs built", "pocl", lambda result: str(result["programs"])),
        Figure("Mean extra, ms", "pocl", lambda result: f"{statistics.mean(result['extra']) * 1e3:.1f}"),
        Figure("Worst extra, ms", "pocl", lambda result: f"{max(result['extra']) * 1e3:.1f}"),
    ],
    "start": [*times("onnxruntime", "cold", "warm", unit="s")],
    "memory": [
        *(Figure(f"{NAMES[engine]}, MiB", engine, _peak) for engine in ("onnxruntime", "pocl")),
        *times("onnxruntime", "pocl"),
    ],
    "numpy": [*times("onnxruntime", "numpy"), Speed("Speed", "numpy", PEERS)],
    "tflite": [*times("litert", "pocl"), Speed("Speed", "pocl", ["litert"]), ERROR],
    "scaling": [*times("onnxruntime", "pocl"), SPEED],
}
WITH_MEAN = ("latency", "batch16", "fp16", "bf16")


def faults(rows: dict[str, Row]) -> list[str]:
    """A sentence for each engine that failed or missed its tolerance."""
    found = []
    for label, row in rows.items():
        for engine, result in row.items():
            if "failure" in result:
                found.append(f"{label} ({NAMES[engine]}) failed with `{result['failure'].splitlines()[0]}`.")
            elif not is_right(result):
                sizes = f"its error is {result['error']:.1e}, and {result['tolerance']:.0e} is allowed"
                found.append(f"{MISSED} {label} ({NAMES[engine]}) misses its tolerance: {sizes}.")
    return found


def render(section: str, stored: dict[str, Any]) -> str:
    """A section's table, what went wrong in it, and the machine."""
    rows, machine, columns = stored["rows"], stored["machine"], COLUMNS[section]
    labels = sorted(rows, key=lambda label: label.rpartition(",")[0]) if section == "scaling" else rows
    lines = [[label, *(column.cell(rows[label]) for column in columns)] for label in labels]
    if section in WITH_MEAN:
        means = (column.mean(list(rows.values())) for column in columns)
        lines.append(["Geometric mean", *(mean and f"**{mean}**" for mean in means)])
    notes = faults(rows)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    notes.append(f"<sub>{machine['cpu']}, {machine['cores']} cores; {versions}.</sub>")
    return "\n\n".join([table(["Model", *(column.title for column in columns)], lines), *notes])


def draw(stored: dict[str, Any], path: Path) -> None:
    """The chart of the latency section. A wrong or failed result gets no bar."""
    import matplotlib
    from matplotlib.figure import Figure as Chart

    rows, machine = stored["rows"], stored["machine"]
    colours = {"onnxruntime": "#bbbbbb", "openvino": "#777777", "pocl": "#0b6fc2"}
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        chart = Chart((8.5, 3.2), layout="constrained")
        axes = chart.subplots()
        for offset, (engine, colour) in enumerate(colours.items(), -1):
            speed = Speed("", engine, PEERS)
            bars = {
                position + 0.27 * offset: ratio
                for position, row in enumerate(rows.values())
                if (ratio := speed.ratio(row)) and is_right(row[engine])
            }
            name = "onnx_exec" if engine == "pocl" else NAMES[engine]
            drawn = axes.bar(list(bars), list(bars.values()), 0.27, color=colour, label=name)
            if engine == "pocl":
                axes.bar_label(drawn, fmt="%.2fx")
        axes.set_xticks(range(len(rows)), [label.replace(" ", "\n") for label in rows], fontsize=8)
        axes.set_ylabel("Speed over the faster peer")
        axes.set_title(f"fp32, batch 1, {machine['cores']} cores of {machine['cpu']}. Higher is better.")
        axes.margins(x=0.01, y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        chart.legend(loc="outside lower center", ncols=3, frameon=False)
        chart.savefig(path, metadata={"Date": None})
