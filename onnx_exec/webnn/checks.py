"""Data types, and the checks of arguments that the operators share. A bad argument is a ValueError."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from onnx_exec.errors import InputError, ModelError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Value

FLOATS = ("float32", "float16")
SIGNED = (*FLOATS, "int64", "int32", "int8")
WIDE = (*FLOATS, "int64", "uint64", "int32", "uint32")
ANY = (*WIDE, "int8", "uint8")
INDICES = ("int32", "uint32", "int64")
# Only quantize_linear and dequantize_linear take these.
FOUR_BIT = ("int4", "uint4")
MAX_ELEMENTS = 2**31 - 1


@contextmanager
def reported_as(call: str) -> Iterator[None]:
    """Turn a bad argument into an InputError that names the call."""
    try:
        yield
    except (ValueError, TypeError, OverflowError, ModelError) as error:
        raise InputError(f"{call}: {str(error).rstrip('.')}.") from error


def shape(x: Value) -> tuple[int, ...]:
    """An operand's shape, which is always known."""
    sizes: Any = x.shape
    return sizes


def dtype(x: Value) -> np.dtype:
    assert x.dtype is not None
    return x.dtype


def choice(name: str, given: Any, allowed: Collection[str]) -> str:
    if given not in allowed:
        raise ValueError(f"{name} is {given!r}, but must be one of {', '.join(allowed)}")
    return given


def data_type(name: str, given: Any, allowed: Collection[str] = (*ANY, *FOUR_BIT)) -> np.dtype:
    """A type from its name, or from NumPy's own spelling of it."""
    spelled = given if isinstance(given, str) else np.dtype(given).name
    return np.dtype(choice(name, spelled, allowed))


def integer(name: str, given: Any, least: int = 0, most: int = MAX_ELEMENTS) -> int:
    if not isinstance(given, Integral) or not least <= int(given) <= most:
        span = f"at least {least}, within 32 bits" if most == MAX_ELEMENTS else f"from {least} to {most}"
        raise ValueError(f"{name} is {given!r}, but must be an integer {span}")
    return int(given)


def integers(name: str, given: Any, count: int | None = None, least: int = 0) -> list[int]:
    if np.ndim(given) != 1 or count not in (None, len(given)):
        amount = "" if count is None else f"{count} "
        raise ValueError(f"{name} is {given!r}, but must be a list of {amount}integers")
    return [integer(f"{name}[{index}]", each, least) for index, each in enumerate(given)]


def dimensions(name: str, given: Any) -> list[int]:
    sizes = integers(name, given, least=1)
    if math.prod(sizes) > MAX_ELEMENTS:
        raise ValueError(f"{name} is {sizes}, which is more than {MAX_ELEMENTS:,} elements")
    return sizes


def axis(given: Any, x: Value, name: str = "axis") -> int:
    if not shape(x):
        raise ValueError(f"the input is a scalar, so it has no axis {given!r}")
    return integer(name, given, 0, len(shape(x)) - 1)


def axes(given: Any, x: Value, name: str = "axes") -> list[int]:
    """Distinct axes of `x`. None means all of them."""
    if given is None:
        return list(range(len(shape(x))))
    chosen = [axis(each, x, f"an entry of {name}") for each in integers(name, given)]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{name} is {chosen}, which has an axis twice")
    return chosen


def ranked(name: str, x: Value, rank: int, or_more: bool = False) -> tuple[int, ...]:
    """The shape of an operand that must have this rank."""
    if len(shape(x)) < rank or (len(shape(x)) > rank and not or_more):
        least = "at least " if or_more else ""
        raise ValueError(f"{name} has shape {list(shape(x))}, but must have {least}{rank} dimensions")
    return shape(x)


def shaped(name: str, x: Value | None, sizes: Sequence[int]) -> None:
    if x is not None and list(shape(x)) != list(sizes):
        raise ValueError(f"{name} has shape {list(shape(x))}, but must have shape {list(sizes)}")


def broadcasts(name: str, x: Value | None, sizes: Sequence[int]) -> None:
    if x is None:
        return
    pairs = zip(reversed(shape(x)), reversed(sizes))
    if len(shape(x)) > len(sizes) or any(size not in (1, target) for size, target in pairs):
        raise ValueError(f"{name} has shape {list(shape(x))}, which does not broadcast to {list(sizes)}")


def finite(name: str, given: Any) -> float:
    if not isinstance(given, Real) or not math.isfinite(given):
        raise ValueError(f"{name} is {given!r}, but must be a finite number")
    return float(given)


def number(name: str, given: Any, kind: np.dtype) -> np.ndarray:
    """A number cast as the specification says: integers saturate, and NaN becomes their 0."""
    if not isinstance(given, Real):
        raise ValueError(f"{name} is {given!r}, but must be a number")
    if dtypes.is_float(kind):
        with np.errstate(over="ignore"):
            return np.array(given, kind)
    exact: Any = int(given) if isinstance(given, Integral) else float(given)
    limits = ml_dtypes.iinfo(kind)
    return np.array(0 if exact != exact else int(min(max(exact, limits.min), limits.max)), kind)
