"""Sums in the registers of tensor cores, and their way to the epilogue.

A warp holds fragments of 16 rows by 8 columns, of which a lane has two columns in two rows. The
columns of `b` are permuted so that a lane's pairs in a run of fragments are neighbours in the
result, which it can then store as one vector.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_exec.ir.sizes import Size
from onnx_exec.kernels.opencl.expr import Expr, Slot, Store
from onnx_exec.kernels.opencl.gpu.matrices import Layout
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, GpuPrinter, Spot, lane, vector
from onnx_exec.kernels.opencl.printer import Printed

WARPS = 8
# The epilogue's loads are started this many vectors at a time.
BATCH = 8


@dataclass(frozen=True)
class Warps:
    """How a group's warps share a tile's rows, columns and depth, and the fragments that each holds."""

    rows: int
    columns: int
    depth: int
    m: int
    n: int

    @property
    def height(self) -> int:
        return 16 * self.m * self.rows

    @property
    def width(self) -> int:
        return 8 * self.n * self.columns

    @property
    def run(self) -> int:
        return next(run for run in (4, 2, 1) if self.n % run == 0)

    @property
    def pitch(self) -> int:
        return self.width + 4

    @property
    def partial_bytes(self) -> int:
        """The local memory through which warps that share the depth add up their sums."""
        return 4 * self.depth * self.height * self.pitch if self.depth > 1 else 0

    def column_digits(self) -> tuple[Layout, Layout]:
        """Where a panel's columns go: the digits that pick a fragment, and those that pick its column."""
        fragment = [("n", self.width // (8 * self.run), 8 * self.run), ("n", self.run, 2)]
        return fragment, [("n", 4, 2 * self.run), ("n", 2, 1)]


class Fragments:
    """Declares the array `sums`. `place` gives the spots of some columns in one of the tile's rows.

    A warp's fragments lie one below the other or, if they are `grouped` as wgmma has them, 64 rows apart.
    """

    def __init__(
        self,
        code: GpuPrinter,
        warps: Warps,
        place: Callable[[Size, Size, int], list[Spot]],
        grouped: bool = False,
    ) -> None:
        self.code, self.warps = code, warps
        self.lane = code.integer("lane", code.thread % 32, 32)
        warp = code.integer("warp", code.thread // 32, code.target.threads // 32)
        down, self._apart = code.integer("top", warp % warps.rows, warps.rows), 64 if grouped else 16
        self.first_row = down * 16 * warps.m - grouped * (down % 4) * 16 * (warps.m - 1)
        self.first_fragment = (
            code.integer("left", warp // warps.rows % warps.columns, warps.columns) * warps.n
        )
        self.share = code.integer("share", warp // (warps.rows * warps.columns), warps.depth)
        self.group, self.quad = (
            code.integer("group", self.lane // 4, 8),
            code.integer("quad", self.lane % 4, 4),
        )
        self.count = 4 * warps.m * warps.n
        code.line(f"float sums[{self.count}] = {{0}};")
        self._place = place

    def rows(self) -> list[Size]:
        """This lane's rows in the tile."""
        return [
            self.first_row + self._apart * m + n + self.group for m in range(self.warps.m) for n in (0, 8)
        ]

    def _held(self) -> list[tuple[Size, Size, list[str]]]:
        """The row, the first column and the sums of each of this lane's vectors."""
        warps, held = self.warps, []
        for first in range(0, warps.n, warps.run):
            for half, row in enumerate(self.rows()):
                start = (half // 2 * warps.n + first) * 4 + half % 2 * 2
                sums = [f"sums[{start + 4 * n + pair}]" for n in range(warps.run) for pair in range(2)]
                held.append((row, (self.first_fragment + first) * 8 + self.quad * len(sums), sums))
        return held

    def _gathered(self) -> list[tuple[Size, Size, int, list[str]]]:
        """The row, the column, the width and the tests of each vector that this work-item adds up."""
        code, warps, threads = self.code, self.warps, self.code.target.threads
        width = 4 if warps.height * warps.width > 2 * threads else 2
        vectors, per_row, found = warps.height * warps.width // width, warps.width // width, []
        for first in range(0, vectors, threads):
            at, tests = code.clamp("at", first + code.thread, vectors)
            found.append((at // per_row, at % per_row * width, width, tests))
        return found

    def spots(self) -> list[Spot]:
        """Where this work-item runs the epilogue."""
        if self.warps.depth == 1:
            return [
                spot for row, column, sums in self._held() for spot in self._place(row, column, len(sums))
            ]
        return [
            Spot(spot.values, spot.axis, spot.start, spot.width, [*spot.tests, *tests])
            for row, column, width, tests in self._gathered()
            for spot in self._place(row, column, width)
        ]

    def start_at(self, bias: Expr | None) -> None:
        """Give each sum this value, or else zero. The warps must not share the depth."""
        sums = (name for *_, held in self._held() for name in held)
        for spot in self.spots():
            with self.code.visit(spot):
                value = self.code.value(bias) if bias else Printed("0")
            self.code.line(" ".join(f"{next(sums)} = {lane(value, n)};" for n in range(spot.width)))

    def finish(self, total: Slot, store: Store) -> None:
        sums = self._add_shares() if self.warps.depth > 1 else [s for *_, held in self._held() for s in held]
        store_sums(self.code, self.spots(), sums, total, store)

    def _add_shares(self) -> list[str]:
        code, warps, sums = self.code, self.warps, []
        code.line("local float *partial = (local float *)shared;")

        def at(share: Size, row: Size, column: Size, width: int) -> str:
            position = code.text((share * warps.height + row) * warps.pitch + column)
            return f"*(local float{width} *)(partial + {position})"

        for row, column, held in self._held():
            for n in range(0, len(held), 4):
                part = held[n : n + 4]
                code.line(f"{at(self.share, row, column + n, len(part))} = {vector('float', part)};")
        code.line(BARRIER)
        for row, column, width, _ in self._gathered():
            total = code.let(
                f"float{width}", " + ".join(at(n, row, column, width) for n in range(warps.depth))
            )
            sums += [f"{total}.s{n}" for n in range(width)]
        return sums


def store_sums(
    code: GpuPrinter, spots: Sequence[Spot], sums: Sequence[str], total: Slot, store: Store
) -> None:
    """Run the epilogue at each spot, on as many of the `sums` as it is wide."""
    taken, batch = 0, BATCH if len(sums) <= 128 else BATCH // 2
    for n, spot in enumerate(spots):
        if n % batch == 0:
            code.preload(store, spots[n : n + batch], weights=False)
        code.preload(store, [spot], weights=True)
        with code.visit(spot):
            values = Printed(vector("float", sums[taken : taken + spot.width]), spot.width)
            code.store_total(spot.tests, total, values, store)
        taken += spot.width
