"""The ways in which networks expect pixels to be scaled."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_exec.errors import InputError

PerChannel = float | Sequence[float]


@dataclass(frozen=True)
class Preset:
    """(pixel / scale - mean) / deviation, with the channels in the order that the model takes."""

    scale: float = 1
    mean: PerChannel = 0
    deviation: PerChannel = 1
    bgr: bool = False
    # The share of the image that the centre crop keeps: 224 of 256 pixels.
    crop: float = 0.875

    def __post_init__(self) -> None:
        for name, counts in (("scale", (1,)), ("mean", (1, 3)), ("deviation", (1, 3)), ("crop", (1,))):
            numbers = np.asarray(getattr(self, name))
            if (
                numbers.dtype.kind not in "iuf"
                or numbers.size not in counts
                or not np.isfinite(numbers).all()
            ):
                wanted = "one finite number" + ", or one for each of 3 channels" * (3 in counts)
                raise InputError(f"The {name} is {getattr(self, name)!r}, but must be {wanted}.")
        if not (self.scale and np.all(self.deviation)):
            raise InputError("Pixels are divided by the scale and the deviation, so neither can be 0.")
        if not 0 < self.crop <= 1:
            raise InputError(f"The crop is {self.crop}, but is the share of the image to keep, in (0, 1].")

    @staticmethod
    def torch(
        mean: PerChannel = (0.485, 0.456, 0.406), deviation: PerChannel = (0.229, 0.224, 0.225)
    ) -> "Preset":
        """RGB from 0 to 1, less a mean and over a deviation."""
        return Preset(255, mean, deviation)

    @staticmethod
    def tensorflow(low: float = -1, high: float = 1) -> "Preset":
        """RGB, with 0 to 255 mapped onto `low` to `high`."""
        if np.ndim(low) or np.ndim(high) or not low < high:
            raise InputError(f"low and high are one number each, and low the smaller, not {low} and {high}.")
        return Preset(255 / (high - low), -low)

    @staticmethod
    def caffe(mean: PerChannel = (103.939, 116.779, 123.68), scale: float = 1) -> "Preset":
        """BGR from 0 to 255, less a mean in that order, and times `scale`."""
        if np.ndim(scale) or not scale:
            raise InputError(f"The scale is {scale}, but must be one number other than 0.")
        return Preset(1, mean, 1 / scale, bgr=True)

    def gain_and_offset(self, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """The formula as pixel * gain + offset. A grey image takes the average mean and deviation."""
        mean, deviation = (
            np.broadcast_to(np.ravel(numbers), 3) if channels == 3 else np.mean(numbers).reshape(1)
            for numbers in (self.mean, self.deviation)
        )
        return 1 / (self.scale * deviation), -mean / deviation


_STYLES: dict[str, Any] = {"torch": Preset.torch, "tensorflow": Preset.tensorflow, "caffe": Preset.caffe}


def as_preset(preset: str | Preset) -> Preset:
    """Text is a style and then any of its values, such as "caffe:mean=104,117,123:scale=0.017:crop=1"."""
    if isinstance(preset, Preset):
        return preset
    style, *settings = str(preset).split(":")
    if style not in _STYLES:
        raise InputError(f"Unknown preprocessing {style!r}. Use one of {', '.join(_STYLES)}.")
    names = [*inspect.signature(_STYLES[style]).parameters, "crop"]
    values: dict[str, Any] = {}
    for setting in settings:
        name, _, text = setting.partition("=")
        if name not in names or name in values:
            raise InputError(f"{style} takes {', '.join(names)}, once each. It cannot take {setting!r}.")
        try:
            numbers = tuple(map(float, text.split(",")))
        except ValueError as error:
            raise InputError(f"{setting!r} is not like {name}=0.5. Separate numbers by commas.") from error
        values[name] = numbers[0] if len(numbers) == 1 else numbers
    crop = values.pop("crop", Preset.crop)
    return replace(_STYLES[style](**values), crop=crop)
