"""Times onnx_exec and its peers on the CPU, and rewrites the tables and the chart of docs/performance.md.

The exit status is 1 if an engine failed or missed its tolerance.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import pages
from benchmarks.cpu import engines, report
from benchmarks.cpu.sections import SECTIONS, TITLES, Setup
from benchmarks.cpu.worker import Worker

ROOT = Path(__file__).parents[2]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: {', '.join(SECTIONS)}")
    parser.add_argument("--models", nargs="+", choices=TITLES, metavar="MODEL", help="redo only these rows")
    parser.add_argument("--seeded", action="store_true", help="export with seeded weights, offline")
    parser.add_argument("--stored", action="store_true", help="measure nothing, and use the stored results")
    parser.add_argument("--results", type=Path, default=ROOT / "build/benchmarks", help="the folder for JSON")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    return arguments


def measure(section: str, setup: Setup, machine: dict[str, Any], file: Path) -> None:
    """Store a section's rows. A run of some models keeps the other rows from the same machine."""
    start, rows = time.monotonic(), {}
    for label, row in SECTIONS[section](setup):
        print(f"{section}: {label} ({time.monotonic() - start:.0f} s)", file=sys.stderr, flush=True)
        rows[label] = row
    if not rows:
        return
    if setup.only and file.exists() and (earlier := json.loads(file.read_text()))["machine"] == machine:
        rows = earlier["rows"] | rows
    file.write_text(json.dumps({"machine": machine, "rows": rows}))


def main() -> int:
    arguments = parse()
    arguments.results.mkdir(parents=True, exist_ok=True)
    # No driver starts in this process, whose environment the workers inherit.
    with Worker() as process:
        machine = process.submit(engines.describe).result()
    setup = Setup(machine["engines"], arguments.results, arguments.models, arguments.seeded)
    faults = []
    for section in arguments.sections or SECTIONS:
        file = arguments.results / f"{section}.json"
        if not arguments.stored:
            measure(section, setup, machine, file)
        if file.exists():
            stored = json.loads(file.read_text())
            text = report.render(section, stored)
            print(f"## {section}\n\n{text}\n", flush=True)
            pages.rewrite(arguments.page, section, text)
            if section == "latency":
                report.draw(stored, arguments.page.with_suffix(".svg"))
            faults += report.faults(stored["rows"])
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
