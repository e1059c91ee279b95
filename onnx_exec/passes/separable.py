"""A depthwise kernel that is an outer product runs as a vertical and then a horizontal convolution."""

from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Node
from onnx_exec.passes.rewriting import Editor, Replacement, constant, required, rule

# How far, in units of the last place, each weight may lie from the product of its factors.
TOLERATED_ULPS = 4


def outer_factors(kernels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Columns [M, height, 1] and rows [M, 1, width] whose products are the kernels [M, height, width].

    A column's magnitudes add up to at most 1, so the first pass cannot overflow.
    """
    each = np.arange(len(kernels))
    y, x = np.unravel_index(abs(kernels).reshape(len(kernels), -1).argmax(axis=1), kernels.shape[1:])
    pivots = kernels[each, y, x].reshape(-1, 1, 1)
    with np.errstate(all="ignore"):
        columns = kernels[each, :, x][:, :, None] / np.where(pivots == 0, 1, pivots)
        _, exponents = np.frexp(abs(columns).sum(axis=1, keepdims=True))
        columns, rows = np.ldexp(columns, -exponents), np.ldexp(kernels[each, y][:, None], exponents)
        close = abs(columns * rows - kernels) <= TOLERATED_ULPS * np.finfo(kernels.dtype).eps * abs(kernels)
    return (columns, rows) if close.all() else None


def _along(axis: int, attrs: dict[str, Any]) -> dict[str, Any]:
    """A convolution's window attributes, with those of the other axis made neutral."""
    neutral = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0}
    return {
        name: [size if n % 2 == axis else neutral[name] for n, size in enumerate(attrs[name])]
        for name in neutral.keys() & attrs.keys()
    }


@rule("Conv")
def separate_kernel(node: Node, editor: Editor) -> Replacement:
    weights = constant(node, 1)
    if weights is None or weights.ndim != 4 or not weights.size or not dtypes.is_float(weights.dtype):
        return None
    filters, inputs, height, width = weights.shape
    is_depthwise = inputs == 1 and node.attrs.get("group", 1) == filters
    # Below 5x5, a second pass costs more than the products that it saves.
    if not is_depthwise or height * width <= 2 * (height + width):
        return None
    wide = dtypes.widened(weights.dtype)
    factors = outer_factors(weights[:, 0].astype(wide))
    if factors is None:
        return None

    def cast(x: Any, dtype: np.dtype) -> Any:
        """Narrow types are summed in float32 and rounded once, as in one convolution."""
        return x if wide == weights.dtype else editor.add("Cast", x, to=np_dtype_to_tensor_dtype(dtype))

    columns, rows = (factor[:, None] for factor in factors)
    bias = [cast(value, wide) for value in node.inputs[2:] if value]
    (partial,) = editor.copy(node, cast(required(node), wide), columns, **_along(0, node.attrs))
    (result,) = editor.copy(node, partial, rows, *bias, **_along(1, node.attrs))
    return cast(result, weights.dtype)
