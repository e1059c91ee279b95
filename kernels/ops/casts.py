"""Conversions between element types."""

from decimal import Decimal

import ml_dtypes
import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS, _E8M0_NAN = 127, 255


def wide(x: Array) -> Array:
    """A narrow float as float32, for operators whose results differ in type."""
    return x.astype(dtypes.widened(x.dtype), copy=False)


def _to_strings(x: np.ndarray) -> np.ndarray:
    if dtypes.is_float(x.dtype):
        numbers = wide(x).flat
        spelled = (np.format_float_positional(number, trim="-") for number in numbers)
        texts = [text.replace("nan", "NaN").replace("inf", "INF") for text in spelled]
    else:
        texts = [str(int(number)) for number in x.flat]
    return np.array(texts, dtypes.STRING).reshape(x.shape)


def _from_strings(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Numbers wide enough for `dtype`. Integers skip float64, which would round the long ones."""
    if not dtypes.is_integer(dtype):
        return x.astype(np.float64)
    if not np.all(np.absolute(x.astype(np.float64)) <= 2.0**64):
        raise ValueError("a string holds a number that no integer type can")
    return np.array([int(Decimal(text)) % 2**64 for text in x.flat], np.uint64).reshape(x.shape)


def _to_power_of_two(x: np.ndarray, saturate: bool, round_mode: str) -> np.ndarray:
    """float8e8m0 holds an exponent and nothing else, not even a sign."""
    magnitude = np.absolute(x.astype(np.float64))
    lowest, highest = 2.0**-_E8M0_BIAS, 2.0**_E8M0_BIAS
    fraction, exponent = np.frexp(np.clip(magnitude, lowest, highest))
    rounds_up: dict[str, np.ndarray | bool] = {
        "up": fraction > 0.5,
        "nearest": fraction >= 0.75,
        "down": False,
    }
    if round_mode not in rounds_up:
        raise ValueError(f"round_mode must be up, down or nearest, not {round_mode!r}")
    valid = ~np.isnan(magnitude) if saturate else (lowest <= magnitude) & (magnitude <= highest)
    codes = exponent - 1 + rounds_up[round_mode] + _E8M0_BIAS
    return np.where(valid, codes, _E8M0_NAN).astype(np.uint8).view(_E8M0)


def convert(x: Array, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Array:
    """`x` as `dtype`, by the rules of Cast."""
    saturates = saturate and dtype.name.startswith("float8")
    if x.dtype == dtype and not saturates:
        return x
    if dtype == dtypes.STRING:
        return _to_strings(np.asarray(x))
    if x.dtype == dtypes.STRING:
        x = _from_strings(np.asarray(x), dtype)
    if x.dtype.kind == "V" or dtype.kind == "V":
        # ml_dtypes has no casts between most of its own types.
        narrow_integer = dtypes.is_integer(x.dtype) and x.dtype.kind == "V"
        x = x.astype(np.int8) if narrow_integer else wide(x)
    if dtype == _E8M0:
        return _to_power_of_two(np.asarray(x), saturate, round_mode)
    if saturates:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -largest, largest)
    return x.astype(dtype, copy=False)


@op("Cast")
def cast(x: Array, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, dtypes.from_onnx(to), bool(saturate), round_mode)


@op("CastLike", 15)
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, like.dtype, bool(saturate), round_mode)


@op("BitCast", 26)
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = dtypes.from_onnx(to)
    if dtypes.STRING in (x.dtype, dtype) or dtypes.bits(x.dtype) != dtypes.bits(dtype):
        raise ValueError(f"{x.dtype} and {dtype} are not numbers of the same width")
    return np.asarray(x).view(dtype)
