"""From whatever a user calls a model to our graph."""

import os
from functools import partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnx_exec.converters import external_data, hub, sniff
from onnx_exec.converters.external_data import ExternalData, Locate
from onnx_exec.converters.limits import MAX_NESTING
from onnx_exec.converters.onnx_import import import_onnx
from onnx_exec.errors import LimitError, ModelError
from onnx_exec.ir.graph import Model

type ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Model


def load_model(source: ModelSource) -> Model:
    """Load an ONNX or TFLite model from a path, an hf:// URL, bytes or a ModelProto."""
    if isinstance(source, Model):
        return source
    try:
        if isinstance(source, onnx.ModelProto):
            if not source.HasField("graph"):
                raise ModelError("The ModelProto has no graph.")
            return import_onnx(source)
        if isinstance(source, bytes | bytearray | memoryview):
            return _import(_parse(bytes(source), "The model"), external_data.nowhere)
        if isinstance(source, str) and source.startswith(hub.SCHEME):
            return _import(_read(hub.download(source)), partial(hub.download_beside, source))
        if isinstance(source, str | os.PathLike):
            return _import(_read(Path(source)), external_data.beside(Path(source)))
    except MemoryError as error:
        raise LimitError("The model needs more memory than this machine has.") from error
    raise ModelError(f"A model is a path, an hf:// URL, bytes or a ModelProto, not {type(source).__name__}.")


def _import(content: onnx.ModelProto | bytes, locate: Locate) -> Model:
    if isinstance(content, onnx.ModelProto):
        external = ExternalData(locate)
        model = import_onnx(content, external)
        model.data_files = external.paths()
        return model
    from onnx_exec.converters.tflite import import_tflite

    return import_tflite(content)


def _read(path: Path) -> onnx.ModelProto | bytes:
    try:
        if path.is_dir():
            found = sorted(file.name for file in path.iterdir() if file.suffix in (".onnx", ".tflite"))
            raise ModelError(
                f"{path} is a folder. Pass a model file in it: {', '.join(found) or 'it has none'}."
            )
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"The model {path} cannot be read: {error.strerror}. Check the path.") from error
    return _parse(data, str(path))


def _parse(data: bytes, name: str) -> onnx.ModelProto | bytes:
    """An ONNX model, whose bytes can be dropped before its tensors are copied, or else TFLite's bytes."""
    if sniff.is_tflite(data):
        return data
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise LimitError(
                f"{name} has subgraphs nested more than {MAX_NESTING} deep. Flatten it."
            ) from error
        proto = onnx.ModelProto()
    if not proto.HasField("graph"):
        raise ModelError(f"{name} {sniff.diagnose(data[: sniff.HEAD_BYTES], len(data))}")
    return proto
