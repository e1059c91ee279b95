"""Photographs and scans, prepared as each image model expects."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from models.cache import cached, from_wheel

PHOTOGRAPH = Path(__file__).with_name("chelsea.png")
"""Chelsea the cat, by Stefan van der Walt (CC0). The classifiers call it class 285, Egyptian cat."""

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)

Size = int | tuple[int, int]
"""The side of a square, or height and width."""


def _scikit_image(file_name: str) -> Image.Image:
    return Image.open(cached(file_name, from_wheel("scikit-image", "0.26.0", f"skimage/data/{file_name}")))


def _pixels(image: Image.Image, batch: int, size: Size, border: float = 0) -> np.ndarray:
    """Centre crops as NHWC in [0, 1]. Each is shifted from the last, so that mixed-up rows show."""
    height, width = (size, size) if isinstance(size, int) else size
    crop = ImageOps.fit(image.convert("RGB"), (width, height), Image.Resampling.BICUBIC, bleed=border)
    pixels = np.asarray(crop, np.float32) / 255
    return np.stack([np.roll(pixels, 3 * row, axis=1) for row in range(batch)])


def _channels_first(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def imagenet(batch: int, size: Size = 224, dtype: type = np.float32) -> dict[str, np.ndarray]:
    pixels = _pixels(Image.open(PHOTOGRAPH), batch, size, border=1 / 16)
    return {"input": _channels_first((pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION).astype(dtype)}


def page(batch: int, size: Size = (320, 480)) -> dict[str, np.ndarray]:
    """A scanned page. The detector needs sides that are multiples of 32."""
    return {"x": _channels_first(_pixels(_scikit_image("page.png"), batch, size) * 2 - 1)}


def line_of_text(batch: int, size: Size = (48, 320)) -> dict[str, np.ndarray]:
    """That page's heading. The recogniser needs a height of 48."""
    heading = _scikit_image("page.png").crop((0, 0, 300, 45))
    return {"x": _channels_first(_pixels(heading, batch, size) * 2 - 1)}


def portrait(input_name: str, side: int, lowest: float, batch: int) -> dict[str, np.ndarray]:
    """NASA's portrait of Eileen Collins, as NHWC in [lowest, 1]."""
    return {input_name: _pixels(_scikit_image("astronaut.png"), batch, side) * (1 - lowest) + lowest}
