"""Matrix products and determinants."""

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op


def transposed(x: Array) -> Array:
    """Each matrix of a batch transposed; a vector as it is."""
    return np.swapaxes(x, -1, -2) if x.ndim > 1 else x


@op("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return xp.matmul(a, b)


@op("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Array:
    if b.ndim != 2:
        raise ValueError(f"B must be a matrix, not of shape {b.shape}")
    sums = dtypes.widened(a.dtype)
    y = xp.matmul(transposed(a) if transA else a, b.T if transB else b, sums)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        if xp.broadcast_shapes(y.shape, c.shape) != y.shape:
            raise ValueError(f"C of shape {c.shape} does not broadcast to the product's {y.shape}")
        y = y + (c.astype(sums, copy=False) if beta == 1 else c.astype(sums) * beta)
    return y.astype(a.dtype, copy=False)


@op("GroupedMatMul", 29, widen=True)
def grouped_matmul(x: Array, w: Array, groups: Array, bias: Array | None = None, *, transB: int = 0) -> Array:
    """Multiplies by every group and then selects, which spares a copy of a matrix for each row."""
    products = xp.matmul(x, transposed(w) if transB else w)
    if bias is not None:
        products = products + bias[:, None]
    return xp.index(products, (groups, xp.arange(x.shape[0])[:, None]))


@op("Det", 11, widen=True)
def det(x: Array) -> Array:
    return np.linalg.det(x)
