"""Image files, as cameras, scanners and editors write them."""

import math
import os
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from onnx_exec.errors import InputError, LimitError

type ImageSource = str | os.PathLike[str] | BinaryIO
# A large JPEG is decoded at a half, a quarter or an eighth, if that leaves this many times the pixels needed.
_DRAFT_MARGIN = 2


def load_image(source: ImageSource, alpha: bool = False) -> np.ndarray:
    """uint8 [height, width, RGB], as a viewer shows it: upright, and white where transparent.

    With `alpha`, it is RGBA instead, and stays transparent.
    """
    image = _decode(source)
    return np.array(image.convert("RGBA") if alpha else _on_white(image))


def load_cropped(source: ImageSource, size: tuple[int, int], crop: float) -> np.ndarray:
    """`load_image` and then `resize_and_crop`, without decoding more of a large JPEG than that needs."""
    return _fit(_on_white(_decode(source, math.ceil(_DRAFT_MARGIN * max(size) / crop))), size, crop)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _decode(source: ImageSource, least_side: int | None = None) -> Image.Image:
    """RGB, or RGBA if some of it may be transparent."""
    try:
        with Image.open(source) as opened:
            if least_side:
                opened.draft(None, (least_side, least_side))
            opened.load()
            ImageOps.exif_transpose(opened, in_place=True)
            image = _eight_bit(opened)
            mode = "RGBA" if image.has_transparency_data else "RGB"
            return image if image.mode == mode else image.convert(mode)
    except Image.DecompressionBombError as error:
        raise LimitError(f"The image {source} is too large: {error} Scale it down first.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{source} is not an image that Pillow reads. Save it as PNG or JPEG.") from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow reports a broken PNG as a SyntaxError.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"The image {source} cannot be read: {cause}.") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey images at 255 instead of scaling them."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its levels are not between 0 and {white}. Save it with 8 or 16 bits")
    grey = np.rint(levels * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        opacity = np.where(levels == image.info["transparency"], 0, 255).astype(np.uint8)
        return Image.fromarray(np.dstack([grey, opacity]))
    return Image.fromarray(grey)


def resize_and_crop(image: np.ndarray, size: tuple[int, int], crop: float = 1.0) -> np.ndarray:
    """The middle of a uint8 image at `size` (height, width), undistorted. `crop` is the share kept."""
    if min(size) < 1 or not 0 < crop <= 1:
        raise InputError(f"An image cannot be cut to size {size} with crop {crop}, which must be in (0, 1].")
    return _fit(Image.fromarray(image), size, crop)


def _fit(picture: Image.Image, size: tuple[int, int], crop: float) -> np.ndarray:
    return np.array(ImageOps.fit(picture, size[::-1], Image.Resampling.BICUBIC, bleed=(1 - crop) / 2))
