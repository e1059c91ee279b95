"""Recognises x / 2 * (1 + erf(x / sqrt(2))), in whatever order it was multiplied."""

import math

from onnx_exec.ir import dtypes
from onnx_exec.kernels.opencl.expr import Call, Const, Expr


def _factors(x: Expr, depth: int = 2) -> tuple[float, list[Expr]]:
    """A product's constant, and its other factors."""
    if isinstance(x, Const):
        return x.value, []
    if not (depth and isinstance(x, Call) and x.function == "multiply"):
        return 1, [x]
    (a, left), (b, right) = (_factors(arg, depth - 1) for arg in x.args)
    return a * b, left + right


def gelu_argument(product: Call) -> Expr | None:
    """The x that `product` is the GELU of, if it is one."""
    scale, factors = _factors(product)
    if product.dtype != dtypes.FLOAT32 or scale != 0.5 or len(factors) != 2:
        return None
    for x, total in factors, factors[::-1]:
        if isinstance(total, Call) and total.function == "add":
            for one, erf in total.args, total.args[::-1]:
                if (
                    isinstance(one, Const)
                    and one.value == 1
                    and isinstance(erf, Call)
                    and erf.function == "erf"
                ):
                    slope, inner = _factors(erf.args[0], 1)
                    return x if inner == [x] and math.isclose(slope, 0.5**0.5, rel_tol=2e-7) else None
    return None
