"""Many image files: finding them, and decoding them while a model runs."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from onnx_exec.converters.load import ModelSource, load_model
from onnx_exec.errors import Error, InputError
from onnx_exec.runtime.device import Device
from onnx_exec.samples import Shapes
from onnx_exec.session import InferenceSession
from onnx_exec.vision.preprocessing import add_preprocessing, image_input, settled_shape
from onnx_exec.vision.presets import Preset

DEFAULT_BATCH = 16
# Formats that Pillow recognises, but that are not pictures which it can decode by itself.
_NOT_PICTURES = frozenset({"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"})


@cache
def _suffixes() -> frozenset[str]:
    known = Image.registered_extensions()
    readable = {*Image.OPEN, "MPO"} - _NOT_PICTURES
    # Phones write these. Without a plug-in they are reported as unreadable, not passed over.
    return frozenset({".heic", ".heif", *(suffix for suffix, kind in known.items() if kind in readable)})


def is_image_name(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _suffixes()


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The files with an image's suffix in a folder and below it, sorted. Hidden ones are left out."""
    try:
        found = list(_images_below(Path(folder), frozenset()))
    except OSError as error:
        raise InputError(f"The folder {error.filename} cannot be read: {error.strerror}.") from error
    if not found:
        raise InputError(f"{folder} holds no images. Their names must end in .jpg, .png or the like.")
    return found


def _images_below(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, except back to a folder that this one lies in."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if path.is_dir():
            yield from _images_below(path, above | {real})
        elif is_image_name(path):
            yield path


class ImageResult(NamedTuple):
    """One file's share of each output, or else why it could not be read."""

    path: Path
    outputs: list[np.ndarray]
    error: str | None = None


class ImageSession:
    """A session with the preprocessing in its graph, so that it uploads uint8 pixels.

    `batch` is the images in a call, where the model leaves that open. `shapes` settles other open sizes.
    `precision` and `options` are those of `InferenceSession`.
    """

    def __init__(
        self,
        model: ModelSource,
        preset: str | Preset = "torch",
        device: str | Device | None = None,
        precision: str | None = None,
        *,
        batch: int | None = None,
        shapes: Shapes | None = None,
        **options: Any,
    ) -> None:
        loaded = load_model(model)
        value = image_input(loaded)
        self.input = add_preprocessing(loaded, preset, value.name, settled_shape(loaded, value, shapes or {}))
        if batch is not None and (batch < 1 or self.input.batch not in (None, batch)):
            allowed = f"is fixed at {self.input.batch}" if self.input.batch else "must be at least 1"
            raise InputError(f"A batch of {batch} was asked for, but the model's {allowed}.")
        self.batch = self.input.batch or batch or DEFAULT_BATCH
        self.session = InferenceSession(loaded, device, precision, **options)

    def run(self, images: Iterable[np.ndarray]) -> list[list[np.ndarray]]:
        """The outputs for each of some RGB images of any size."""
        fitted = [self.input.fit(image) for image in images]
        starts = range(0, len(fitted), self.batch)
        return [item for n in starts for item in self._run(fitted[n : n + self.batch], len(fitted))]

    def run_files(self, paths: Sequence[str | os.PathLike[str]]) -> Iterator[ImageResult]:
        """A result for each file, in order. Later files are decoded while the model runs."""
        for files in _read_ahead(self.input.read, [Path(path) for path in paths], self.batch):
            readable = [content for _, content in files if isinstance(content, np.ndarray)]
            outputs = iter(self._run(readable, len(paths)) if readable else ())
            for path, content in files:
                unread = isinstance(content, str)
                yield ImageResult(path, [], str(content)) if unread else ImageResult(path, next(outputs))

    def _run(self, pixels: list[np.ndarray], total: int) -> list[list[np.ndarray]]:
        """A short batch is filled up, so that one plan serves all the `total` images."""
        size = self.input.batch or min(self.batch, total)
        outputs = self.session.run(
            None, {self.input.name: np.stack(pixels + pixels[:1] * (size - len(pixels)))}
        )
        has_rows = [isinstance(x, np.ndarray) and x.shape[:1] == (size,) for x in outputs]
        if size == 1:
            return [[x[0] if rows else x for x, rows in zip(outputs, has_rows)]]
        if not all(has_rows):
            name = self.session.get_outputs()[has_rows.index(False)].name
            raise InputError(
                f"Output {name!r} does not have a row for each of {size} images. Use a batch of 1."
            )
        return [[x[n] for x in outputs] for n in range(len(pixels))]


def _give_way() -> None:
    """A CPU kernel's workers wait for each other, so a decoder that displaces one of them stalls them all."""
    if sys.platform == "linux":  # Elsewhere a priority belongs to the whole process.
        os.nice(10)


def _read_ahead(
    read: Callable[[Path], np.ndarray], paths: list[Path], batch: int
) -> Iterator[list[tuple[Path, np.ndarray | str]]]:
    """Batches of files, each with its pixels or the reason why it has none. Pillow releases the GIL."""

    def attempt(path: Path) -> tuple[Path, np.ndarray | str]:
        try:
            return path, read(path)
        except Error as error:
            return path, str(error)

    threads = min(os.cpu_count() or 1, 16)
    pool, pending = ThreadPoolExecutor(threads, "decode", _give_way), deque[Future]()
    try:
        for path in paths:
            pending.append(pool.submit(attempt, path))
            if len(pending) >= 2 * batch + threads:
                yield [pending.popleft().result() for _ in range(batch)]
        while pending:
            yield [pending.popleft().result() for _ in range(min(batch, len(pending)))]
    finally:
        pool.shutdown(cancel_futures=True)
