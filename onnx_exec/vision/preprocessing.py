"""From pixels to what a network was trained on, as nodes at the start of its graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from onnx_exec.converters.builder import Builder, permutation
from onnx_exec.errors import InputError, ModelError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Dim, Model, Value
from onnx_exec.ir.printer import format_shape, format_type
from onnx_exec.samples import OPEN_IMAGE_SIDE, Shapes, resolve_shapes, with_sizes
from onnx_exec.session import InferenceSession
from onnx_exec.vision.images import ImageSource, load_cropped, resize_and_crop
from onnx_exec.vision.presets import Preset, as_preset

UINT8 = np.dtype(np.uint8)
# The first opset whose arithmetic broadcasts, and the first whose Slice can run backwards.
_BROADCASTING_OPSET, _SLICE_STEPS_OPSET = 7, 10
# A model's metadata has this key, followed by an input's name, once that takes pixels. It holds the crop.
_CROP_KEY = "onnx_exec.crop:"


@dataclass(frozen=True)
class PixelInput:
    """An input that takes uint8 images. `batch` is None if the model leaves it open."""

    name: str
    batch: int | None
    size: tuple[int, int]
    channels: int
    crop: float

    def fit(self, image: np.ndarray) -> np.ndarray:
        """uint8 [height, width, channels] for this input, from an RGB image of any size."""
        if not isinstance(image, np.ndarray) or image.dtype != UINT8 or image.shape[2:] != (3,):
            given = (
                f"{image.dtype}{list(image.shape)}" if isinstance(image, np.ndarray) else type(image).__name__
            )
            raise InputError(f"An image is uint8[height, width, 3], not {given}.")
        return self._with_channels(resize_and_crop(image, self.size, self.crop))

    def read(self, source: ImageSource) -> np.ndarray:
        """The same, from a file."""
        return self._with_channels(load_cropped(source, self.size, self.crop))

    def _with_channels(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if self.channels == 3 else np.array(Image.fromarray(pixels).convert("L"))[..., None]


def _layout(shape: Sequence[Any] | None) -> tuple[str, int] | None:
    """The layout and the channels of an input that can take an image."""
    if shape is None or len(shape) != 4:
        return None
    for layout, channels in (("nchw", 3), ("nhwc", 3), ("nchw", 1), ("nhwc", 1)):
        if shape[layout.index("c")] == channels:
            return layout, channels
    return None if isinstance(shape[1], int) else ("nchw", 3)


def image_input(model: Model, name: str | None = None) -> Value:
    """The input of that name, or else the only one that looks like an image."""
    inputs = [value for value in model.graph.inputs if value not in model.graph.defaults]
    if name is not None:
        found = [value for value in model.graph.inputs if value.name == name]
    else:
        images = {value: layout[1] for value in inputs if (layout := _layout(value.shape))}
        found = [value for value in images if images[value] == 3] or list(images) or inputs
    if len(found) != 1:
        fault = f"has no input {name!r}" if name is not None else "does not have just one image input"
        listed = ", ".join(f"{value.name!r} {format_type(value)}" for value in inputs)
        raise InputError(f"The model {fault}. Name one of its inputs: {listed}.")
    return found[0]


def settled_shape(model: Model, value: Value, shapes: Shapes) -> tuple[Dim, ...] | None:
    """An input's shape, with the sizes that `shapes` gives."""
    known, sizes = resolve_shapes(model.graph, shapes, {})
    return known.get(value, with_sizes(value, sizes))


def takes_pixels(model: Model, value: Value) -> bool:
    """Whether the model already preprocesses this input."""
    return value.dtype == UINT8 and _CROP_KEY + value.name in model.metadata


def preset_for(model: Model, value: Value, preset: str | Preset) -> Preset:
    """What is still to be done for an input: `preset`, or only the crop if the model does the rest."""
    if not takes_pixels(model, value):
        return as_preset(preset)
    try:
        return Preset(crop=float(model.metadata[_CROP_KEY + value.name]))
    except ValueError as error:
        raise ModelError(
            f"The model's metadata {_CROP_KEY + value.name!r} must be a number in (0, 1]."
        ) from error


def add_preprocessing(
    model: Model,
    preset: str | Preset = "torch",
    name: str | None = None,
    shape: tuple[Dim, ...] | None = None,
    layout: str = "nhwc",
) -> PixelInput:
    """Make an input of the model take uint8 RGB pixels in `layout`. `shape` stands in for its declared one.

    An integer input is not normalised: it gets the pixels, less 128 for int8.
    """
    old = image_input(model, name)
    preset, shape = preset_for(model, old, preset), old.shape if shape is None else shape
    found = _layout(shape)
    if not (found and shape) or old.containers or old.dtype in (dtypes.STRING, dtypes.BOOL):
        raise InputError(
            f"Input {old.name!r} is {format_type(replace(old, shape=shape))}, but an image "
            "needs numbers in NCHW or NHWC, with 1 or 3 channels. Give its shape, or pass an array instead."
        )
    own_layout, channels = found
    sizes = dict(zip(own_layout, shape), c=channels)
    pixels = Value(old.name, UINT8, tuple(sizes[letter] for letter in layout))
    build, graph = Builder(), model.graph
    opset = max(model.opsets.setdefault("", 13), _BROADCASTING_OPSET)
    x = _reverse_channels(build, pixels, layout.index("c"), opset) if preset.bgr and channels == 3 else pixels
    x = build.transpose(x, permutation(layout, own_layout))
    x = _normalise(build, x, preset, own_layout, channels, dtypes.FLOAT32 if old.dtype is None else old.dtype)
    graph.substitute({old: x})
    graph.inputs[graph.inputs.index(old)] = pixels
    graph.defaults.pop(old, None)
    graph.nodes[:0] = [replace(node, opset=opset) for node in build.nodes]
    model.metadata[_CROP_KEY + old.name] = str(preset.crop)
    batch, height, width = (size if isinstance(size := sizes[letter], int) else None for letter in "nhw")
    return PixelInput(
        old.name, batch, (height or OPEN_IMAGE_SIDE, width or OPEN_IMAGE_SIDE), channels, preset.crop
    )


def _reverse_channels(build: Builder, x: Value, axis: int, opset: int) -> Value:
    """A Slice is a view, and so costs nothing."""
    return build.flip(x, [axis]) if opset >= _SLICE_STEPS_OPSET else build("Gather", x, [2, 1, 0], axis=axis)


def _normalise(
    build: Builder, x: Value, preset: Preset, layout: str, channels: int, dtype: np.dtype
) -> Value:
    """Narrow floats are worked out in float32, and rounded once."""
    if dtype == UINT8:
        return x
    wide = dtypes.widened(dtype) if dtypes.is_float(dtype) else dtypes.FLOAT32
    x = build.cast(x, wide)
    if dtypes.is_float(dtype):
        per_channel = (channels, 1, 1) if layout == "nchw" else (channels,)
        gain, offset = (
            numbers.astype(wide).reshape(per_channel) for numbers in preset.gain_and_offset(channels)
        )
        x = build("Mul", x, gain) if (gain != 1).any() else x
        x = build("Add", x, offset) if offset.any() else x
    elif dtype == np.int8:
        x = build("Sub", x, np.float32(128))
    return x if dtype == wide else build.cast(x, dtype)


def preprocess(
    image: np.ndarray,
    preset: str | Preset = "torch",
    shape: Sequence[Any] = (1, 3, OPEN_IMAGE_SIDE, OPEN_IMAGE_SIDE),
    dtype: npt.DTypeLike = np.float32,
) -> np.ndarray:
    """A batch of one image for an input of this declared shape, from the same nodes run on the host."""
    if _layout(shape) is None:
        raise InputError(
            f"An input of shape {format_shape(shape)} does not take an image, which needs NCHW or NHWC with "
            "1 or 3 channels. Pass an array instead."
        )
    value, build = Value("image", np.dtype(dtype), (1, *shape[1:])), Builder()
    model = build.model([value], {Value("batch", value.dtype): build("Identity", value)}, "preprocessing")
    pixels = add_preprocessing(model, preset).fit(image)
    return np.ascontiguousarray(InferenceSession(model, "numpy").run(None, {"image": pixels[None]})[0])


def bake(model: Model, preset: str | Preset, names: Sequence[str] = (), layout: str | None = None) -> None:
    """The converter's edit, for the named inputs or else the image input."""
    for value in [image_input(model, name) for name in dict.fromkeys(names)] or [image_input(model)]:
        if takes_pixels(model, value):
            raise InputError(f"The model already preprocesses {value.name!r}. Convert the original instead.")
        add_preprocessing(model, preset, value.name, layout=layout or "nhwc")
