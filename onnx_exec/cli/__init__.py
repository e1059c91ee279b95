"""The `onnx-exec` command. Results go to standard output, and progress and refusals to standard error."""

import io
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from onnx_exec.cli.bench import bench
from onnx_exec.cli.compare import compare
from onnx_exec.cli.conformance import conformance
from onnx_exec.cli.convert import convert
from onnx_exec.cli.devices import devices
from onnx_exec.cli.display import printable
from onnx_exec.cli.inspect import inspect
from onnx_exec.cli.profile import profile
from onnx_exec.cli.run import run
from onnx_exec.cli.validate import validate
from onnx_exec.errors import Error

COMMANDS = (
    run,
    convert,
    inspect,
    profile,
    bench,
    compare,
    validate,
    devices,
    conformance,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in COMMANDS:
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"onnx-exec {version('onnx-exec')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run and convert ONNX and TFLite models, on generated OpenCL kernels or NumPy."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 for success, 1 for a failure, and 2 for a wrong call."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names and labels may not fit the locale.
    try:
        app(arguments, prog_name="onnx-exec")
    except (Error, OSError, MemoryError) as error:
        lines = (str(error) or "This machine has run out of memory.").split("\n")
        print("error:", "\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(1)
