"""Elementwise work and reductions on a GPU."""

from collections.abc import Iterator, Sequence

from onnx_exec.ir import dtypes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import expr, loops
from onnx_exec.kernels.opencl.expr import Expr, Load, Reduce
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, WAIT, GpuPrinter, Spot, widest_access
from onnx_exec.kernels.opencl.loops import best_axis, dividing_width, extents
from onnx_exec.kernels.opencl.printer import Printed
from onnx_exec.kernels.opencl.steps import Kernel, Loop
from onnx_exec.kernels.opencl.target import Target

WARP = 32
# The most vectors that a work-item has in flight.
UNROLL = 8


def generate(step: Loop, target: Target) -> list[Kernel]:
    return loops.generate(step, target, _template)


def _template(step: Loop, reductions: list[Reduce], target: Target) -> Kernel:
    return Rows(step, GpuPrinter(target, step.store)).kernel() if reductions else _elementwise(step, target)


def _elementwise(step: Loop, target: Target) -> Kernel:
    code, axis = GpuPrinter(target, step.store), best_axis(step.store, step.axes, target)
    width = dividing_width(axis, widest_access(step.store, target))
    vectors = count(step.axes) // width
    gathers = any(
        isinstance(x, Load) and expr.step_along(x.address, axis) is None for x in expr.walk(step.store)
    )
    if gathers and isinstance(axis.extent, int) and axis.extent <= 4 * width:
        # A work-item takes a whole short line, whose divided indices are then constants.
        others = [other for other in step.axes if other is not axis]
        tile = Axis("tile", ceil_div(count(others), target.threads))
        at, tests = code.locate("item", tile.index * target.threads + code.thread, others)
        spots = [Spot(at, axis, start, width, tests) for start in range(0, axis.extent, width)]
    else:
        repeats = min(ceil_div(estimate(vectors), target.units * target.threads), 4) or 1
        tile = Axis("tile", ceil_div(vectors, repeats * target.threads))
        first = tile.index * repeats * target.threads + code.thread
        spots = [
            code.spot("item", first + n * target.threads, step.axes, axis, width) for n in range(repeats)
        ]
    code.preload(step.store, spots, weights=True)
    code.line(WAIT)
    for spot in spots:
        with code.visit(spot):
            code.value(step.store.value)
    for spot in spots:
        with code.visit(spot):
            code.store_if(spot.tests, step.store)
    return code.finished(f"elementwise {extents(step.axes)}", tile.extent)


class Rows:
    """A team of work-items makes one pass per reduction, and one over the axes they are broadcast along.

    Vectors lie either along the reductions, with a team's members side by side, or across the rows,
    with the teams side by side. Short passes are unrolled, so that they share their loads.
    """

    def __init__(self, step: Loop, code: GpuPrinter, team: int = 0) -> None:
        """A `team` of a given size lies along the reductions."""
        self.step, self.code, self.target = step, code, code.target
        self.reductions = reductions = [x for x in expr.walk(step.store) if isinstance(x, Reduce)]
        first, target = reductions[0], code.target
        self.rows = [axis for axis in step.axes if any(axis in x.axes for x in reductions)]
        self.rest = [axis for axis in step.axes if axis not in self.rows] or [Axis("i", 1)]
        self.widest = widest_access(step.store, target)
        self.axis = first.over[-1] if team else best_axis(first, [*self.rows, first.over[-1]], target)
        self.across = self.axis in self.rows
        self.width = dividing_width(self.axis, self.widest) if self.across else 1
        self.items = count(self.rows) // self.width
        self.team = team or self._team_size(estimate(self.items), estimate(self._pieces(first.over)))
        self.teams = target.threads // self.team
        thread = self.code.thread
        self.member = thread // self.teams if self.across else thread % self.team
        self.local_bytes = 0
        # With many groups to hide latency, registers are better spent on those than on early weights.
        self._is_large = estimate(self.items) > 2 * target.units * self.teams

    def _pass_width(self, axes: Sequence[Axis]) -> int:
        return 1 if self.across else dividing_width(axes[-1], self.widest)

    def _pieces(self, axes: Sequence[Axis]) -> Size:
        return count(axes) // self._pass_width(axes)

    def _team_size(self, items: int, pieces: int) -> int:
        """Enough work-items to read a row in one piece, and to fill the device."""
        team, device = 1, self.target.units * self.target.threads
        while 2 * team <= min(pieces, self.target.threads // (2 if self.across and items > 1 else 1)):
            long = pieces > UNROLL * team and items * team < 4 * device
            if self.across:
                wanted = long or 2 * items * team <= device
            else:
                divides = pieces % team == 0 and pieces % (2 * team) and pieces <= 3 * team
                wanted = long or (team < WARP and not divides)
            if not wanted:
                break
            team *= 2
        return team

    def kernel(self) -> Kernel:
        tile = Axis("tile", ceil_div(self.items, self.teams))
        for tests in self.results(tile.index * self.teams):
            self.code.store_if(tests, self.step.store)
        label = f"reduce {extents(self.rows)} over {extents(self.reductions[0].over)}"
        return self.code.finished(label, tile.extent, self.local_bytes)

    def results(self, first: Size) -> Iterator[list[str]]:
        """Reduce the items from `first` on. Then yield at each vector to store, the tests that it exists."""
        code, store = self.code, self.step.store
        team = code.thread % self.teams if self.across else code.thread // self.team
        row = code.spot("item", first + team, self.rows, self.axis, self.width)
        with code.visit(row):
            if self._is_short(self.rest) and not self._is_large:
                code.preload(store, self._spots(self.rest), weights=True)
            code.line(WAIT)
            for reduction in self.reductions:
                code.hoist(reduction.args[0], set(self.rows))
                code.define(reduction, self._reduce(reduction))
            code.hoist(store, set(self.rows))
            for tests in self._cover(self.rest, store):
                yield [*row.tests, *tests]

    def _is_short(self, axes: Sequence[Axis]) -> bool:
        pieces = self._pieces(axes)
        return isinstance(pieces, int) and pieces <= UNROLL * self.team

    def _spots(self, axes: Sequence[Axis], first: Size = 0) -> list[Spot]:
        """A member's vectors in the turns from `first` on, as many as are unrolled."""
        code, turns = self.code, ceil_div(self._pieces(axes), self.team)
        turns = ceil_div(turns, ceil_div(turns, UNROLL)) if isinstance(turns, int) and turns else UNROLL // 2
        spots = [
            code.spot(
                "at", (first * turns + n) * self.team + self.member, axes, axes[-1], self._pass_width(axes)
            )
            for n in range(turns)
        ]
        if not self.across:
            return spots
        start = code.first_lane(self.axis)
        return [Spot({**s.values, s.axis: s.start}, self.axis, start, self.width, s.tests) for s in spots]

    def _cover(self, axes: Sequence[Axis], root: Expr) -> Iterator[Sequence[str]]:
        """Bind `axes` to each of this member's vectors, and yield the tests that it is not a spare one."""

        def visit(spots: list[Spot]) -> Iterator[Sequence[str]]:
            self.code.preload(root, spots, weights=False)
            for spot in spots:
                with self.code.visit(spot):
                    yield spot.tests

        turns = ceil_div(self._pieces(axes), self.team)
        if self._is_short(axes):
            yield from visit(self._spots(axes)) if turns else ()
            return
        rounds = ceil_div(turns, UNROLL if isinstance(turns, int) else UNROLL // 2)
        with self.code.loop("round", rounds, unroll=1) as first:
            yield from visit(self._spots(axes, first))

    def _reduce(self, x: Reduce) -> Printed:
        code = self.code
        total = Printed(code.name("total"), self.width * self._pass_width(x.over))
        code.line(f"{c_type(x.dtype, total.width)} {total.text} = {self._neutral(x)};")
        for tests in self._cover(x.over, x.args[0]):
            code.value(x.args[0])
            with code.block(f"if ({' && '.join(tests)})" if tests else ""):
                code.accumulate(total, x.function, x.args[0])
        while total.width > self.width:
            total = self._combine(x, [Printed(f"{total.text}.{h}", total.width // 2) for h in ("lo", "hi")])
        if self.team == 1:
            return total
        in_warp = code.has_ptx and not self.across and self.team <= WARP and x.dtype == dtypes.FLOAT32
        return self._shuffle(x, total) if in_warp else self._share(x, total)

    def _neutral(self, x: Reduce) -> str:
        return self.code.value(expr.identity(x.function, x.dtype)).text

    def _combine(self, x: Reduce, parts: Sequence[Printed]) -> Printed:
        total, *others = parts
        for other in others:
            total = self.code.apply(x.function, [total, other], x.dtype, x.dtype)
        return total

    def _shuffle(self, x: Reduce, total: Printed) -> Printed:
        code, mine, other = self.code, self.code.name("mine"), self.code.name("other")
        code.line(f"float {mine}[1] = {{{total.text}}}, {other}[1];")
        code.line("UNROLL")
        with code.block(f"for (int gap = {self.team // 2}; gap > 0; gap /= 2)"):
            code.line(f"SHUFFLE({other}, {mine}, 1, gap);")
            code.line(
                f"{mine}[0] = {self._combine(x, [Printed(f'{mine}[0]'), Printed(f'{other}[0]')]).text};"
            )
        return Printed(f"{mine}[0]")

    def _share(self, x: Reduce, total: Printed) -> Printed:
        """Combine the team's totals in local memory, and give each member the result."""
        code, kind = self.code, c_type(x.dtype, total.width)
        self.local_bytes = max(self.local_bytes, self.target.threads * total.width * max(x.dtype.itemsize, 4))
        mine, member, apart = code.name("mine"), code.text(self.member), self.teams if self.across else 1
        code.line(f"local {kind} *{mine} = (local {kind} *)shared + get_local_id(0);")
        code.line(f"*{mine} = {total.text};")
        left = self.team
        while left > 1:
            parts, left = min(left, 8), max(left // 8, 1)
            code.line(BARRIER)
            with code.block(f"if ({member} < {left})"):
                values = [Printed(f"{mine}[{n * left * apart}]", total.width) for n in range(parts)]
                code.line(f"*{mine} = {self._combine(x, values).text};")
        code.line(BARRIER)
        result = Printed(code.let(kind, f"{mine}[-({member}) * {apart}]"), total.width)
        if x is not self.reductions[-1]:
            code.line(BARRIER)
        return result
