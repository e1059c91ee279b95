"""From pixels to what a network was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from onnx_exec.errors import InputError
from onnx_exec.ir import dtypes
from onnx_exec.ir.printer import format_shape
from onnx_exec.vision.images import resize_and_crop

DEFAULT_SIDE = 224


@dataclass(frozen=True)
class Preset:
    """(pixel / scale - mean) / deviation, with the channels in the order that the model takes."""

    scale: float
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    bgr: bool = False
    # The share of the image that the centre crop keeps: 224 of 256 pixels.
    crop: float = 0.875


PRESETS = {
    "torch": Preset(255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "tensorflow": Preset(127.5, (1, 1, 1), (1, 1, 1)),
    "caffe": Preset(1, (103.939, 116.779, 123.68), (1, 1, 1), bgr=True),
}


def preprocess(
    image: np.ndarray,
    preset: str | Preset = "torch",
    shape: Sequence[Any] = (1, 3, DEFAULT_SIDE, DEFAULT_SIDE),
    dtype: npt.DTypeLike = np.float32,
) -> np.ndarray:
    """A batch of one image, for an input of this declared shape, NCHW or NHWC.

    A side that is not a number is 224. An integer input is not normalised: it gets the pixels, less 128
    for int8.
    """
    if isinstance(preset, str):
        if preset not in PRESETS:
            raise InputError(f"Unknown preprocessing {preset!r}. Use one of {', '.join(PRESETS)}.")
        preset = PRESETS[preset]
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise InputError(f"An image is uint8[height, width, 3], not {image.dtype}{list(image.shape)}.")
    axis = _channel_axis(shape)
    sides = shape[2:] if axis == 1 else shape[1:3]
    height, width = (side if isinstance(side, int) else DEFAULT_SIDE for side in sides)
    pixels = resize_and_crop(image, (height, width), preset.crop)
    mean, deviation = np.array(preset.mean, np.float32), np.array(preset.deviation, np.float32)
    if shape[axis] == 1:
        pixels = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
        mean, deviation = mean.mean(keepdims=True), deviation.mean(keepdims=True)
    values: np.ndarray = (pixels[..., ::-1] if preset.bgr else pixels).astype(np.float32)
    if dtypes.is_float(np.dtype(dtype)):
        values = (values / preset.scale - mean) / deviation
    elif np.dtype(dtype) == np.int8:
        values -= 128
    return np.ascontiguousarray(np.moveaxis(values[None], 3, axis), dtype)


def _channel_axis(shape: Sequence[Any]) -> int:
    if len(shape) == 4:
        for axis, channels in ((1, 3), (3, 3), (1, 1), (3, 1)):
            if shape[axis] == channels:
                return axis
        if not isinstance(shape[1], int):
            return 1
    raise InputError(
        f"An input of shape {format_shape(shape)} does not take an image, which needs NCHW or NHWC with "
        "1 or 3 channels. Pass an array instead."
    )
