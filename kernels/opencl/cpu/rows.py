"""The ways to cut a product's rows into blocks whose sums fit in the registers."""

from dataclasses import dataclass

from onnx_exec.ir import sizes
from onnx_exec.ir.sizes import Size, ceil_div, minimum
from onnx_exec.kernels.opencl.code import Code

# A block's first and last row.
Span = tuple[Size, Size]


@dataclass(frozen=True)
class Blocks:
    """Blocks of `height` rows, of which the last may have fewer."""

    rows: Size
    height: int

    @property
    def count(self) -> Size:
        return ceil_div(self.rows, self.height)

    @property
    def heights(self) -> list[int]:
        """Those that get code of their own, the greatest first. A block that has fewer rows repeats one."""
        return [self.height]

    @property
    def shortest(self) -> int:
        return 1

    def covering(self, first_row: Size, stop_row: Size) -> tuple[Size, Size]:
        """The range of blocks over a range of an image's whole lines."""
        return first_row // self.height, ceil_div(stop_row, self.height)

    def span(self, code: Code, block: Size) -> Span:
        return self._named(code, block * self.height, (block + 1) * self.height - 1)

    def _named(self, code: Code, first: Size, last: Size) -> Span:
        first, last = (code.integer("row", minimum(row, self.rows - 1), self.rows) for row in (first, last))
        return first, last


@dataclass(frozen=True)
class Overlapping(Blocks):
    """Full blocks within each `line` of rows. A line's last block overlaps the one before."""

    line: int

    @property
    def count(self) -> Size:
        return self.covering(0, self.rows)[1]

    @property
    def shortest(self) -> int:
        return self.height

    def covering(self, first_row: Size, stop_row: Size) -> tuple[Size, Size]:
        if sizes.same(self.line, self.rows):
            return super().covering(first_row, stop_row)
        per_line = ceil_div(self.line, self.height)
        return first_row // self.line * per_line, stop_row // self.line * per_line

    def span(self, code: Code, block: Size) -> Span:
        per_line = ceil_div(self.line, self.height)
        line, block = (
            (0, block) if sizes.same(self.line, self.rows) else (block // per_line, block % per_line)
        )
        first = code.integer("line", line, self.rows // self.line) * self.line
        first += code.moved_inside("row", block * self.height, self.height, self.line)
        return first, first + self.height - 1


class Uneven(Blocks):
    """The last blocks lack one row each, so that no row is computed twice. That takes twice the code."""

    @property
    def heights(self) -> list[int]:
        return [self.height, self.height - 1]

    @property
    def shortest(self) -> int:
        return self.height - 1 if isinstance(self.rows, int) else 1

    def span(self, code: Code, block: Size) -> Span:
        left = self.rows - self.count * (self.height - 1)
        # `maximum` would decide a symbol for the present call, and other sizes would need another plan.
        full = max(left, 0) if isinstance(left, int) else code.integer("full", f"max({code.text(left)}, 0)")
        first, stop = (n * (self.height - 1) + minimum(n, full) for n in (block, block + 1))
        return self._named(code, first, stop - 1)
