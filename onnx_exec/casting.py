"""Casts of a caller's data to the type that a model or a tensor takes."""

import ml_dtypes
import numpy as np

from onnx_exec.ir import dtypes


def cast_safely(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Raises ValueError where more would be lost than a float's last digits."""
    if dtype.kind in "OUS":
        items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        if not all(isinstance(item, str) for item in items):
            raise ValueError("not every element is a string")
        return np.array([str(item) for item in items], object).reshape(array.shape)
    if array.dtype == dtype or array.size == 0:
        return array.astype(dtype, copy=False)
    is_whole = dtypes.is_integer(array.dtype) or array.dtype == dtypes.BOOL
    if not (is_whole or dtypes.is_float(array.dtype) or array.dtype.kind == dtype.kind == "c"):
        raise ValueError("its elements are not real numbers of at most 64 bits")
    if array.dtype.kind == "V":
        array = array.astype(dtypes.INT32 if is_whole else dtypes.FLOAT32)
    if dtypes.is_integer(dtype) or dtype == dtypes.BOOL:
        if not is_whole:
            raise ValueError(f"floats are not rounded silently. Cast them with .astype('{dtype}')")
        for extreme in (int(array.min()), int(array.max())):
            if not dtypes.extreme(dtype, False) <= extreme <= dtypes.extreme(dtype, True):
                raise ValueError(f"the value {extreme} overflows {dtype}")
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    limits = ml_dtypes.finfo(dtype)
    # The types that have no infinity saturate instead.
    lost = ~np.isfinite(result) | (abs(array) > np.float64(float(limits.max) * (1 + float(limits.eps))))
    if (lost := lost & np.isfinite(array)).any():
        raise ValueError(f"the value {array[lost][0]} overflows {dtype}")
    return result
