"""What a conversion is asked to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from onnx_exec.converters.onnx_schemas import NEWEST_OPSETS
from onnx_exec.errors import InputError
from onnx_exec.ir.dtypes import PRECISIONS
from onnx_exec.ir.graph import Model

# Earlier opsets cannot cast to bfloat16.
BFLOAT16_OPSET = 13
OLDEST_OPSET = 7


@dataclass(frozen=True)
class Settings:
    """`onnx_exec.convert` explains the fields."""

    precision: str | None = None
    layout: str | None = None
    shapes: Mapping[str, Sequence[int] | int] = field(default_factory=dict)
    opset: int | None = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    narrow_io: bool = False
    tolerance: float | None = None
    check: bool = True
    # Further changes to what the model takes or returns, such as preprocessing. They are made last, and
    # before the model is first run, so the check covers the simplification of the nodes that they add.
    edits: Sequence[Callable[[Model], None]] = ()

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"Unknown precision {self.precision!r}. Use 'fp16', 'bf16' or None.")
        if self.layout not in (None, "nchw", "nhwc"):
            raise InputError(f"Unknown layout {self.layout!r}. Use 'nchw', 'nhwc' or None.")
        if self.narrow_io and not self.precision:
            raise InputError("Narrow inputs and outputs need a precision. Give fp16 or bf16 as well.")
        if isinstance(self.inputs, str) or isinstance(self.outputs, str):
            raise InputError("The inputs and outputs to cut at are lists of names, not one string.")
        if not isinstance(self.shapes, Mapping):
            raise InputError("The shapes are a dict from names to sizes, such as {'x': [1, 3, 224, 224]}.")
        oldest, newest = BFLOAT16_OPSET if self.precision == "bf16" else OLDEST_OPSET, NEWEST_OPSETS[""]
        if self.opset is not None and self.opset not in range(oldest, newest + 1):
            raise InputError(
                f"Opset {self.opset!r} cannot be written here. Use one from {oldest} to {newest}."
            )


def preprocessing_edits(
    preset: Any, names: Sequence[str], layout: str | None
) -> list[Callable[[Model], None]]:
    """The edits that make the named inputs, or else the image input, take uint8 pixels."""
    if isinstance(names, str) or (names and preset is None):
        raise InputError("The inputs to preprocess are a list of names, and need a preset as well.")
    if preset is None:
        return []
    from onnx_exec.vision.preprocessing import bake

    return [partial(bake, preset=preset, names=names, layout=layout)]
