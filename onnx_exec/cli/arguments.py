"""The arguments that several commands share, and the feeds that they describe."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from onnx_exec.errors import InputError
from onnx_exec.input_files import read_inputs
from onnx_exec.ir.dtypes import FLOAT32
from onnx_exec.ir.graph import Model, Value
from onnx_exec.samples import sample_inputs
from onnx_exec.vision.images import load_image
from onnx_exec.vision.preprocessing import add_preprocessing, preprocess, preset_for, settled_shape
from onnx_exec.vision.presets import as_preset


def checked_preset(text: str | None) -> str | None:
    try:
        if text is not None:
            as_preset(text)
    except InputError as error:
        raise typer.BadParameter(str(error)) from error
    return text


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An .onnx or .tflite file, or hf://owner/repo/file.")
]
InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="FILE or NAME=FILE, each an .npy, .npz, .pb or image file. With none, inputs are generated.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", "-d", help="auto, gpu, cpu, numpy, or an id or part of a name from `devices`."),
]
PrecisionOption = Annotated[
    Literal["fp16", "bf16"] | None, typer.Option(help="Mixed precision, in place of the model's own types.")
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=SIZES", help="An input's shape (x=1,3,224,224) or a named size (batch=8)."
    ),
]
PreprocessOption = Annotated[
    str,
    typer.Option(
        metavar="PRESET",
        callback=checked_preset,
        help="How images are normalised: torch, tensorflow or caffe, with any values, as in torch:mean=0.5.",
    ),
]
BatchOption = Annotated[
    int | None, typer.Option(min=1, help="The images of a folder in one call, if the model leaves that open.")
]
SeedOption = Annotated[int, typer.Option(min=0, help="Seeds the generated inputs and the random operators.")]
FuseOption = Annotated[bool, typer.Option(help="Fuse operators into larger kernels.")]
PackOption = Annotated[bool, typer.Option(help="Keep tensors channels last between kernels.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        parts = re.fullmatch(r"(.+)=[\[(]?((?:\s*\d{1,18}\s*(?:[,x]|(?=[\])]?$)))*)[\])]?", text)
        if not parts:
            raise typer.BadParameter(f"{text!r} is not like x=1,3,224,224 or batch=8.", param_hint="--shape")
        shapes[parts[1]] = tuple(int(size) for size in re.findall(r"\d+", parts[2]))
    return shapes


def gather_feeds(
    model: Model,
    inputs: list[str] | None,
    shapes: list[str] | None,
    preset: str,
    seed: int,
    as_pixels: bool = False,
) -> dict[str, Any]:
    """The feeds in the files given or, with no files, generated ones. The two are never mixed.

    With `as_pixels`, images stay uint8, and the model is changed to preprocess them.
    """
    wanted = parse_shapes(shapes)
    if not inputs:
        return sample_inputs(model.graph, wanted, seed=seed)
    settled = {value: settled_shape(model, value, wanted) for value in model.graph.inputs}

    def read_image(path: Path, value: Value) -> Any:
        if as_pixels:
            return add_preprocessing(model, preset, value.name, settled[value]).read(path)[None]
        dtype = FLOAT32 if value.dtype is None else value.dtype
        return preprocess(load_image(path), preset_for(model, value, preset), settled[value] or (), dtype)

    return read_inputs(inputs, model.graph, read_image)
