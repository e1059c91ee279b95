"""Attention on tensor cores, with the scores in registers and the softmax kept up as keys go by.

A warp takes 16 or 32 queries and reads keys and values straight from global memory. Where there are
few queries, several warps share the keys and merge their results.
"""

from typing import NamedTuple

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.expr import Call, Const, Expr, Load, Reduce
from onnx_exec.kernels.opencl.gpu.direct import multiply, multiply_fragments
from onnx_exec.kernels.opencl.gpu.fragments import WARPS, Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import output_spots
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, WAIT, GpuPrinter, Spot, lane, vector
from onnx_exec.kernels.opencl.gpu.tiling import CHUNK, chained_local_bytes
from onnx_exec.kernels.opencl.loops import materialise
from onnx_exec.kernels.opencl.printer import Printed
from onnx_exec.kernels.opencl.steps import Attention, Kernel, Loop, Product
from onnx_exec.kernels.opencl.target import Target

MAX_HEAD = 128
TUNE = False


class Tiling(NamedTuple):
    warps: Warps
    # The keys that a warp takes at a time.
    keys: int
    resident: int


def fits(depth: Size, columns: Size, target: Target) -> bool:
    return "mma" in target.features and all(
        isinstance(n, int) and 0 < n <= MAX_HEAD and n % 8 == 0 for n in (depth, columns)
    )


def unfused(step: Attention) -> list[Product | Loop]:
    """The same as two products with a softmax between them, for operands that must stay wide."""
    rows = [*step.batch, step.query]
    scoring, scores = materialise(step.score, [*rows, step.key])

    def over_keys(function: str, term: Expr) -> Reduce:
        key = Axis("r", step.key.extent)
        return Reduce(function, expr.rewriter({step.key: key.index})(term), [key])

    power = Call("exp", [Call("subtract", [scores, over_keys("maximum", scores)])])
    weight: Expr = Call("divide", [power, over_keys("add", power)])
    if step.zero_masked:
        weight = Call("where", [Call("isnan", [weight], dtypes.BOOL), Const(0, weight.dtype), weight])
    softmax, weights = materialise(weight, [*rows, step.key])
    return [
        Product(
            step.batch, [step.query], step.key, [step.depth], step.q, step.k, step.product, scoring.store
        ),
        softmax,
        Product(step.batch, [step.query], step.column, [step.key], weights, step.v, step.total, step.store),
    ]


def tilings(step: Attention, target: Target) -> list[Tiling]:
    """Best first: the most warps to a block of queries that still leave every tile a unit of its own."""
    heads, queries, keys = (estimate(n) for n in (count(step.batch), step.query.extent, step.key.extent))
    n, head = 4 * ceil_div(int(step.column.extent), CHUNK), max(step.column.extent, step.depth.extent)
    found = []
    for shares in (8, 4, 2, 1):
        warps = Warps(WARPS // shares, 1, shares, 1, n)
        fills = heads * ceil_div(queries, 16) <= target.units * warps.rows
        if (
            fills
            and (shares == 1 or keys > 8 * shares)
            and _local_bytes(warps) <= chained_local_bytes(target)
        ):
            block = min(16 * ceil_div(keys, 16 * shares), 64 if head <= 64 else 32)
            found.append(Tiling(warps, block, 1))
    found += [
        Tiling(Warps(8, 1, 1, m, n), k, r)
        for m, k, r in [
            (1, 32, 2),
            (2, 32, 1),
            (2, 64, 1),
            (1, 64, 2),
            (2, 16, 2),
            (2, 32, 2),
            (1, 16, 3),
            (1, 48, 2),
            (2, 48, 1),
        ]
    ] * (not found and TUNE)
    m = 2 if head <= 32 and queries > 16 else 1
    return [*found, Tiling(Warps(WARPS, 1, 1, m, n), 32 if head <= 64 else 16, 2 if head <= 64 else 1)]


def _local_bytes(warps: Warps) -> int:
    return warps.partial_bytes + 8 * warps.depth * warps.height if warps.depth > 1 else 0


def _without_flat_masks(score: Expr) -> Expr:
    """Exporters leave masks that hold one number all over."""
    flat = {}
    for x in expr.walk(score):
        contents = x.buffer.contents if isinstance(x, Load) else None
        if contents and not contents.pack and contents.source.dtype == x.dtype and contents.source.size:
            first = contents.source.flat[0]
            if (contents.source == first).all():
                flat[x] = Const(first.item(), x.dtype)
    return expr.rewriter({}, flat)(score)


def generate(step: Attention, dtype: np.dtype, target: Target) -> list[Kernel]:
    return [_Attention(step, dtype, tilings(step, target)[0], target).kernel()]


class _Attention:
    def __init__(self, step: Attention, dtype: np.dtype, tiling: Tiling, target: Target) -> None:
        self.step, self.dtype, self.tiling, self.warps = step, dtype, tiling, tiling.warps
        self.code = code = GpuPrinter(target, step.store)
        self.score = _without_flat_masks(step.score)
        self.height = 16 * self.warps.m
        self.blocks = [*step.batch, Axis("block", ceil_div(step.query.extent, self.height))]
        self.tile = Axis("tile", ceil_div(count(self.blocks), self.warps.rows))
        self.sums = Fragments(
            code, self.warps, lambda row, n, width: output_spots(code, *self._row(row), step.column, n, width)
        )
        self.rows = [self._row(row)[0] for row in self.sums.rows()]

    def _row(self, row: Size) -> tuple[dict[Symbol, Size], list[str]]:
        """The head and the query of one of the tile's rows."""
        code, query = self.code, self.step.query
        at, inside = code.locate("block", self.tile.index * self.warps.rows + row // self.height, self.blocks)
        index, tests = code.clamp(
            "query", at[self.blocks[-1]] * self.height + row % self.height, query.extent
        )
        return {**at, query: index}, [*inside, *tests]

    def kernel(self) -> Kernel:
        code, step, warps, keys = self.code, self.step, self.warps, self.tiling.keys
        count_rows = len(self.rows)
        code.line(f"float top[{count_rows}] = {{{', '.join(['-INFINITY'] * count_rows)}}};")
        code.line(f"float total[{count_rows}] = {{0}}, peak[{count_rows}], other[{count_rows}];")
        code.line(WAIT)
        queries = [self._read(step.q, row, step.depth) for row in self.rows]
        turns = ceil_div(step.key.extent, keys * warps.depth)
        with code.bind(self.rows[0]), code.loop("turn", turns, unroll=1) as turn:
            first = (turn * warps.depth + self.sums.share) * keys
            places: list[dict[Symbol, Size]] = [
                {step.key: code.clamp("key", first + n + self.sums.group, step.key.extent)[0]}
                for n in range(0, keys, 8)
            ]
            key_words = [self._read(step.k, place, step.depth) for place in places]
            value_words = [self._read(step.v, place, step.column) for place in places]
            code.line(f"float scores[{warps.m * keys // 2}] = {{0}};")
            for rows, columns in zip(zip(*queries), zip(*key_words)):
                multiply(code, self.dtype, "scores", rows, columns)
            self._score(first)
            self._soften()
            self._mix(value_words)
        self._across_quad("total", "{} + {}")
        self._normalise()
        self.sums.finish(step.total, step.store)
        sides = (count(step.batch), step.query.extent, step.key.extent, step.depth.extent)
        label = "attention {} of {} x {} x {}".format(*map(estimate, sides))
        return code.finished(label, self.tile.extent, _local_bytes(warps), self.tiling.resident)

    def _read(self, x: Expr, place: dict[Symbol, Size], axis: Axis) -> list[str]:
        """This lane's eight elements of each chunk of `axis`."""
        code, words = self.code, []
        for first in range(0, int(axis.extent), CHUNK):
            start, tests = code.clamp(axis.name, first + self.sums.quad * 8, axis.extent, 8)
            with code.visit(Spot(place, axis, start, 8)):
                words.append(code.bits(x, self.dtype, tests).text)
        return words

    @staticmethod
    def _held(array: str, fragments: int, row: int) -> list[str]:
        """The elements of an array of fragments that lie in one of this lane's rows."""
        return [
            f"{array}[{(row // 2 * fragments + n) * 4 + row % 2 * 2 + e}]"
            for n in range(fragments)
            for e in (0, 1)
        ]

    def _scores(self, row: int) -> list[str]:
        return self._held("scores", self.tiling.keys // 8, row)

    def _score(self, first: Size) -> None:
        code, step = self.code, self.step
        for r, row in enumerate(self.rows):
            scores = iter(self._scores(r))
            for n in range(0, self.tiling.keys, 8):
                for spot in output_spots(code, row, [], step.key, first + n + self.sums.quad * 2, 2):
                    held = [next(scores) for _ in range(spot.width)]
                    code.preload(self.score, [spot], weights=False)
                    with code.visit(spot), code.block():
                        product = code.let(f"float{spot.width}".rstrip("1"), vector("float", held))
                        code.define(step.product, Printed(product, spot.width))
                        value = code.value(self.score)
                        for e, name in enumerate(held):
                            outside = f"!({' && '.join(spot.tests)}) ? -INFINITY : " if spot.tests else ""
                            code.line(f"{name} = {outside}{lane(value, e)};")

    def _across_quad(self, array: str, combine: str) -> None:
        for mask in (1, 2):
            self.code.line(f"SHUFFLE(other, {array}, {len(self.rows)}, {mask});")
            for r in range(len(self.rows)):
                self.code.line(f"{array}[{r}] = {combine.format(f'{array}[{r}]', f'other[{r}]')};")

    def _soften(self) -> None:
        """Turn the scores into powers, and rescale what was summed under an earlier maximum."""
        code = self.code
        for r in range(len(self.rows)):
            code.line(f"peak[{r}] = top[{r}];")
            for score in self._scores(r):
                code.line(f"peak[{r}] = fmax(peak[{r}], {score});")
        self._across_quad("peak", "fmax({}, {})")
        for r in range(len(self.rows)):
            base = code.let("float", f"fmax(peak[{r}], -FLT_MAX)")
            fade = code.let("float", f"quick_exp(top[{r}] - {base})")
            code.line(f"top[{r}] = peak[{r}];")
            for score in self._scores(r):
                code.line(f"{score} = quick_exp({score} - {base});")
            code.line(f"total[{r}] = total[{r}] * {fade} + {' + '.join(self._scores(r))};")
            code.line(" ".join(f"{held} *= {fade};" for held in self._held("sums", self.warps.n, r)))

    def _mix(self, value_words: list[list[str]]) -> None:
        code, n = self.code, self.warps.n
        for first in range(0, len(value_words), 2):
            with code.block():
                words = [
                    f"{word}.{part}"
                    for key in value_words[first : first + 2]
                    for word in key
                    for part in "xyzw"
                ]
                code.line(f"uint values[] = {{{', '.join(words)}}};")
                code.line(f"TRANSPOSE(values, {2 * n});")
                a = []
                for m in range(self.warps.m):
                    start = (m * len(value_words) + first) * 4
                    a.append(code.pack([f"scores[{start + e}]" for e in range(8)], self.dtype).text)
                b = [f"(uint2)(values[{j}], values[{n + j}])" for j in range(n)]
                multiply_fragments(code, self.dtype, "sums", a, b)

    def _normalise(self) -> None:
        """Divide by the whole row's total, so that the warps' sums only have to be added."""
        code, warps = self.code, self.warps
        if warps.depth > 1:
            code.line(f"local float2 *notes = (local float2 *)(shared + {warps.partial_bytes});")
            with code.block(f"if ({code.text(self.sums.quad)} == 0)"):
                for r, row in enumerate(self.sums.rows()):
                    code.line(
                        f"notes[{code.text(row * warps.depth + self.sums.share)}] = (float2)(top[{r}], total[{r}]);"
                    )
            code.line(BARRIER)
        for r, row in enumerate(self.sums.rows()):
            own, whole = "1", f"total[{r}]"
            if warps.depth > 1:
                notes = [
                    code.let("float2", f"notes[{code.text(row * warps.depth + n)}]")
                    for n in range(warps.depth)
                ]
                base = "-FLT_MAX"
                for note in notes:
                    base = code.let("float", f"fmax({base}, {note}.x)")
                own = f"quick_exp(top[{r}] - {base})"
                whole = code.let(
                    "float", " + ".join(f"{note}.y * quick_exp({note}.x - {base})" for note in notes)
                )
            scale = code.let("float", f"{own} * quick_inverse({whole})")
            keep = f"!({whole} > 0) ? 0 : " if self.step.zero_masked else ""
            code.line(
                " ".join(f"{held} = {keep}{held} * {scale};" for held in self._held("sums", warps.n, r))
            )
