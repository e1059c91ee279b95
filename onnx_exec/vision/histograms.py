"""How often each level occurs in an image."""

from functools import lru_cache
from typing import Any

import numpy as np

from onnx_exec.converters.builder import Builder
from onnx_exec.errors import InputError
from onnx_exec.ir.graph import Value
from onnx_exec.runtime.device import Device, DeviceTensor
from onnx_exec.runtime.discovery import select
from onnx_exec.session import InferenceSession

LEVELS = 256


def histogram(image: np.ndarray | DeviceTensor, device: str | Device | None = None) -> np.ndarray:
    """int64 [channels, 256] for uint8 [height, width, channels], or [256] for uint8 [height, width].

    A device tensor is counted where it is.
    """
    pixels: Any = image if isinstance(image, DeviceTensor) else np.asarray(image)
    if pixels.dtype != np.uint8 or len(pixels.shape) not in (2, 3):
        raise InputError(
            f"A histogram needs uint8[height, width] or uint8[height, width, channels], not "
            f"{pixels.dtype}{list(pixels.shape)}. Scale the levels to 0..255 first."
        )
    chosen = pixels.device if isinstance(pixels, DeviceTensor) and device is None else select(device)
    channels = tuple(pixels.shape[2:])
    if 0 in pixels.shape:
        return np.zeros((*channels, LEVELS), np.int64)
    (counts,) = _session(chosen, channels).run(None, {"image": pixels})
    return counts.reshape(*channels, LEVELS)


@lru_cache(maxsize=8)
def _session(device: Device, channel_axis: tuple[int, ...]) -> InferenceSession:
    """The graph is a scatter that adds ones, which the compiler gives its histogram kernel."""
    build, channels = Builder(), channel_axis[0] if channel_axis else 1
    image = Value("image", np.dtype(np.uint8), ("height", "width", *channel_axis))
    levels = build.transpose(build.cast(build.reshape(image, [-1, channels]), np.int32), [1, 0])
    ones = build("Expand", 1, build("Shape", levels))
    counts = build(
        "ScatterElements", np.zeros((channels, LEVELS), np.int64), levels, ones, axis=1, reduction="add"
    )
    model = build.model([image], {Value("counts", np.dtype(np.int64)): counts}, "histogram")
    return InferenceSession(model, device)
