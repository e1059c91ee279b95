"""The inner product of every CPU template: a block of sums held in registers.

Each step broadcasts one word per row and multiplies it with a few vectors of words. On AMX, whose
registers hold matrices, a step takes 16 words of each row.
"""

from collections.abc import Callable, Sequence

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.cpu.dots import MATRIX_SIDE, Dot
from onnx_exec.kernels.opencl.cpu.instructions import include_macros
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.target import Target

# The most of a core's cache that one panel should take.
PANEL_SHARE = 0.2
MAX_HEIGHT = 12
# From the number of words along the depth to the statements that prefetch for them.
Ahead = Callable[[int], str] | None
# Where each row of a block starts.
Rows = Sequence[tuple[Buffer, Size]]


def most_rows(vectors: int, dot: Dot, target: Target) -> int:
    if dot.on_matrices:
        return 2 * MATRIX_SIDE
    # With more than three quarters of the registers taken, LLVM's scheduler spills the sums.
    sums = min(target.registers - vectors - 1 - dot.spare, target.registers * 3 // 4)
    return min(sums // vectors, MAX_HEIGHT)


def block_vectors(rows: Size, columns: Size, lines: Size, dot: Dot, target: Target, pieces: int = 0) -> int:
    """The width of a block. Weights are packed by it, so it ignores `rows` unless they are few.

    If the rows can be shared out in only so many `pieces`, narrower panels may keep more cores busy.
    """
    if dot.on_matrices:
        return 1 if estimate(columns) <= MATRIX_SIDE else 2

    # Among blocks that waste as little, a taller one widens fewer weights for each product.
    preferred = target.registers // 8 - 0.75 * dot.widens

    def cost(vectors: int) -> float:
        height = most_rows(vectors, dot, target)
        height = min(height, rows) if isinstance(rows, int) else height
        cycles = max(height * vectors, height + vectors, 8) + 0.01 * abs(vectors - preferred)
        panels = ceil_div(estimate(columns), vectors * target.width)
        return (ceil_div(panels * pieces, target.units) if pieces else panels) * cycles / height

    # A panel of so many `lines` and the next, which is being fetched, must leave room for the rows.
    fitting = int(target.cache_bytes * PANEL_SHARE) // max(4 * target.width * estimate(lines), 1)
    return min(range(1, 1 + min(max(fitting, 2), 4)), key=cost)


def block_height(rows: Size, vectors: int, dot: Dot, target: Target) -> int:
    """For blocks of equal height, the last of which computes rows that are not there."""
    most = most_rows(vectors, dot, target)
    if not isinstance(rows, int):
        return most
    if dot.on_matrices:
        return MATRIX_SIDE if rows <= MATRIX_SIDE else most
    # Each block also streams a panel.
    stream = 0.3 * vectors * target.width / 8
    return min(range(1, most + 1), key=lambda n: ceil_div(rows, n) * (max(n * vectors, 9) + stream))


def array_of_sums(code: Printer, dot: Dot, rows: int, vectors: int) -> str:
    """Private memory for a block to spill to, so that an epilogue can loop over its sums."""
    array = code.name("sums")
    code.line(f"{c_type(dot.total, code.target.width)} {array}[{rows * vectors}];")
    return array


def prepare(code: Printer, dot: Dot) -> None:
    """What a kernel does first, if it has blocks."""
    if dot.pack > 1:
        include_macros(code)
    if dot.setup:
        code.line(dot.setup)


def new_block(code: Printer, dot: Dot, rows: int, vectors: int) -> "Block":
    """Sums for `rows` by `vectors` vectors, which start at zero."""
    return (_MatrixBlock if dot.on_matrices else Block)(code, dot, rows, vectors)


class Block:
    def __init__(self, code: Printer, dot: Dot, rows: int, vectors: int) -> None:
        self.code, self.dot, self.width = code, dot, code.target.width
        self.rows, self.vectors = rows, vectors
        self.type = c_type(dot.total, self.width)
        self._clear()

    def _clear(self) -> None:
        stem = self.code.name("sum")
        self.sums = [[f"{stem}_{row}{vector}" for vector in range(self.vectors)] for row in range(self.rows)]
        for row in self.sums:
            self.code.line(f"{self.type} {', '.join(f'{name} = 0' for name in row)};")

    def _words(self, buffer: Buffer, address: Size, width: int) -> Printed:
        code = self.code
        if self.dot.pack == 1:
            return code.load(buffer, address, width)
        words = code.vector_at("int", code.at(buffer, address), width)
        return Printed(code.let(c_type(dtypes.INT32, width), words, reuse=False), width)

    def _multiply(self, rows: Rows, columns: Buffer, address: Size) -> None:
        """One step: a word from each place in `rows`, times the words at `address` in `columns`."""
        code, span = self.code, self.width * self.dot.pack
        vectors = [self._words(columns, address + n * span, self.width).text for n in range(self.vectors)]
        word = c_type(dtypes.INT32 if self.dot.pack > 1 else self.dot.total, self.width)
        for sums, (buffer, at) in zip(self.sums, rows, strict=True):
            a = code.let(word, f"({word})({self._words(buffer, at, 1).text})", "a")
            pairs = zip(sums, vectors, strict=True)
            code.line(" ".join(self.dot.statement.format(a=a, b=b, c=c) for c, b in pairs))

    def _unrolling(self, count: Size, converts: bool) -> int:
        """Steps per turn of the loop. Unrolled, LLVM keeps more operands alive, and may spill the sums."""
        rows, vectors = self.rows, self.vectors
        if isinstance(count, int) and count <= 9 and count % 2 and rows * vectors <= 12:
            return count
        full = converts and (rows + 1) * vectors + 1 >= self.code.target.registers
        tight = rows > 8 or rows * vectors > 16 or full
        return 2 if sizes.same(count % 2, 0) and not tight else 1

    def run(self, rows: Rows, step: Size, columns: Buffer, count: Size, ahead: Ahead = None) -> None:
        """`count` words. Rows move on by `step`, and the cursor `columns` by one line of a panel."""
        code, line = self.code, self.vectors * self.width * self.dot.pack
        words = self.dot.words * self._unrolling(count, converts=columns.dtype != self.dot.operand)
        with code.loop("k", count // words, unroll=1, hot=True) as k:
            if ahead:
                code.line(ahead(words))
            for n in range(0, words, self.dot.words):
                self._multiply([(row, at + (k * words + n) * step) for row, at in rows], columns, n * line)
            code.advance(columns, words * line)

    def write(self, buffer: Buffer, address: Size, row_stride: Size) -> None:
        for row, sums in enumerate(self.sums):
            for vector, name in enumerate(sums):
                at = address + row * row_stride + vector * self.width
                self.code.write(buffer, at, Printed(name, self.width))

    def spill(self, array: str) -> None:
        for row, sums in enumerate(self.sums):
            self.code.line(" ".join(f"{array}[{row * len(sums) + n}] = {x};" for n, x in enumerate(sums)))


class _MatrixBlock(Block):
    """Registers 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 columns. Rows must be evenly spaced."""

    def _parts(self) -> list[tuple[int, int, int]]:
        """The register, the first row and the vector of each matrix of sums."""
        rows = range(self.rows // MATRIX_SIDE)
        return [(2 * row + n, row * MATRIX_SIDE, n) for row in rows for n in range(self.vectors)]

    def _clear(self) -> None:
        self.code.line(" ".join(f"MATRIX_ZERO({register});" for register, _, _ in self._parts()))

    def _unrolling(self, count: Size, converts: bool) -> int:
        return 1

    def _multiply(self, rows: Rows, columns: Buffer, address: Size) -> None:
        code, span = self.code, self.width * self.dot.pack
        pitch = code.text((rows[1][1] - rows[0][1]) * self.dot.operand.itemsize)
        for register, row, vector in self._parts():
            a, b = 4 + row // MATRIX_SIDE, 6 + vector
            if vector == 0:
                code.line(f"MATRIX_LOAD({a}, {code.at(*rows[row])}, {pitch});")
            if row == 0:
                code.line(
                    f"MATRIX_LOAD({b}, {code.at(columns, address + vector * span)}, {64 * self.vectors});"
                )
            code.line(self.dot.statement.format(a=a, b=b, c=register))

    def write(self, buffer: Buffer, address: Size, row_stride: Size) -> None:
        for register, row, vector in self._parts():
            start = self.code.at(buffer, address + row * row_stride + vector * self.width, written=True)
            self.code.line(f"MATRIX_STORE({register}, global, {start}, {self.code.text(4 * row_stride)});")

    def spill(self, array: str) -> None:
        for register, row, vector in self._parts():
            start = f"{array} + {row * self.vectors + vector}"
            self.code.line(f"MATRIX_STORE({register}, private, {start}, {64 * self.vectors});")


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

    def statements(lines: int) -> str:
        fetches = "".join(f"PREFETCH({name} + {n}); " for n in range(0, share * lines, 64))
        return f"{fetches}{name} += {share * lines};"

    return statements


def spilled(code: Printer, array: str, dtype: np.dtype, position: Size) -> Printed:
    """The lanes now bound, from an array that a block was spilled to."""
    if code.width == code.target.width:
        return Printed(f"{array}[{code.text(position // code.width)}]", code.width)
    element = f"(({c_type(dtype)} *){array} + {code.text(position)})"
    text = f"vload{code.width}(0, {element})" if code.width > 1 else f"*{element}"
    return Printed(code.let(c_type(dtype, code.width), text, reuse=False), code.width)
