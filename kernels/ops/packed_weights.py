"""MatMulNBits: a product with weights of a few bits, which have a scale for each block of their depth."""

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.microsoft import plus
from onnx_exec.kernels.ops.quantised import MICROSOFT, as_float
from onnx_exec.kernels.ops.registry import op

# So few rows wait for memory, and gain from weights that stay packed. More would repeat the unpacking.
FEW_ROWS = 3


def _codes(packed: Array, bits: int) -> list[Array]:
    """The codes in each byte, from the low bits up."""
    return [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]


def _unpacked(packed: Array, bits: int) -> Array:
    return np.stack(_codes(packed, bits), -1).reshape(packed.shape[0], -1)


def _times_packed(a: Array, packed: Array, scales: Array, zero_points: Array, bits: int) -> Array:
    """`packed` is [column, block, byte], and the parameters are [column, block]."""
    _, blocks, length = packed.shape
    codes = _codes(xp.unfolded(packed, a), bits)
    rows = as_float(a).reshape(-1, a.shape[-1])
    rows = xp.pad(rows, [(0, 0), (0, blocks * length * len(codes) - a.shape[-1])])
    terms = (
        (as_float(code) - zero_points[..., None]) * rows[:, n :: len(codes)].reshape(-1, 1, blocks, length)
        for n, code in enumerate(codes)
    )
    sums = (sum(terms, next(terms)) * scales[..., None]).sum((2, 3))
    return sums.reshape(*a.shape[:-1], sums.shape[-1]).astype(a.dtype, copy=False)


@op("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    blocks_of_rows: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """Beyond a few rows, the weights are expanded to floats: once for a plan, and in every call on NumPy."""
    if weight_prepacked:
        raise ValueError("its weights are packed for one kind of GPU; export it without weight_prepacked")
    if bits not in (2, 4, 8):
        raise ValueError(f"codes of {bits} bits do not fill bytes; use 2, 4 or 8")
    if a.shape[-1:] != (K,):
        raise ValueError(f"an input of shape {a.shape} does not fit K = {K}")
    blocks = sizes.ceil_div(K, block_size)
    if zero_points is None:
        zero_points = xp.full([N, blocks], 2 ** (bits - 1), np.float32)
    elif zero_points.dtype == np.uint8:
        zero_points = _unpacked(zero_points.reshape(N, -1), bits)[:, :blocks]
    zero_points, scales = (as_float(x).reshape(N, blocks) for x in (zero_points, scales))
    if blocks_of_rows is None and 0 < a.size <= FEW_ROWS * K:
        return plus(_times_packed(a, b.reshape(N, blocks, -1), scales, zero_points, bits), bias)
    block_of = np.arange(K) // block_size if blocks_of_rows is None else blocks_of_rows[:K]
    zero_points, scales = (xp.take(x, block_of, 1) for x in (zero_points, scales))
    weights = (as_float(_unpacked(b.reshape(N, -1), bits)[:, :K]) - zero_points) * scales
    return plus(xp.matmul(a, weights.astype(a.dtype, copy=False).T), bias)
