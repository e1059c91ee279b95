"""The switches of a session."""

from dataclasses import dataclass

from onnx_exec.errors import InputError
from onnx_exec.ir.dtypes import PRECISIONS


@dataclass(frozen=True)
class Options:
    # None computes in the declared types; "fp16" and "bf16" are mixed precision.
    precision: str | None = None
    # Off, every primitive is a step of its own.
    fuse: bool = True
    # Off, tensors keep the model's axis order instead of going channels last.
    pack: bool = True
    # On, the first step that produces NaN or infinity raises NumericError.
    check_finite: bool = False
    # Off, even a few elements' work goes to the device.
    small_work_on_host: bool = True
    # On, a GPU's tiles are chosen by timing several of them.
    tune: bool = False
    # Makes the random operators repeatable.
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in PRECISIONS:
            raise InputError(
                f"Unknown precision {self.precision!r}. Use 'fp16', 'bf16', or None for the model's own."
            )
