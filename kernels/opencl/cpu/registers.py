"""The inner product of every CPU template: a block of sums held in vector registers.

Each step broadcasts one 32-bit word per row and multiplies it with a few vectors of words. A word is
a float, or a pair of 16-bit numbers where the CPU has an instruction that multiplies pairs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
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
_PAIRS = '__asm__("%s %%2, %%1, %%0" : "+v"({c}) : "v"({a}), "v"({b}));'
_SHORTS = '{{ int{w} p; __asm__("vpmaddwd %2, %1, %0" : "=v"(p) : "v"({a}), "v"({b})); {c} += p; }}'
_PORTABLE_SHORTS = "{c} += ({a} >> 16) * ({b} >> 16) + ({a} << 16 >> 16) * ({b} << 16 >> 16);"


def choose_dot(operand: np.dtype, total: np.dtype, narrow: np.dtype | None, target: Target) -> Dot | None:
    if total == dtypes.FLOAT32:
        if narrow == dtypes.BFLOAT16 and "avx512_bf16" in target.features and target.width == 16:
            return Dot(dtypes.BFLOAT16, total, _PAIRS % "vdpbf16ps")
        return FLOATS
    if (operand, total) != (dtypes.INT16, dtypes.INT32):
        return None
    if "avx512_vnni" in target.features and target.width == 16:
        return Dot(operand, total, _PAIRS % "vpdpwssd")
    return Dot(operand, total, _SHORTS if "avx2" in target.features else _PORTABLE_SHORTS, spare=1)


def block_shape(rows: Size, columns: Size, dot: Dot, target: Target) -> tuple[int, int]:
    """The rows and the vectors of a block. Weights are packed by its width, so that ignores `rows` if it can."""

    def most_rows(vectors: int) -> int:
        return min((target.registers - vectors - 1 - dot.spare) // vectors, MAX_HEIGHT)

    def cost(vectors: int) -> float:
        height = min(most_rows(vectors), rows) if isinstance(rows, int) else most_rows(vectors)
        cycles = max(height * vectors, height + vectors, 8) + 0.01 * abs(vectors - target.registers // 8)
        return ceil_div(estimate(columns), vectors * target.width) * cycles / height

    vectors = min(range(1, 5), key=cost)
    height = most_rows(vectors)
    if isinstance(rows, int):
        # The last block computes rows that are not there. A block also has a fixed cost.
        height = min(range(1, height + 1), key=lambda n: ceil_div(rows, n) * (max(n * vectors, 9) + 0.6))
    return height, vectors


class Block:
    """Sums for `rows` by `vectors` vectors, which start at zero."""

    def __init__(self, code: Printer, dot: Dot, rows: int, vectors: int) -> None:
        self.code, self.dot, self.width = code, dot, code.target.width
        self.type = c_type(dot.total, self.width)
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
        # With no register to spare, unrolled conversions of narrow weights would spill the sums.
        tight = (len(self.sums) + 1) * len(self.sums[0]) + 1 >= code.target.registers
        unroll = 2 if sizes.same(count % 2, 0) and not (tight and columns.dtype != self.dot.operand) else 1
        if isinstance(count, int) and count <= 9 and count % 2:
            unroll = count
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
