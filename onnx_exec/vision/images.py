"""Image files, as cameras, scanners and editors write them."""

import os
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from onnx_exec.errors import InputError, LimitError


def load_image(source: str | os.PathLike[str] | BinaryIO) -> np.ndarray:
    """uint8 [height, width, RGB], as a viewer shows it: upright, and white where transparent."""
    try:
        with Image.open(source) as opened:
            image = _eight_bit(ImageOps.exif_transpose(opened))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.array(image.convert("RGB"))
    except Image.DecompressionBombError as error:
        raise LimitError(f"The image {source} is too large: {error} Scale it down first.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{source} is not an image that Pillow reads. Save it as PNG or JPEG.") from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow reports a broken PNG as a SyntaxError.
        raise InputError(f"The image {source} cannot be read: {error}.") from error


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
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def resize_and_crop(image: np.ndarray, size: tuple[int, int], crop: float = 1.0) -> np.ndarray:
    """The middle of a uint8 image at `size` (height, width), undistorted. `crop` is the share kept."""
    if min(size) < 1 or not 0 < crop <= 1:
        raise InputError(f"An image cannot be cut to size {size} with crop {crop}, which must be in (0, 1].")
    picture = Image.fromarray(image)
    return np.array(ImageOps.fit(picture, size[::-1], Image.Resampling.BICUBIC, bleed=(1 - crop) / 2))
