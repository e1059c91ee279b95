"""ONNX's tensors and types, as arrays and Values."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_exec.converters.external_data import ExternalData
from onnx_exec.errors import ModelError, UnsupportedError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Dim, Value


def text(field: str | bytes) -> str:
    """A string field. Protobuf hands over bytes where a file holds invalid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _element_dtype(element_type: int, owner: str) -> np.dtype:
    try:
        return dtypes.from_onnx(element_type)
    except ValueError as error:
        raise UnsupportedError(
            f"{owner} is damaged, or needs a newer onnx than {onnx.__version__}: {error}."
        ) from error


def element_name(dtype: np.dtype) -> str:
    """As in "tensor(float)"."""
    return onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()


def key_dtype(container: str) -> np.dtype:
    """The type of the keys of "map(<key type>)"."""
    return dtypes.from_onnx(container.removeprefix("map(").removesuffix(")"))


def type_name(value: Value) -> str:
    """The type as ONNX and onnxruntime spell it, such as "seq(map(int64,tensor(float)))"."""
    name = f"tensor({'undefined' if value.dtype is None else element_name(value.dtype)})"
    for container in reversed(value.containers):
        name = f"{container[:-1]},{name})" if container.startswith("map") else f"{container}({name})"
    return name


def read_tensor(tensor: onnx.TensorProto, external: ExternalData) -> np.ndarray:
    owner = f"Tensor {tensor.name!r}"
    dtype, shape = _element_dtype(tensor.data_type, owner), tuple(tensor.dims)
    try:
        if any(size < 0 for size in shape):
            raise ValueError("a size is negative")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        bits = dtypes.bits(dtype)
        data = external.read(tensor, (math.prod(shape) * bits + 7) // 8)
        if bits < 8:
            packed = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(data))
            return numpy_helper.to_array(packed)
        return np.require(np.frombuffer(data, dtype).reshape(shape), requirements="A")
    except (ValueError, TypeError, OverflowError, IndexError) as error:
        raise ModelError(f"{owner} ({dtype}{list(shape)}) cannot be read: {error}.") from error


def densify(values: np.ndarray, indices: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """A sparse tensor's indices are flat positions, or one row of coordinates per value."""
    try:
        if indices.dtype.kind != "i" or values.shape != indices.shape[:1] or np.any(indices < 0):
            raise ValueError("it needs one index, not below zero, for each value")
        dense = np.full(shape, "", object) if values.dtype == dtypes.STRING else np.zeros(shape, values.dtype)
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, shape)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"Sparse tensor {name!r} of shape {list(shape)} is damaged: {error}.") from error
    return dense


def declared(name: str, type_proto: onnx.TypeProto) -> Value:
    """A value with what a file declares about its type."""
    owner, containers = f"Value {name!r}", []
    while (kind := type_proto.WhichOneof("value")) in ("optional_type", "sequence_type", "map_type"):
        if kind == "map_type":
            containers.append(f"map({element_name(_element_dtype(type_proto.map_type.key_type, owner))})")
            type_proto = type_proto.map_type.value_type
        else:
            containers.append("seq" if kind == "sequence_type" else "optional")
            type_proto = getattr(type_proto, kind).elem_type
    tensor = type_proto.sparse_tensor_type if kind == "sparse_tensor_type" else type_proto.tensor_type
    dtype = _element_dtype(tensor.elem_type, owner) if tensor.elem_type else None
    shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Value(text(name), dtype, shape, containers=tuple(containers))


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    # Some exporters write "?" for every unknown size, without meaning that they are equal.
    return None if dim.dim_param in ("", "?") else text(dim.dim_param)


def type_proto(value: Value) -> onnx.TypeProto:
    """The inverse of `declared`. It is empty where the element type is unknown."""
    if value.dtype is None:
        return onnx.TypeProto()
    sizes = [size if isinstance(size, int | str) else None for size in value.shape or ()]
    shape = None if value.shape is None else sizes
    proto = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
    for container in reversed(value.containers):
        if container == "seq":
            proto = helper.make_sequence_type_proto(proto)
        elif container == "optional":
            proto = helper.make_optional_type_proto(proto)
        else:
            proto = helper.make_map_type_proto(helper.np_dtype_to_tensor_dtype(key_dtype(container)), proto)
    return proto
