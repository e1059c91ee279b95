"""Element types. They are NumPy's own, with ml_dtypes for the rest and `object` for strings."""

import ml_dtypes
import numpy as np
import onnx

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
STRING = np.dtype(object)

PRECISIONS = {"fp16": FLOAT16, "bf16": BFLOAT16}


def from_onnx(code: int | str) -> np.dtype:
    """The type that a TensorProto.DataType stands for, given by number or by name."""
    number = onnx.TensorProto.DataType.Value(code.upper()) if isinstance(code, str) else code
    if number not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is not an ONNX element type")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number))


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "V" and "int" in dtype.name)


def bits(dtype: np.dtype) -> int:
    """The width of an element in a file, where the types narrower than a byte are packed."""
    if dtype.kind != "V":
        return 8 * dtype.itemsize
    return (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits


def widened(dtype: np.dtype) -> np.dtype:
    """The type that arithmetic on `dtype` is done in: float32 for the narrow floats."""
    return FLOAT32 if dtype.itemsize < 4 and is_float(dtype) else dtype


def extreme(dtype: np.dtype, highest: bool) -> float:
    """The value that no other exceeds, or that none is below."""
    if dtype == BOOL:
        return highest
    if is_float(dtype):
        return np.inf if highest else -np.inf
    return int(ml_dtypes.iinfo(dtype).max if highest else ml_dtypes.iinfo(dtype).min)


def fits(array: np.ndarray, dtype: np.dtype, headroom: float = 1) -> bool:
    """Whether weights survive narrowing: none overflows, and the largest is far from underflow."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    limits = ml_dtypes.finfo(dtype)
    return largest == 0 or 16 * float(limits.smallest_normal) <= largest <= float(limits.max) / headroom
