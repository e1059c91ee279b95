"""Elementwise operators, activations, casts and quantisation. True and false are uint8."""

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Value
from onnx_exec.webnn import checks
from onnx_exec.webnn.checks import ANY, FLOATS, FOUR_BIT, SIGNED, dtype, shape
from onnx_exec.webnn.registry import operator
from onnx_exec.webnn.tracing import TracingBuilder

_QUANTISED = ("int8", "uint8", "int32", "uint32", *FOUR_BIT)


def _unary(name: str, op: str, data_types: Collection[str] = FLOATS) -> None:
    @operator(data_types, name)
    def apply(build: TracingBuilder, input: Value) -> Value:
        return build(op, input)


def _binary(name: str, op: str) -> None:
    @operator(ANY, name)
    def apply(build: TracingBuilder, a: Value, b: Value) -> Value:
        y = build(op, a, b)
        return build.cast(y, np.uint8) if y.dtype == bool else y


def _logical(name: str, op: str) -> None:
    @operator(["uint8"], name)
    def apply(build: TracingBuilder, a: Value, b: Value) -> Value:
        return build.cast(build(op, build.cast(a, bool), build.cast(b, bool)), np.uint8)


for _name in "ceil", "cos", "erf", "exp", "floor", "log", "reciprocal", "sin", "sqrt", "tan":
    _unary(_name, _name.capitalize())
for _name in "gelu", "sigmoid", "softplus", "softsign", "tanh":
    _unary(_name, _name.capitalize())
for _name in "abs", "neg", "relu", "sign":
    _unary(_name, _name.capitalize(), SIGNED)
_unary("identity", "Identity", ANY)
_unary("hard_swish", "HardSwish")
_unary("round_even", "Round")
for _name in "add", "sub", "mul", "div", "max", "min", "equal", "greater":
    _binary(_name, _name.capitalize())
_binary("greater_or_equal", "GreaterOrEqual")
_binary("lesser", "Less")
_binary("lesser_or_equal", "LessOrEqual")
for _name in "and", "or", "xor":
    _logical(f"logical_{_name}", _name.capitalize())


@operator(ANY, "pow")
def power(build: TracingBuilder, a: Value, b: Value) -> Value:
    # ONNX's Pow takes no 8-bit or unsigned base.
    base = a if dtype(a).name in (*FLOATS, "int32") else build.cast(a, np.int64)
    return build.cast(build("Pow", base, b), a.dtype)


@operator(ANY)
def not_equal(build: TracingBuilder, a: Value, b: Value) -> Value:
    return build.cast(build("Not", build("Equal", a, b)), np.uint8)


@operator(["uint8"])
def logical_not(build: TracingBuilder, a: Value) -> Value:
    return build.cast(build("Not", build.cast(a, bool)), np.uint8)


@operator(FLOATS)
def is_nan(build: TracingBuilder, a: Value) -> Value:
    return build.cast(build("IsNaN", a), np.uint8)


@operator(FLOATS)
def is_infinite(build: TracingBuilder, a: Value) -> Value:
    return build.cast(build("IsInf", a), np.uint8)


@operator(ANY, condition=["uint8"])
def where(build: TracingBuilder, condition: Value, true_value: Value, false_value: Value) -> Value:
    return build("Where", build.cast(condition, bool), true_value, false_value)


@operator(ANY)
def cast(build: TracingBuilder, input: Value, data_type: Any) -> Value:
    return build.cast(input, checks.data_type("data_type", data_type, ANY))


@operator(ANY)
def clamp(build: TracingBuilder, input: Value, *, min_value: Any = -np.inf, max_value: Any = np.inf) -> Value:
    """A bound that is NaN bounds nothing."""
    low = checks.number("min_value", min_value, dtype(input))
    high = checks.number("max_value", max_value, dtype(input))
    if dtypes.is_float(dtype(input)):
        low, high = np.fmax(low, -np.inf), np.fmin(high, np.inf)
    if low > high:
        raise ValueError(f"min_value is {min_value}, which is above max_value, {max_value}")
    return build("Clip", input, low, high)


@operator(FLOATS)
def elu(build: TracingBuilder, input: Value, *, alpha: float = 1) -> Value:
    return build("Elu", input, alpha=checks.finite("alpha", alpha))


@operator(FLOATS)
def leaky_relu(build: TracingBuilder, input: Value, *, alpha: float = 0.01) -> Value:
    return build("LeakyRelu", input, alpha=checks.finite("alpha", alpha))


@operator(FLOATS)
def hard_sigmoid(build: TracingBuilder, input: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return build("HardSigmoid", input, alpha=checks.finite("alpha", alpha), beta=checks.finite("beta", beta))


@operator(FLOATS)
def linear(build: TracingBuilder, input: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    scaled = build("Mul", build.widened(input), np.float32(checks.finite("alpha", alpha)))
    return build.cast(build("Add", scaled, np.float32(checks.finite("beta", beta))), input.dtype)


@operator(SIGNED)
def prelu(build: TracingBuilder, input: Value, slope: Value) -> Value:
    # ONNX's PRelu broadcasts only the slope, and has no int8.
    if np.broadcast_shapes(shape(input), shape(slope)) == shape(input) and input.dtype != np.int8:
        return build("PRelu", input, slope)
    is_negative = build("Less", input, np.zeros((), input.dtype))
    return build("Where", is_negative, build("Mul", input, slope), input)


def _per_element(build: TracingBuilder, blocks: Value, target: Value) -> Value:
    """Repeat a scale or zero point that has an entry for each block, so that it broadcasts to `target`."""
    sizes = (1,) * (len(shape(target)) - len(shape(blocks))) + shape(blocks)
    if len(sizes) > len(shape(target)) or any(whole % size for whole, size in zip(shape(target), sizes)):
        raise ValueError(
            f"scale has shape {list(shape(blocks))}, which does not divide the input's {list(shape(target))}"
        )
    repeats = [1 if size == 1 else whole // size for whole, size in zip(shape(target), sizes)]
    if max(repeats, default=1) == 1:
        return blocks
    spread = build.reshape(blocks, [n for size in sizes for n in (size, 1)])
    repeated = build("Expand", spread, [n for pair in zip(sizes, repeats) for n in pair])
    return build.reshape(repeated, [size * count for size, count in zip(sizes, repeats)])


@operator(_QUANTISED, scale=FLOATS)
def dequantize_linear(build: TracingBuilder, input: Value, scale: Value, zero_point: Value) -> Value:
    """Spelled out, since ONNX's operator has blocks along one axis only."""
    checks.shaped("zero_point", zero_point, shape(scale))
    exact = np.int64 if dtype(input).itemsize == 4 else np.float32
    steps = build("Sub", build.cast(input, exact), _per_element(build, build.cast(zero_point, exact), input))
    y = build("Mul", build.cast(steps, np.float32), _per_element(build, build.widened(scale), input))
    return build.cast(y, scale.dtype)


@operator(FLOATS, zero_point=_QUANTISED)
def quantize_linear(build: TracingBuilder, input: Value, scale: Value, zero_point: Value) -> Value:
    checks.shaped("zero_point", zero_point, shape(scale))
    steps = build(
        "Round", build("Div", build.widened(input), _per_element(build, build.widened(scale), input))
    )
    limits, exact = ml_dtypes.iinfo(dtype(zero_point)), dtypes.widened(dtype(input))
    if dtype(zero_point).itemsize == 4:
        # float32 cannot hold every 32-bit integer.
        exact = dtypes.INT64
        steps = build.cast(build("Clip", steps, np.float32(-(2**33)), np.float32(2**33)), exact)
    y = build("Add", steps, _per_element(build, build.cast(zero_point, exact), input))
    return build.cast(build("Clip", y, *np.array([limits.min, limits.max], exact)), zero_point.dtype)
