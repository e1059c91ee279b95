"""The converter's Python way in."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from onnx_exec.conversion.pipeline import Conversion
from onnx_exec.conversion.settings import Settings, preprocessing_edits
from onnx_exec.converters.load import ModelSource
from onnx_exec.converters.onnx_export import export_model

if TYPE_CHECKING:
    from onnx_exec.vision import Preset


def convert(
    model: ModelSource,
    precision: str | None = None,
    layout: str | None = None,
    shapes: Mapping[str, Sequence[int] | int] | None = None,
    *,
    opset: int | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    narrow_io: bool = False,
    preprocess: "str | Preset | None" = None,
    preprocess_inputs: Sequence[str] = (),
    samples: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
    tolerance: float | None = None,
    check: bool = True,
    force: bool = False,
) -> onnx.ModelProto:
    """Simplify an ONNX or TFLite model, check the result, and return it as standard ONNX.

    `precision` is "fp16" or "bf16". Inputs and outputs keep their types unless `narrow_io` is set.
    `layout` is "nchw" or "nhwc", for the 4-D inputs and outputs.
    `shapes` gives inputs their shapes, or named sizes their values.
    `inputs` and `outputs` name the values to cut the model at.
    `preprocess` is a `vision.Preset` or its name. The image input, or those in `preprocess_inputs`, then
    takes uint8 RGB pixels, as NHWC unless `layout` says otherwise.
    `samples` is a dict of inputs for the converted model, or a list of them. Both models run on these, or
    else on generated inputs, unless `check` is off. A failed check raises `ConversionError`, or with
    `force` only warns. `tolerance` is the relative L2 error allowed, in place of the precision's own.
    """
    edits = preprocessing_edits(preprocess, preprocess_inputs, layout)
    settings = Settings(
        precision, layout, shapes or {}, opset, inputs, outputs, narrow_io, tolerance, check, edits
    )
    conversion = Conversion(model, settings)
    conversion.finish([samples] if isinstance(samples, Mapping) else samples)
    if not force:
        conversion.report.raise_failures()
    for message in (*conversion.report.warnings, *conversion.report.failures):
        warnings.warn(message, stacklevel=2)
    return export_model(conversion.model)
