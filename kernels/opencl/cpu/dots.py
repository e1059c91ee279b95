"""The instructions that a CPU multiplies with, and the choice among them.

Each works on 32-bit words. A word is a float, or two or four narrower numbers whose products are summed.
"""

from dataclasses import dataclass, replace

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.expr import Call, Const, Expr, Guarded
from onnx_exec.kernels.opencl.steps import Product
from onnx_exec.kernels.opencl.target import Target

# An AMX register holds this many rows of this many words.
MATRIX_SIDE = 16
# Two products of a byte and a weight up to this size still fit in 16 bits.
_SMALL_WEIGHT = 64
_MATRICES = "MATRIX_REGISTERS;"
_VNNI = {"avx512_vnni", "avx_vnni"}


@dataclass(frozen=True)
class Dot:
    operand: np.dtype
    total: np.dtype
    # Adds the products of {a} and {b} to {c}. The macros are in x86.cl and emulated.cl.
    statement: str
    # Registers that the statement needs for itself.
    spare: int = 0
    # What a kernel says before its first statement.
    setup: str = ""
    # Whether each vector of weights is widened as it is loaded.
    widens: bool = False

    @property
    def on_matrices(self) -> bool:
        """Whether the registers hold matrices rather than vectors."""
        return self.setup == _MATRICES

    @property
    def pack(self) -> int:
        """Operands in a word."""
        return 4 // self.operand.itemsize

    @property
    def words(self) -> int:
        """The words along the depth that one instruction takes."""
        return MATRIX_SIDE if self.on_matrices else 1

    @property
    def speed(self) -> int:
        """Roughly, the words that it gets through in the time that a float's instruction needs for one."""
        return 4 if self.on_matrices else 1


FLOATS = Dot(dtypes.FLOAT32, dtypes.FLOAT32, "{c} += {a} * {b};")
_WIDENED = replace(FLOATS, widens=True)
_BFLOATS = Dot(dtypes.BFLOAT16, dtypes.FLOAT32, "ADD_BFLOATS({c}, {a}, {b});", 1, "BFLOAT_REGISTERS;")
_BFLOAT_MATRICES = Dot(dtypes.BFLOAT16, dtypes.FLOAT32, "MATRIX_BFLOATS({c}, {a}, {b});", setup=_MATRICES)
# Of the bytes, `a` are unsigned and `b` signed.
_BYTES = Dot(dtypes.UINT8, dtypes.INT32, "ADD_BYTES({c}, {a}, {b});")
_BYTE_MATRICES = Dot(dtypes.UINT8, dtypes.INT32, "MATRIX_BYTES({c}, {a}, {b});", setup=_MATRICES)
_SMALL_BYTES = Dot(dtypes.UINT8, dtypes.INT32, "{c} += SMALL_BYTES({a}, {b});", spare=2)
_SHORTS = Dot(dtypes.INT16, dtypes.INT32, "ADD_SHORTS({c}, {a}, {b});")
_SHORTS_IN_TWO_STEPS = Dot(dtypes.INT16, dtypes.INT32, "{c} += SHORTS({a}, {b});", spare=1)
_PORTABLE_SHORTS = Dot(
    dtypes.INT16,
    dtypes.INT32,
    "{c} += ({a} >> 16) * ({b} >> 16) + ({a} << 16 >> 16) * ({b} << 16 >> 16);",
    spare=1,
)


def byte_speed(target: Target) -> float:
    """Roughly how many times faster than floats the target multiplies bytes."""
    return 4 if target.features & _VNNI else 1.5 if "avx2" in target.features else 0


def float_dot(narrow: np.dtype | None, target: Target) -> Dot:
    """For operands that may be rounded to `narrow`."""
    if narrow != dtypes.BFLOAT16:
        return FLOATS if narrow is None else _WIDENED
    if "amx_bf16" in target.features:
        return _BFLOAT_MATRICES
    return _BFLOATS if "avx512_bf16" in target.features else _WIDENED


def as_bytes(a: Expr) -> Expr | None:
    """The unsigned bytes that `a` widens, if it does, padded as it is."""
    if isinstance(a, Call) and a.function == "cast" and a.args[0].dtype == dtypes.UINT8:
        return a.args[0]
    if isinstance(a, Guarded) and isinstance(fill := a.args[1], Const) and fill.value == 0:
        inside = as_bytes(a.args[0])
        return inside and Guarded(a.conditions, inside, Const(0, dtypes.UINT8))
    return None


def choose_dot(step: Product, target: Target) -> Dot | None:
    """The widest instruction that the operands and the CPU allow."""
    if step.total.dtype == dtypes.FLOAT32:
        return float_dot(step.narrow, target)
    if (step.a.dtype, step.total.dtype) != (dtypes.INT16, dtypes.INT32):
        return None
    if "avx2" not in target.features:
        return _PORTABLE_SHORTS
    weights = expr.constant_view(step.b, [*step.batch, *step.depth, step.column])
    least, greatest = (int(weights.min()), int(weights.max())) if weights is not None else (-256, 256)
    bytes_in = as_bytes(step.a) is not None
    if target.features & _VNNI:
        if bytes_in and least >= -128 and greatest < 128:
            return _BYTE_MATRICES if "amx_int8" in target.features else _BYTES
        return _SHORTS
    return _SMALL_BYTES if bytes_in and max(-least, greatest) <= _SMALL_WEIGHT else _SHORTS_IN_TWO_STEPS
