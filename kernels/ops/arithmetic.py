"""Elementwise arithmetic, comparisons and logic."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.shapes import axis_index
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.registry import op

Unary = Callable[[Array], Array]
Binary = Callable[[Array, Array], Array]

_EXACT: dict[str, Unary] = {
    "Abs": np.absolute,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Round": np.rint,
    "Sign": np.sign,
}
_ROUNDED: dict[str, Unary] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": xp.erf,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
_SIMPLE_POWERS: dict[float, Unary] = {
    -1: np.reciprocal,
    0.5: np.sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def divide(a: Array, b: Array) -> Array:
    return xp.truncating_divide(a, b) if dtypes.is_integer(a.dtype) else a / b


def _integer_power(base: Array, exponent: Array) -> Array:
    """A negative exponent gives a fraction, which truncates to zero unless the base is 1 or -1."""
    negative = exponent < 0
    result = np.power(base, np.where(negative, exponent & 1, exponent).astype(base.dtype))
    return np.where(negative & (np.absolute(base) != 1), np.zeros((), base.dtype), result)


def power(base: Array, exponent: Array) -> Array:
    """The result has the type of the base, whatever that of the exponent."""
    known = exponent.item() if isinstance(exponent, np.ndarray) and exponent.size == 1 else None
    if known in _SIMPLE_POWERS and (dtypes.is_float(base.dtype) or known >= 1):
        shape = xp.broadcast_shapes(base.shape, exponent.shape)
        result = xp.broadcast_to(_SIMPLE_POWERS[known](wide(base)), shape)
    elif dtypes.is_float(base.dtype):
        result = np.power(wide(base), exponent.astype(dtypes.widened(base.dtype), copy=False))
    elif dtypes.is_float(exponent.dtype):
        result = np.power(base.astype(np.float64), exponent.astype(np.float64))
    else:
        result = _integer_power(base, exponent)
    return result.astype(base.dtype, copy=False)


_BINARY: dict[str, Binary] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": power,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


def align(b: Array, rank: int, axis: int) -> Array:
    """`b` shaped to broadcast from `axis` on, as opsets before 7 do, rather than from the end."""
    return b.reshape((*b.shape, *[1] * (rank - axis_index(axis, rank) - b.ndim)))


def _unary(function: Unary, x: Array, /) -> Array:
    return function(x)


def _binary(function: Binary, a: Array, b: Array, /, *, broadcast: int = 0, axis: int | None = None) -> Array:
    return function(a, align(b, a.ndim, axis) if broadcast and axis is not None else b)


for _name, _of_one in (_EXACT | _ROUNDED).items():
    op(_name, widen=_name in _ROUNDED)(partial(_unary, _of_one))
for _name, _of_two in _BINARY.items():
    op(_name)(partial(_binary, _of_two))


@op("Mod", 10)
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return np.fmod(a, b) if fmod else np.remainder(a, b)


@op("BitShift", 11)
def bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction must be LEFT or RIGHT, not {direction!r}")
    return x << amount if direction == "LEFT" else x >> amount


@op("IsInf", 10, widen=True)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isinf(x) & np.where(x < 0, np.bool_(detect_negative), np.bool_(detect_positive))


@op("Where", 9)
def where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@op("Clip", 11)
def clip(x: Array, low: Array = None, high: Array = None) -> Array:
    """NaN stays NaN. Where the bounds cross, the upper one wins."""
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


@op("Clip")
def clip_by_attributes(x: Array, *, min: float | None = None, max: float | None = None) -> Array:
    return clip(x, *(None if bound is None else np.asarray(bound, x.dtype) for bound in (min, max)))


@op("Max")
def maximum(*operands: Array) -> Array:
    return reduce(np.maximum, operands)


@op("Min")
def minimum(*operands: Array) -> Array:
    return reduce(np.minimum, operands)


@op("Sum", widen=True)
def total(*operands: Array) -> Array:
    return reduce(np.add, operands)


@op("Mean", widen=True)
def mean(*operands: Array) -> Array:
    return total(*operands) / len(operands)
