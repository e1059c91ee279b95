"""ImageDecoder, through Pillow."""

import io

import numpy as np

from onnx_exec.errors import InputError, LimitError
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op

# The formats that the standard lists. Pillow's PPM reader covers the whole portable family.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@op("ImageDecoder", 20)
def image_decoder(encoded: Array, *, pixel_format: str = "RGB") -> Array:
    from PIL import Image

    mode = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}[pixel_format]
    try:
        with Image.open(io.BytesIO(np.asarray(encoded).tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert(mode)))
    except Image.DecompressionBombError as error:
        raise LimitError(f"ImageDecoder was given too large an image: {error}") from error
    except OSError as error:
        raise InputError(f"ImageDecoder takes a whole {', '.join(_FORMATS)} file: {error}") from error
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
