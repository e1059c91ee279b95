"""`onnx-exec conformance`."""

from dataclasses import asdict
from typing import Annotated

import onnx
import typer

from onnx_exec.cli.arguments import DeviceOption, JsonOption
from onnx_exec.cli.display import print_json, print_table, say, track
from onnx_exec.errors import InputError
from onnx_exec.runtime.discovery import select


def conformance(
    device: DeviceOption = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(help="node, simple or real. Repeat it for several. The default is all."),
    ] = None,
    pattern: Annotated[
        str,
        typer.Option("--filter", "-k", metavar="REGEX", help="Only the cases with a match in their name."),
    ] = "",
    sample: Annotated[int | None, typer.Option(min=1, help="Only this many cases, chosen at random.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the sample.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Run ONNX's backend test suite. Exits with 1 if any case fails."""
    # Importing ONNX's test package would slow every other command down.
    from onnx_exec.conformance import KINDS, cases, run_case

    chosen = select(device)
    try:
        selected = cases(kind or KINDS, pattern, sample, seed)
    except InputError as error:
        raise typer.BadParameter(str(error)) from error
    if not selected:
        raise typer.BadParameter(f"No case's name matches {pattern!r}.", param_hint="--filter")
    results = [run_case(case, chosen) for case in track(selected, "Cases", len(selected))]
    failures = [result for result in results if result.failure]
    totals = {
        name: {
            "cases": len(own),
            "passed": sum(not result.failure for result in own),
            "failed": sum(bool(result.failure) for result in own),
            "on_device": sum(result.on_device for result in own),
        }
        for name in KINDS
        if (own := [result for result in results if result.kind == name])
    }
    if as_json:
        print_json(
            {
                "onnx": onnx.__version__,
                "device": chosen.id,
                "totals": totals,
                "results": [*map(asdict, results)],
            }
        )
    else:
        for result in failures:
            say(f"FAILED {result.name}: {result.failure}")
        say(f"onnx {onnx.__version__} on {chosen.name}")
        counts = ["cases", "passed", "failed", "wholly on the device"]
        print_table(["kind", *counts], ([name, *row.values()] for name, row in totals.items()), right=counts)
    if failures:
        raise typer.Exit(1)
