"""`onnx-exec compare`."""

from typing import Annotated

import typer

from onnx_exec.accuracy import TOLERANCES
from onnx_exec.cli import arguments
from onnx_exec.cli.display import compile_progress, print_json, print_table, say
from onnx_exec.converters.load import load_model
from onnx_exec.divergence import Comparison, Engine
from onnx_exec.ir.dtypes import PRECISIONS


def compare(
    model: arguments.ModelArgument,
    inputs: arguments.InputsArgument = None,
    device: arguments.DeviceOption = None,
    precision: arguments.PrecisionOption = None,
    against: Annotated[str, typer.Option(help="The reference: a device, or onnxruntime.")] = "numpy",
    against_precision: arguments.PrecisionOption = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative L2 error allowed. By default it follows the precision."),
    ] = None,
    shape: arguments.ShapeOption = None,
    preprocess: arguments.PreprocessOption = "torch",
    seed: arguments.SeedOption = 0,
    fuse: arguments.FuseOption = True,
    pack: arguments.PackOption = True,
    as_json: arguments.JsonOption = False,
) -> None:
    """Compare two devices or precisions, and name the first node where they part."""
    if against == "onnxruntime" and against_precision:
        raise typer.BadParameter("onnxruntime runs the model's own types.", param_hint="--against-precision")
    loaded = load_model(model)
    feeds = arguments.gather_feeds(loaded, inputs, shape, preprocess, seed)
    if tolerance is None:
        declared = (
            name for name, dtype in PRECISIONS.items() if any(v.dtype == dtype for v in loaded.outputs)
        )
        tolerance = max(TOLERANCES[name] for name in (precision, against_precision, *declared))
    ours, reference = (
        Engine(device, precision, fuse, pack, seed),
        Engine(against, against_precision, seed=seed),
    )
    comparison = Comparison(model, feeds, ours, reference, tolerance)
    with compile_progress():
        errors = comparison.output_errors()
        agree = all(error <= tolerance for error in errors.values())
        parting = None if agree else comparison.first_parting()

    if as_json:
        first = parting and {
            "node": parting.node.name,
            "operator": parting.node.op,
            "value": parting.value,
            "error": parting.error,
        }
        sides = {"tested": str(ours), "reference": str(reference)}
        print_json({**sides, "agree": agree, "tolerance": tolerance, "errors": errors, "first": first})
    else:
        print_table(
            ["output", "error"], ([name, f"{error:.2e}"] for name, error in errors.items()), ["error"]
        )
        say()
        say(
            f"{ours} {'agrees with' if agree else 'parts from'} {reference}, at a tolerance of {tolerance:g}."
        )
        if parting:
            say(f"They first part at {parting.node}: {parting.value!r} has an error of {parting.error:.2e}.")
        elif not agree:
            say("No node parts when run from the imported graph, so the difference lies in reading the file.")
    if not agree:
        raise typer.Exit(1)
