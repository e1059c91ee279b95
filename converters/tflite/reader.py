"""Reads the flatbuffer into plain records. Weights are views of the file where they can be."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import tflite
from onnx_exec.converters.tflite.sparse import densify
from onnx_exec.errors import UnsupportedError
from onnx_exec.ir import dtypes

# A few bytes of sparse data can claim any shape, so the dense weights may total only this many bytes.
SPARSE_ALLOWANCE, SPARSE_BYTES_PER_FILE_BYTE = 1 << 26, 100


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.TensorType)
_OPTIONS, _OPTIONS_2 = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)
_NUMERIC = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
_DTYPES = {name.upper(): np.dtype(name) for name in _NUMERIC.split()}
_DTYPES |= {"BFLOAT16": dtypes.BFLOAT16, "INT4": np.dtype(np.int8)}


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one of each, or one per index along `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: np.dtype
    # None is a size that the shape signature leaves open.
    shape: tuple[int | None, ...]
    data: np.ndarray | None
    quantization: Quantization | None


@dataclass(frozen=True)
class Operator:
    name: str
    # Tensor indices. An input that is left out is -1.
    inputs: list[int]
    outputs: list[int]
    # The schema's table of builtin options, the bytes of custom ones, or None.
    options: Any


def vector(table: Any, field: str) -> np.ndarray:
    """A vector of scalars, which is empty when the table leaves it out."""
    absent = getattr(table, field + "IsNone")()
    return np.empty(0, np.int32) if absent else getattr(table, field + "AsNumpy")()


def _element(table: Any, field: str, index: int) -> Any:
    """One of a vector of tables. The generated accessors check no bounds."""
    count = getattr(table, field + "Length")()
    if not 0 <= index < count:
        raise ValueError(f"it refers to entry {index} of its {count} {field}")
    return getattr(table, field)(index)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


class File:
    """A TFLite file. Damage raises whichever built-in exception comes first."""

    def __init__(self, data: bytes) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self._model = tflite.Model.GetRootAs(data, 0)
        self._sparse_budget = SPARSE_ALLOWANCE + SPARSE_BYTES_PER_FILE_BYTE * self._bytes.size
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self.description = _text(self._model.Description())
        self.subgraph_count: int = self._model.SubgraphsLength()

    def ends(self, subgraph: int) -> tuple[list[int], list[int]]:
        """The tensor indices of a subgraph's inputs and outputs."""
        table = _element(self._model, "Subgraphs", subgraph)
        return vector(table, "Inputs").tolist(), vector(table, "Outputs").tolist()

    def operators(self, subgraph: int) -> list[Operator]:
        table = _element(self._model, "Subgraphs", subgraph)
        return [self._operator(table.Operators(index)) for index in range(table.OperatorsLength())]

    def tensor(self, subgraph: int, index: int) -> Tensor:
        if (subgraph, index) not in self._tensors:
            table = _element(_element(self._model, "Subgraphs", subgraph), "Tensors", index)
            self._tensors[subgraph, index] = self._tensor(table, _text(table.Name()) or f"tensor_{index}")
        return self._tensors[subgraph, index]

    def _operator(self, table: Any) -> Operator:
        code = _element(self._model, "OperatorCodes", table.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        name = _OPERATORS.get(number, f"builtin operator {number}")
        options: Any
        if name == "CUSTOM":
            name, options = f"{_text(code.CustomCode())} (custom)", vector(table, "CustomOptions").tobytes()
        else:
            kind = _OPTIONS.get(table.BuiltinOptionsType(), "NONE")
            union = table.BuiltinOptions()
            if kind == "NONE":
                kind, union = _OPTIONS_2.get(table.BuiltinOptions2Type(), "NONE"), table.BuiltinOptions2()
            options = None
            if kind != "NONE" and union is not None:
                options = getattr(tflite, kind)()
                options.Init(union.Bytes, union.Pos)
        return Operator(name, vector(table, "Inputs").tolist(), vector(table, "Outputs").tolist(), options)

    def _tensor(self, table: Any, name: str) -> Tensor:
        kind = _TYPES.get(table.Type(), f"number {table.Type()}")
        if kind not in _DTYPES:
            raise UnsupportedError(f"TFLite tensor {name!r} has type {kind}, which onnx_exec cannot import")
        sizes = vector(table, "Shape").tolist()
        data = self._data(table, name, kind, sizes)
        if data is None:
            sizes = vector(table, "ShapeSignature").tolist() or sizes
        shape = tuple(None if size < 0 else size for size in sizes)
        quantization = _quantization(table.Quantization(), name, _DTYPES[kind], shape)
        return Tensor(name, _DTYPES[kind], shape, data, quantization)

    def _data(self, table: Any, name: str, kind: str, shape: list[int]) -> np.ndarray | None:
        buffer = _element(self._model, "Buffers", table.Buffer())
        offset, dtype, count = buffer.Offset(), _DTYPES[kind], math.prod(shape)
        raw = self._bytes[offset : offset + buffer.Size()] if offset > 1 else vector(buffer, "Data")
        if raw.size == 0 and offset <= 1:
            return None
        if min(shape, default=0) < 0:
            raise ValueError(f"constant {name!r} has the shape {shape}")
        if kind == "INT4":
            raw = np.stack([raw << 4, raw], -1).view(np.int8).ravel()[:count] >> 4
        if table.Sparsity() is not None:
            self._sparse_budget -= count * dtype.itemsize
            if self._sparse_budget < 0:
                raise ValueError(f"sparse tensor {name!r} claims a shape of {shape}, too large for this file")
            return densify(raw.view(dtype), shape, table.Sparsity(), self._bytes.size)
        if raw.size < count * dtype.itemsize:
            raise ValueError(f"tensor {name!r} needs {count * dtype.itemsize} bytes, but has {raw.size}")
        return np.require(raw[: count * dtype.itemsize].view(dtype), requirements="A").reshape(shape)


def _quantization(table: Any, name: str, dtype: np.dtype, shape: tuple[Any, ...]) -> Quantization | None:
    if table is None or dtype.kind not in "iu":
        return None
    if table.DetailsType():
        raise UnsupportedError(
            f"TFLite tensor {name!r} has blockwise or custom quantisation. Quantise per tensor or channel."
        )
    scale = vector(table, "Scale").astype(np.float32)
    if not scale.any():
        return None
    zero_point = np.broadcast_to(vector(table, "ZeroPoint").tolist() or 0, scale.shape).astype(dtype)
    if scale.size == 1:
        return Quantization(scale.reshape(()), zero_point.reshape(()), 0)
    # Some converters give a bias the quantised dimension of its weights.
    axis = table.QuantizedDimension() if len(shape) > 1 else 0
    if not 0 <= axis < len(shape) or shape[axis] != scale.size:
        raise ValueError(f"tensor {name!r} of shape {list(shape)} has {scale.size} scales along axis {axis}")
    return Quantization(scale, zero_point, axis)
