"""Matrix products, normalisations and reductions."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from onnx_exec.ir.graph import Value
from onnx_exec.webnn import checks
from onnx_exec.webnn.checks import ANY, FLOATS, WIDE, shape
from onnx_exec.webnn.images import INPUT_LAYOUTS, axis_sizes
from onnx_exec.webnn.registry import operator
from onnx_exec.webnn.tracing import TracingBuilder


def _check_inner_sizes(columns: int, rows: int) -> None:
    if columns != rows:
        raise ValueError(f"a has {columns} columns, but b has {rows} rows")


@operator(FLOATS)
def matmul(build: TracingBuilder, a: Value, b: Value) -> Value:
    _check_inner_sizes(checks.ranked("a", a, 2, or_more=True)[-1], checks.ranked("b", b, 2, or_more=True)[-2])
    return build("MatMul", a, b)


@operator(FLOATS)
def gemm(
    build: TracingBuilder,
    a: Value,
    b: Value,
    *,
    c: Value | None = None,
    alpha: float = 1,
    beta: float = 1,
    a_transpose: bool = False,
    b_transpose: bool = False,
) -> Value:
    rows, a_inner = checks.ranked("a", a, 2)[:: -1 if a_transpose else 1]
    b_inner, columns = checks.ranked("b", b, 2)[:: -1 if b_transpose else 1]
    _check_inner_sizes(a_inner, b_inner)
    checks.broadcasts("c", c, [rows, columns])
    factors = {"alpha": checks.finite("alpha", alpha), "beta": checks.finite("beta", beta)}
    return build("Gemm", a, b, c, transA=bool(a_transpose), transB=bool(b_transpose), **factors)


def _affine(x: Value, sizes: Sequence[int], scale: Value | None, bias: Value | None) -> list[Value]:
    """A normalisation's scale and bias, checked, with those that change nothing as the defaults."""
    checks.shaped("scale", scale, sizes)
    checks.shaped("bias", bias, sizes)
    return [
        scale or Value.constant(np.ones(sizes, x.dtype)),
        bias or Value.constant(np.zeros(sizes, x.dtype)),
    ]


def _inverse(perm: Sequence[int]) -> list[int]:
    return np.argsort(perm).tolist()


@operator(FLOATS)
def batch_normalization(
    build: TracingBuilder,
    input: Value,
    mean: Value,
    variance: Value,
    *,
    scale: Value | None = None,
    bias: Value | None = None,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    axis, rank = checks.axis(axis, input), len(shape(input))
    channels = [shape(input)[axis]]
    checks.shaped("mean", mean, channels)
    checks.shaped("variance", variance, channels)
    parameters = [*_affine(input, channels, scale, bias), mean, variance]
    # ONNX has the channels on axis 1.
    perm = [other for other in range(rank) if other != axis]
    perm.insert(1, axis)
    x = build.transpose(input, perm) if rank > 1 else build.reshape(input, [1, -1])
    y = build("BatchNormalization", x, *parameters, epsilon=checks.finite("epsilon", epsilon))
    return build.transpose(y, _inverse(perm)) if rank > 1 else build.reshape(y, [-1])


@operator(FLOATS)
def instance_normalization(
    build: TracingBuilder,
    input: Value,
    *,
    scale: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-5,
    layout: str = "nchw",
) -> Value:
    parameters = _affine(
        input, [axis_sizes("input", input, "layout", layout, INPUT_LAYOUTS)["c"]], scale, bias
    )
    epsilon = checks.finite("epsilon", epsilon)
    return build.channels_first("InstanceNormalization", input, layout, *parameters, epsilon=epsilon)


@operator(FLOATS)
def layer_normalization(
    build: TracingBuilder,
    input: Value,
    *,
    scale: Value | None = None,
    bias: Value | None = None,
    axes: Sequence[int] | None = None,
    epsilon: float = 1e-5,
) -> Value:
    """By default over all axes but the first. The scale and bias have their axes in the order of `axes`."""
    rank = len(shape(input))
    axes = checks.axes(range(1, rank) if axes is None else axes, input)
    parameters = _affine(input, [shape(input)[axis] for axis in axes], scale, bias)
    # ONNX normalises over the last axes, of which there must be at least one.
    perm = [*(axis for axis in range(rank) if axis not in axes), *axes]
    x = build.transpose(input, perm)
    if not axes:
        x, *parameters = (build("Unsqueeze", each, [-1]) for each in (x, *parameters))
    epsilon = checks.finite("epsilon", epsilon)
    y = build("LayerNormalization", x, *parameters, axis=rank - len(axes), epsilon=epsilon)
    return build.transpose(y, _inverse(perm)) if axes else build.reshape(y, shape(input))


@operator(FLOATS)
def softmax(build: TracingBuilder, input: Value, axis: int | None = None) -> Value:
    """A matrix may leave the axis out, as earlier drafts allowed. It is then 1."""
    if axis is None and len(shape(input)) == 2:
        axis = 1
    return build("Softmax", input, axis=checks.axis(axis, input))


@operator(WIDE)
def cumulative_sum(
    build: TracingBuilder, input: Value, axis: int, *, exclusive: bool = False, reversed: bool = False
) -> Value:
    return build("CumSum", input, checks.axis(axis, input), exclusive=bool(exclusive), reverse=bool(reversed))


def _reduction(name: str, op: str, data_types: Collection[str]) -> None:
    @operator(data_types, name)
    def reduce(
        build: TracingBuilder,
        input: Value,
        *,
        axes: Sequence[int] | None = None,
        keep_dimensions: bool = False,
    ) -> Value:
        """Over all axes by default. With an empty list of them, each element is reduced by itself."""
        if axes := checks.axes(axes, input):
            return build(op, input, axes, keepdims=bool(keep_dimensions))
        return build(op, build("Unsqueeze", input, [0]), [0], keepdims=0)


_reduction("reduce_l1", "ReduceL1", WIDE)
_reduction("reduce_l2", "ReduceL2", FLOATS)
_reduction("reduce_log_sum", "ReduceLogSum", FLOATS)
_reduction("reduce_log_sum_exp", "ReduceLogSumExp", FLOATS)
_reduction("reduce_max", "ReduceMax", ANY)
_reduction("reduce_mean", "ReduceMean", FLOATS)
_reduction("reduce_min", "ReduceMin", ANY)
_reduction("reduce_product", "ReduceProd", WIDE)
_reduction("reduce_sum", "ReduceSum", WIDE)
_reduction("reduce_sum_square", "ReduceSumSquare", WIDE)


def _arg_extreme(name: str, op: str) -> None:
    @operator(ANY, name)
    def find(
        build: TracingBuilder,
        input: Value,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: Any = "int32",
    ) -> Value:
        dtype = checks.data_type("output_data_type", output_data_type, ("int32", "int64"))
        return build.cast(
            build(op, input, axis=checks.axis(axis, input), keepdims=bool(keep_dimensions)), dtype
        )


_arg_extreme("arg_max", "ArgMax")
_arg_extreme("arg_min", "ArgMin")
