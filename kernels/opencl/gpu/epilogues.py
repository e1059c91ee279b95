"""Parts of an epilogue that are cheaper elsewhere: a bias before the sum, and bounds after the rounding."""

import numpy as np

from onnx_exec.ir.indexing import Axis
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.expr import Call, Const, Expr, Load, Slot, Store


def without_bias(store: Store, total: Slot, column: Axis) -> tuple[Store, Load | None]:
    """If all that happens to `total` is that weights along `column` are added: the rest, and those."""
    readers = [x for x in expr.walk(store) if total in x.args]
    if len(readers) == 1 and isinstance(first := readers[0], Call) and first.function == "add":
        for bias in first.args:
            if isinstance(bias, Load) and bias.buffer.contents and bias.axes == {column}:
                return expr.rewriter({}, {first: total})(store), bias
    return store, None


def without_bounds(x: Expr, dtype: np.dtype) -> tuple[Expr, list[tuple[str, int]]]:
    """The value inside some maximums and minimums, and those in order, each with its bound's bits.

    Rounding keeps order, so it may come first.
    """
    if isinstance(x, Call) and x.function in ("maximum", "minimum"):
        for value, bound in (x.args, x.args[::-1]):
            if isinstance(bound, Const) and not np.isnan(bound.value):
                inner, bounds = without_bounds(value, dtype)
                with np.errstate(over="ignore"):
                    bits = int(np.array(bound.value, np.float32).astype(dtype).view(np.uint16))
                return inner, [*bounds, (x.function[:3], bits)]
    return x, []
