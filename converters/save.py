"""From our graph to files. Whenever saving fails or is killed, the path holds a whole model, old or new."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_exec.converters.onnx_export import MAX_SMALL_BYTES, export_model
from onnx_exec.errors import ConversionError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Model

# Protobuf's limit is 2 GiB. The rest is room for the nodes.
MAX_EMBEDDED_BYTES = 2_000_000_000
DATA_ALIGNMENT = 4096


def save_model(model: Model, path: str | os.PathLike[str], external_data: bool | None = None) -> None:
    """Write `path`, with the weights in `path`.data if `external_data` says so or they exceed 2 GB."""
    path = Path(path)
    data_path = path.with_name(f"{path.name}.data")
    too_large = sum(array.nbytes for array in model.graph.weights()) > MAX_EMBEDDED_BYTES
    if too_large and external_data is False:
        raise ConversionError("The weights exceed the 2 GB that one ONNX file holds. Use external data.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="onnx-exec-saving-") as folder:
            new_model, new_data, old_data = (Path(folder, name) for name in ("model", "data", "old_data"))
            with new_data.open("wb") as file:
                external = partial(_write_external, file, data_path.name)
                proto = export_model(
                    model, external if external_data or too_large else numpy_helper.from_array
                )
            new_model.write_bytes(proto.SerializeToString())
            with ExitStack() as undo:
                if new_data.stat().st_size:
                    if data_path.is_file():
                        _release_data(path, proto, new_data, undo)
                        _move(data_path, old_data, undo)
                    _move(new_data, data_path, undo)
                os.replace(new_model, path)
                undo.pop_all()
    except OSError as error:
        raise ConversionError(f"{path} cannot be written: {error.strerror}. Nothing was replaced.") from error


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    os.replace(source, target)
    undo.callback(os.replace, target, source)


def _release_data(path: Path, proto: onnx.ModelProto, new_data: Path, undo: ExitStack) -> None:
    """No move replaces two files. So first the new model takes `path`, reading a copy of its data."""
    if not path.is_file():
        return
    copy, interim, old_model = (new_data.with_name(name) for name in ("weights", "interim", "old_model"))
    shutil.copyfile(new_data, copy)
    shutil.copy2(path, old_model, follow_symlinks=False)
    for tensor in proto.graph.initializer:
        if tensor.external_data:
            tensor.external_data[0].value = copy.relative_to(copy.parents[1]).as_posix()
    interim.write_bytes(proto.SerializeToString())
    os.replace(interim, path)
    undo.callback(os.replace, old_model, path)


def _write_external(file: BinaryIO, location: str, array: np.ndarray, name: str) -> onnx.TensorProto:
    tensor = numpy_helper.from_array(array, name)
    if array.nbytes <= MAX_SMALL_BYTES or array.dtype == dtypes.STRING:
        return tensor
    file.write(bytes(-file.tell() % DATA_ALIGNMENT))
    fields = {"location": location, "offset": file.tell(), "length": file.write(tensor.raw_data)}
    return onnx.TensorProto(
        name=name,
        dims=tensor.dims,
        data_type=tensor.data_type,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[{"key": key, "value": str(value)} for key, value in fields.items()],
    )
