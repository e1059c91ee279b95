"""`onnx-exec convert`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from onnx_exec.cli import arguments
from onnx_exec.cli.display import print_json, print_table, printable, say
from onnx_exec.conversion.pipeline import Conversion
from onnx_exec.conversion.report import Report
from onnx_exec.conversion.settings import Settings, preprocessing_edits
from onnx_exec.converters.save import MAX_EMBEDDED_BYTES, save_model
from onnx_exec.errors import ConversionError

Names = list[str] | None


def convert(
    model: arguments.ModelArgument,
    out: Annotated[Path, typer.Option("--out", "-o", dir_okay=False, help="The .onnx file to write.")],
    precision: arguments.PrecisionOption = None,
    narrow_io: Annotated[
        bool, typer.Option("--narrow-io", help="Give the inputs and outputs that precision too.")
    ] = False,
    layout: Annotated[
        Literal["nchw", "nhwc"] | None, typer.Option(help="For the image inputs and outputs.")
    ] = None,
    shape: arguments.ShapeOption = None,
    preprocess: Annotated[
        str | None,
        typer.Option(
            metavar="PRESET",
            callback=arguments.checked_preset,
            help="Take uint8 RGB pixels, and normalise them in the model: torch, tensorflow or caffe.",
        ),
    ] = None,
    preprocess_input: Annotated[
        Names, typer.Option(metavar="NAME", help="The input to preprocess, if several could be images.")
    ] = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset to write.")] = None,
    from_value: Annotated[
        Names, typer.Option("--from", metavar="NAME", help="Cut: this value becomes an input.")
    ] = None,
    to_value: Annotated[
        Names, typer.Option("--to", metavar="NAME", help="Cut: this value is an output.")
    ] = None,
    external_data: Annotated[
        bool, typer.Option("--external-data", help="Put the weights in OUT.data, as above 2 GB.")
    ] = False,
    sample: Annotated[
        Names,
        typer.Option(metavar="[NAME=]FILE", help="Real inputs to check on: .npy, .npz, .pb or an image."),
    ] = None,
    sample_preprocess: arguments.PreprocessOption = "torch",
    tolerance: Annotated[float | None, typer.Option(min=0, help="The relative L2 error allowed.")] = None,
    check: Annotated[bool, typer.Option(help="Run both models, and compare their results.")] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Write the result even if it fails the check.")
    ] = False,
    as_json: arguments.JsonOption = False,
) -> None:
    """Simplify an ONNX or TFLite model, change its precision, layout or shapes, and check the result."""
    if out.suffix.lower() == ".tflite":
        raise typer.BadParameter("The result is an ONNX file, so end its name in .onnx.", param_hint="--out")
    shapes = arguments.parse_shapes(shape)
    edits = preprocessing_edits(preprocess, preprocess_input or (), layout)
    settings = Settings(
        precision, layout, shapes, opset, from_value or (), to_value or (), narrow_io, tolerance, check, edits
    )
    conversion = Conversion(model, settings)
    data_files, report = conversion.model.data_files, conversion.report
    samples = [arguments.gather_feeds(conversion.model, sample, None, sample_preprocess, 0)] if sample else []
    conversion.finish(samples)
    if as_json:
        print_json(asdict(report))
    else:
        _show(report)
    for warning in (*report.warnings, *(report.failures if force else ())):
        print("warning:", printable(warning), file=sys.stderr)
    if not force:
        report.raise_failures()
    _spare_input(
        Path(model), data_files, out, external_data or report.after.weight_bytes > MAX_EMBEDDED_BYTES
    )
    save_model(conversion.model, out, external_data or None)
    if not as_json:
        say(f"Wrote {out}.")


def _spare_input(source: Path, data_files: frozenset[Path], out: Path, has_data: bool) -> None:
    """A model that was renamed still reads the data file of its old name, which the output might take."""
    targets = [out, out.with_name(f"{out.name}.data")] if has_data else [out]
    for target in targets if out.resolve() != source.resolve() else ():
        if target.resolve() in data_files:
            raise ConversionError(
                f"{target} holds the weights of {source}. Choose another name for the output."
            )


def _show(report: Report) -> None:
    before, after = report.before, report.after
    counts = {
        op: (before.operators.get(op, 0), after.operators.get(op, 0))
        for op in before.operators | after.operators
    }
    rows = [(op, old, new) for op, (old, new) in counts.items() if old != new]
    rows += [
        ("all nodes", before.nodes, after.nodes),
        ("weight bytes", before.weight_bytes, after.weight_bytes),
    ]
    print_table(
        ["", "before", "after"],
        ([name, f"{old:,}", f"{new:,}"] for name, old, new in rows),
        ["before", "after"],
    )
    say()
    if report.errors:
        print_table(
            ["output", "error"], ([name, f"{error:.2e}"] for name, error in report.errors.items()), ["error"]
        )
        say()
        if report.tolerance is None:
            say("Checked on generated inputs, which exaggerate rounding. Use --sample to judge the error.")
        else:
            say(f"Checked on the {report.checked_on}, at a tolerance of {report.tolerance:g}.")
    for note in report.notes:
        say(note)
