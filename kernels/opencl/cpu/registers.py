"""The inner product of every CPU template: a block of sums held in vector registers.

Each step broadcasts one 32-bit word per row and multiplies it with a few vectors of words. A word is
a float, or two or four narrower numbers where the CPU has an instruction that multiplies them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Call
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Product
from onnx_exec.kernels.opencl.target import Target

MAX_HEIGHT = 12
# From the number of unrolled steps to the statements that prefetch for them.
Ahead = Callable[[int], str] | None


@dataclass(frozen=True)
class Dot:
    operand: np.dtype
    total: np.dtype
    # Adds the products of vectors {a} and {b} to {c}. {w} is their width.
    statement: str
    # Registers that the statement needs for itself.
    spare: int = 0

    @property
    def pack(self) -> int:
        """Operands in a word."""
        return 4 // self.operand.itemsize


FLOATS = Dot(dtypes.FLOAT32, dtypes.FLOAT32, "{c} += {a} * {b};")
# Where an instruction takes unsigned and signed bytes, `a` is the unsigned one.
_ASSEMBLY = '__asm__("%s %%2, %%1, %%0" : "+v"({c}) : "v"({a}), "v"({b}));'
_PORTABLE_SHORTS = "{c} += ({a} >> 16) * ({b} >> 16) + ({a} << 16 >> 16) * ({b} << 16 >> 16);"
# What vdpbf16ps computes, so that tests reach the code round it on any CPU.
_EMULATED_BFLOATS = (
    "{c} += as_float{w}({a} << 16) * as_float{w}({b} << 16)"
    " + as_float{w}({a} & -65536) * as_float{w}({b} & -65536);"
)
_X86 = """#define AS(type, x) __builtin_astype(x, type __attribute__((vector_size(%(bytes)d))))
#define SHORTS(a, b) as_int%(width)d(__builtin_ia32_pmaddwd%(bits)d(AS(short, a), AS(short, b)))
#define BYTES(a, b) \\
    SHORTS(__builtin_ia32_pmaddubsw%(bits)d(AS(char, a), AS(char, b)), (int%(width)d)0x10001)"""
# Two products of a byte and a weight up to this size still fit in 16 bits.
_SMALL_WEIGHT = 64


def choose_dot(step: Product, target: Target) -> Dot | None:
    """The widest instruction that the operands and the CPU allow."""
    total, wide = step.total.dtype, target.width == 16
    if total == dtypes.FLOAT32:
        if step.narrow == dtypes.BFLOAT16 and "avx512_bf16" in target.features and wide:
            return Dot(dtypes.BFLOAT16, total, _ASSEMBLY % "vdpbf16ps")
        if step.narrow == dtypes.BFLOAT16 and "emulated" in target.features:
            return Dot(dtypes.BFLOAT16, total, _EMULATED_BFLOATS)
        return FLOATS
    if (step.a.dtype, total) != (dtypes.INT16, dtypes.INT32):
        return None
    if "avx2" not in target.features:
        return Dot(dtypes.INT16, total, _PORTABLE_SHORTS, spare=1)
    weights = expr.constant_view(step.b, [*step.batch, *step.depth, step.column])
    least, greatest = (weights.min(), weights.max()) if weights is not None else (-256, 256)
    bytes_in = isinstance(step.a, Call) and step.a.function == "cast" and step.a.args[0].dtype == dtypes.UINT8
    if "avx512_vnni" in target.features and wide:
        if bytes_in and least >= -128 and greatest < 128:
            return Dot(dtypes.UINT8, total, _ASSEMBLY % "vpdpbusd")
        return Dot(dtypes.INT16, total, _ASSEMBLY % "vpdpwssd")
    if bytes_in and max(-least, greatest) <= _SMALL_WEIGHT:
        return Dot(dtypes.UINT8, total, "{c} += BYTES({a}, {b});", spare=2)
    return Dot(dtypes.INT16, total, "{c} += SHORTS({a}, {b});", spare=1)


def block_shape(rows: Size, columns: Size, dot: Dot, target: Target, pieces: int = 0) -> tuple[int, int]:
    """The rows and the vectors of a block. Weights are packed by its width, so that ignores `rows` if it can.

    If the rows can be shared out in only so many `pieces`, narrower panels may keep more cores busy.
    """

    def most_rows(vectors: int) -> int:
        # With more than three quarters of the registers taken, LLVM's scheduler spills the sums.
        sums = min(target.registers - vectors - 1 - dot.spare, target.registers * 3 // 4)
        return min(sums // vectors, MAX_HEIGHT)

    def cost(vectors: int) -> float:
        height = min(most_rows(vectors), rows) if isinstance(rows, int) else most_rows(vectors)
        cycles = max(height * vectors, height + vectors, 8) + 0.01 * abs(vectors - target.registers // 8)
        panels = ceil_div(estimate(columns), vectors * target.width)
        return (ceil_div(panels * pieces, target.units) if pieces else panels) * cycles / height

    vectors = min(range(1, 5), key=cost)
    height = most_rows(vectors)
    if isinstance(rows, int):
        # The last block computes rows that are not there. Each block also streams a panel.
        stream = 0.3 * vectors * target.width / 8
        height = min(range(1, height + 1), key=lambda n: ceil_div(rows, n) * (max(n * vectors, 9) + stream))
    return height, vectors


class Block:
    """Sums for `rows` by `vectors` vectors, which start at zero."""

    def __init__(self, code: Printer, dot: Dot, rows: int, vectors: int) -> None:
        self.code, self.dot, self.width = code, dot, code.target.width
        self.type = c_type(dot.total, self.width)
        if "SHORTS(" in dot.statement or "BYTES(" in dot.statement:
            code.helpers["SHORTS"] = _X86 % {
                "width": self.width,
                "bytes": 4 * self.width,
                "bits": 32 * self.width,
            }
        stem = code.name("sum")
        self.sums = [[f"{stem}_{row}{vector}" for vector in range(vectors)] for row in range(rows)]
        for row in self.sums:
            code.line(f"{self.type} {', '.join(f'{name} = 0' for name in row)};")

    def _words(self, buffer: Buffer, address: Size, width: int) -> Printed:
        code = self.code
        if self.dot.pack == 1:
            return code.load(buffer, address, width)
        words = code.vector_at("int", code.at(buffer, address), width)
        return Printed(code.let(c_type(dtypes.INT32, width), words, reuse=False), width)

    def multiply(self, rows: Sequence[tuple[Buffer, Size]], columns: Buffer, address: Size) -> None:
        """One step: a word from each place in `rows`, times the words at `address` in `columns`."""
        code, span = self.code, self.width * self.dot.pack
        vectors = [
            self._words(columns, address + n * span, self.width).text for n in range(len(self.sums[0]))
        ]
        word = c_type(dtypes.INT32 if self.dot.pack > 1 else self.dot.total, self.width)
        for sums, (buffer, at) in zip(self.sums, rows, strict=True):
            a = code.let(word, f"({word})({self._words(buffer, at, 1).text})", "a")
            pairs = zip(sums, vectors, strict=True)
            code.line(" ".join(self.dot.statement.format(a=a, b=b, c=c, w=self.width) for c, b in pairs))

    def _unrolling(self, count: Size, converts: bool) -> int:
        """Steps per turn of the loop. Unrolled, LLVM keeps more operands alive, and may spill the sums."""
        rows, vectors, registers = len(self.sums), len(self.sums[0]), self.code.target.registers
        if isinstance(count, int) and count <= 9 and count % 2 and rows * vectors <= 12:
            return count
        tight = rows > 8 or (converts and (rows + 1) * vectors + 1 >= registers)
        return 2 if sizes.same(count % 2, 0) and not tight else 1

    def run(
        self,
        rows: Sequence[tuple[Buffer, Size]],
        step: Size,
        columns: Buffer,
        count: Size,
        ahead: Ahead = None,
    ) -> None:
        """`count` steps. Rows move on by `step`, and the cursor `columns` by one line of a panel."""
        code, line = self.code, len(self.sums[0]) * self.width * self.dot.pack
        unroll = self._unrolling(count, converts=columns.dtype != self.dot.operand)
        with code.loop("k", count // unroll, unroll=1, hot=True) as k:
            if ahead:
                code.line(ahead(unroll))
            for n in range(unroll):
                self.multiply(
                    [(buffer, at + (k * unroll + n) * step) for buffer, at in rows], columns, n * line
                )
            code.advance(columns, unroll * line)

    def write(self, buffer: Buffer, address: Size, row_stride: Size) -> None:
        for row, sums in enumerate(self.sums):
            for vector, name in enumerate(sums):
                self.code.write(
                    buffer, address + row * row_stride + vector * self.width, Printed(name, self.width)
                )

    def spill(self) -> str:
        """Put the sums in a private array, so that an epilogue can loop over them."""
        array = self.code.name("sums")
        self.code.line(f"{self.type} {array}[{len(self.sums) * len(self.sums[0])}];")
        for row, sums in enumerate(self.sums):
            self.code.line(
                " ".join(f"{array}[{row * len(sums) + n}] = {name};" for n, name in enumerate(sums))
            )
        return array


def prefetcher(
    code: Printer, columns: Buffer, distance: Size, steps: Size, line: int, turn: Size, turns: int
) -> Callable[[int], str]:
    """Statements that fetch weights `distance` elements ahead, while the present ones are multiplied.

    `turns` blocks go through the same `steps` lines of a panel, and each fetches its share.
    """
    share, name = ceil_div(line * columns.dtype.itemsize, turns), code.name("ahead")
    start = distance * columns.dtype.itemsize + turn * steps * share
    code.line(f"ulong {name} = (ulong){code.at(columns, 0)} + {code.text(start)};")
    code.helpers["PREFETCH"] = "#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)"

    def statements(unrolled: int) -> str:
        fetches = "".join(f"PREFETCH({name} + {n}); " for n in range(0, share * unrolled, 64))
        return f"{fetches}{name} += {share * unrolled};"

    return statements


def spilled(code: Printer, array: str, dtype: np.dtype, position: Size) -> Printed:
    """The lanes now bound, from an array that a block was spilled to."""
    if code.width == code.target.width:
        return Printed(f"{array}[{code.text(position // code.width)}]", code.width)
    element = f"(({c_type(dtype)} *){array} + {code.text(position)})"
    text = f"vload{code.width}(0, {element})" if code.width > 1 else f"*{element}"
    return Printed(code.let(c_type(dtype, code.width), text, reuse=False), code.width)
