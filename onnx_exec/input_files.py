"""Feeds from .npy, .npz and .pb files."""

import tokenize
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx_exec.converters.external_data import ExternalData, beside
from onnx_exec.converters.onnx_values import read_tensor
from onnx_exec.errors import InputError, LimitError, ModelError
from onnx_exec.ir.graph import Graph, Value

ARRAY_SUFFIXES = (".npy", ".npz", ".pb")
_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    DecodeError,
    ModelError,
)

Reader = Callable[[Path, Value], Any]


def read_inputs(
    arguments: Sequence[str | Path], graph: Graph, read_other: Reader | None = None
) -> dict[str, Any]:
    """Each argument is FILE or NAME=FILE. An .npz names its arrays, and a .pb may name its tensor.

    Files with no name fill the remaining inputs in order. `read_other` reads other kinds of file.
    """
    inputs = {value.name: value for value in graph.inputs}
    feeds: dict[str, Any] = {}
    unnamed = []

    def add(name: str, content: Any) -> None:
        if name not in inputs or name in feeds:
            fault = "is given twice" if name in feeds else "is not an input"
            raise InputError(f"{name!r} {fault}. The model's inputs are {list(inputs)}.")
        feeds[name] = content

    for argument in arguments:
        name, path = split_argument(argument)
        if not name and path.suffix.lower() == ".pb" and _name_in(path) in inputs:
            name = _name_in(path)
        if name:
            add(name, name in inputs and _read(path, inputs[name], read_other))
        elif path.suffix.lower() == ".npz":
            arrays = _guarded(_read_archive, path)
            if len(arrays) == 1 and not arrays.keys() & inputs.keys():
                unnamed.append(path)
                continue
            for key, array in arrays.items():
                add(key, array)
        else:
            unnamed.append(path)
    remaining = [value for name, value in inputs.items() if name not in feeds and value not in graph.defaults]
    if len(unnamed) > len(remaining):
        raise InputError(
            f"No input is left for {unnamed[len(remaining)]}. The model's inputs are {list(inputs)}."
        )
    feeds.update({value.name: _read(path, value, read_other) for path, value in zip(unnamed, remaining)})
    return feeds


def split_argument(argument: str | Path) -> tuple[str, Path]:
    """The input's name, or "", and the file. A file whose own name holds "=" stays whole."""
    name, separator, file = str(argument).partition("=")
    return (name, Path(file)) if separator and not Path(argument).exists() else ("", Path(argument))


def _read(path: Path, value: Value, read_other: Reader | None) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return _guarded(_read_array, path)
    if suffix == ".pb":
        return _guarded(lambda path: _read_proto(path, value), path)
    if suffix == ".npz":
        arrays = _guarded(_read_archive, path)
        if len(arrays) != 1 and value.name not in arrays:
            raise InputError(f"{path} holds {list(arrays)}, and none of them is {value.name!r}.")
        return arrays.get(value.name, next(iter(arrays.values())))
    if read_other is None:
        raise InputError(f"{path} is not a file of inputs. Those end in {', '.join(ARRAY_SUFFIXES)}.")
    return read_other(path, value)


def _guarded(read: Callable[[Path], Any], path: Path) -> Any:
    try:
        return read(path)
    except OSError as error:
        raise InputError(f"The input {path} cannot be read: {error.strerror}. Check the path.") from error
    except MemoryError as error:
        raise LimitError(f"The input {path} is larger than this machine can hold: {error}.") from error
    except _DAMAGE as error:
        raise InputError(
            f"The input {path} is damaged, or is not a {path.suffix} file of plain arrays: {error}"
        ) from error


def _read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return dict(archive)


def _name_in(path: Path) -> str:
    try:
        return onnx.TensorProto.FromString(path.read_bytes()).name
    except (OSError, DecodeError):
        return ""  # It is a sequence or an optional, or else reading it will say what is wrong.


def _read_proto(path: Path, value: Value) -> Any:
    """The file does not say which message it holds, so the input's type does."""
    data = path.read_bytes()
    if not value.containers:
        return read_tensor(onnx.TensorProto.FromString(data), ExternalData(beside(path)))
    if value.containers[0] == "seq":
        return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    if value.containers[0] == "optional":
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
    return numpy_helper.to_dict(onnx.MapProto.FromString(data))
