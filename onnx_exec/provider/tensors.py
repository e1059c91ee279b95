"""onnxruntime's tensors, as arrays and as TensorProtos."""

import math
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from onnx import TensorProto, helper

from onnx_exec.provider.c_api import Handle, api, failure, ffi, query

# The element types that onnxruntime and NumPy lay out alike. Strings and packed types are not among them.
VIEWABLE = {
    element: np.dtype(helper.tensor_dtype_to_np_dtype(element))
    for element in range(TensorProto.FLOAT, TensorProto.FLOAT8E5M2FNUZ + 1)
    if element != TensorProto.STRING
}

# All of memory, so that viewing a tensor takes one NumPy call. A buffer cannot start at address
# zero, which is where onnxruntime says that an empty tensor is.
_START = 1
_MEMORY = ffi.buffer(ffi.cast("char *", _START), sys.maxsize)
_READ_ONLY_MEMORY = memoryview(_MEMORY).toreadonly()


class _Answers(threading.local):
    """Where onnxruntime writes what it is asked: a word, an element type and a pointer to sizes."""

    def __init__(self) -> None:
        self.places = ffi.new("Word *"), ffi.new("int *"), ffi.new("int64_t **")


_answers = _Answers()


@lru_cache(maxsize=1024)
def _view(address: int, shape: tuple[int, ...], dtype: np.dtype, writable: bool) -> np.ndarray:
    """Remembered, since onnxruntime's arena hands out the same addresses call after call."""
    return np.ndarray(shape, dtype, _MEMORY if writable else _READ_ONLY_MEMORY, (address or _START) - _START)


def read_inputs(context: int, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
    """Read-only views of the inputs of a running node. They are valid until the node returns."""
    out, element, sizes = _answers.places
    views = []
    for index, dtype in enumerate(dtypes):
        if status := api.KernelContext_GetInput(context, index, out):
            raise failure(status)
        value = out[0]
        if status := api.GetTensorElementTypeAndShapeDataReference(value, element, sizes, out):
            raise failure(status)
        shape = tuple(ffi.unpack(sizes[0], out[0])) if out[0] else ()
        if status := api.GetTensorData(value, out):
            raise failure(status)
        views.append(_view(out[0], shape, dtype, False))
    return views


def write_outputs(context: int, results: Sequence[np.ndarray], dtypes: Sequence[np.dtype]) -> None:
    """Copy results into the outputs of a running node, whose types are `dtypes`."""
    out = _answers.places[0]
    for index, result in enumerate(results):
        shape = result.shape
        if status := api.KernelContext_GetOutput(context, index, shape, len(shape), out):
            raise failure(status)
        if status := api.GetTensorMutableData(out[0], out):
            raise failure(status)
        _view(out[0], shape, dtypes[index], True)[...] = result


def fill_proto(proto: TensorProto, value: Handle) -> None:
    """Copy a tensor of any element type."""
    address = int(ffi.cast("Word", value))
    out, element, sizes = _answers.places
    if status := api.GetTensorElementTypeAndShapeDataReference(address, element, sizes, out):
        raise failure(status)
    proto.data_type = element[0]
    proto.dims.extend(sizes[0][axis] for axis in range(out[0]))
    if proto.data_type == TensorProto.STRING:
        proto.string_data.extend(_string(value, index) for index in range(math.prod(proto.dims)))
        return
    if status := api.GetTensorData(address, out):
        raise failure(status)
    size = query(api.GetTensorSizeInBytes, value, "size_t")
    proto.raw_data = ffi.buffer(ffi.cast("char *", out[0]), size)[:]


def _string(value: Handle, index: int) -> bytes:
    length = ffi.new("size_t *")
    api.GetStringTensorElementLength(value, index, length)
    characters = ffi.new("char[]", length[0])
    api.GetStringTensorElement(value, length[0], index, characters)
    return ffi.buffer(characters)[:]
