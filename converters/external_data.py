"""Tensors whose bytes lie in files beside the model."""

import mmap
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx

from onnx_exec.errors import ModelError

# Each mapping holds a file descriptor, and some exporters write one file per tensor.
SMALLEST_MAPPED_FILE = 1 << 20

# From a tensor's relative location to the file that holds it.
Locate = Callable[[str], Path]


def beside(model_path: Path) -> Locate:
    """Files in the model's folder or, as in a Hugging Face cache, in that of the file it links to."""
    folders = [model_path.parent.resolve(), model_path.resolve().parent]

    def locate(location: str) -> Path:
        named = [folder / location for folder in folders]
        path = next((path for path in named if path.exists()), named[0]).resolve()
        if not any(path.is_relative_to(folder) for folder in folders):
            raise ValueError(
                f"its data file {location!r} leads to {path}, outside the model's folder. "
                "Put the file itself beside the model"
            )
        return path

    return locate


def nowhere(location: str) -> Path:
    raise ValueError(
        f"its data is in the file {location!r}, but the model was not given as a file. Pass the model's path"
    )


class ExternalData:
    """Maps each data file once. A fault is a ValueError, to which the caller adds the tensor's name."""

    def __init__(self, locate: Locate = nowhere) -> None:
        self._locate = locate
        self._files: dict[str, tuple[Path, memoryview]] = {}

    def paths(self) -> frozenset[Path]:
        return frozenset(path for path, _ in self._files.values())

    def read(self, tensor: onnx.TensorProto, size: int) -> memoryview:
        """The `size` bytes of a tensor, read-only and not copied."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), int(fields.get("offset") or 0)
        if location not in self._files:
            self._files[location] = self._open(location, size)
        path, data = self._files[location]
        length = int(fields.get("length") or 0) or size
        if length != size:
            raise ValueError(f"its shape takes {size} bytes, but the model gives it {length} bytes of {path}")
        if offset < 0 or offset + size > len(data):
            raise ValueError(
                f"it needs {size} bytes from offset {offset} of {path}, which has only {len(data)} bytes. "
                "Copy or download that file again"
            )
        return data[offset : offset + size]

    def _open(self, location: str, size: int) -> tuple[Path, memoryview]:
        if not isinstance(location, str) or not location:
            raise ValueError("it is marked as external data, but names no file")
        if PureWindowsPath(location).anchor or _climbs_out(location):
            raise ValueError(
                f"its data file {location!r} is an absolute path or outside the model's folder. "
                "Save the model again with its data beside it"
            )
        try:
            path = self._locate(location)
            if not path.is_file():
                raise ValueError(f"its {size} bytes belong in {path}, which is missing. Copy that file too")
            if path.stat().st_size < SMALLEST_MAPPED_FILE:
                return path, memoryview(path.read_bytes())
            with path.open("rb") as file:
                return path, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, RuntimeError) as error:  # A loop of links is a RuntimeError.
            raise ModelError(f"The model's data file {location!r} cannot be read: {error}") from error


def _climbs_out(location: str) -> bool:
    depth = 0
    for part in PurePosixPath(location.replace("\\", "/")).parts:
        depth += -1 if part == ".." else 1
        if depth < 0:
            return True
    return False
