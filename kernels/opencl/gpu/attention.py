"""Attention on mma.sync, with the scores in registers and the softmax kept up as keys go by.

A warp takes 16 queries. Where there are few, several warps divide the keys among them and merge their
results. Where there are many, each warp reads some keys and values for the whole group.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.expr import Call, Const, Expr, Reduce
from onnx_exec.kernels.opencl.gpu.direct import multiply, multiply_fragments
from onnx_exec.kernels.opencl.gpu.fragments import WARPS, Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import output_spots
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, WAIT, GpuPrinter, Spot, lane, vector
from onnx_exec.kernels.opencl.gpu.softmax import Softmax, local_bytes
from onnx_exec.kernels.opencl.gpu.tiles import CHUNK
from onnx_exec.kernels.opencl.gpu.tiling import chained_local_bytes
from onnx_exec.kernels.opencl.loops import materialise
from onnx_exec.kernels.opencl.steps import Attention, Kernel, Loop, Product
from onnx_exec.kernels.opencl.target import Target

MAX_HEAD = 128
# Over so few keys, the rounding of the softmax's weights would not average out.
FEW_KEYS = 16
# A block's first key, each eight of its keys in chunks, and each sixteen of its values in pairs of fragments.
Block = tuple[Size, list[list[str]], list[list[str]]]


class Tiling(NamedTuple):
    warps: Warps
    # The keys that a warp takes at a time.
    keys: int
    resident: int
    # Whether the warps share a head's keys and values through local memory.
    staged: bool = False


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
        if fills and (shares == 1 or keys > 8 * shares) and local_bytes(warps) <= chained_local_bytes(target):
            block = min(16 * ceil_div(keys, 16 * shares), 64 if head <= 64 else 32)
            found.append(Tiling(warps, block, 1))
    block = 32 if head <= 64 else 16
    staged = Tiling(Warps(WARPS, 1, 1, 1, n), block, 3 if head <= 32 else 2 if head <= 64 else 1, staged=True)
    if queries > 64 and _staged_bytes(step, staged) <= chained_local_bytes(target):
        found.append(staged)
    return [*found, staged._replace(staged=False)]


def _staged_bytes(step: Attention, tiling: Tiling) -> int:
    chunks = sum(ceil_div(int(axis.extent), CHUNK) for axis in (step.depth, step.column))
    return 2 * WARPS * tiling.keys * chunks * CHUNK


def generate(step: Attention, dtype: np.dtype, tiling: Tiling, target: Target) -> list[Kernel]:
    return [_Attention(step, dtype, tiling, target).kernel()]


class _Attention:
    def __init__(self, step: Attention, dtype: np.dtype, tiling: Tiling, target: Target) -> None:
        self.step, self.dtype, self.tiling, self.warps = step, dtype, tiling, tiling.warps
        self.code = code = GpuPrinter(target, step.store)
        together = WARPS if tiling.staged else 1
        blocks = ceil_div(step.query.extent, 16 * together) * together
        self.blocks = [*step.batch, Axis("block", blocks)]
        self.tile = Axis("tile", ceil_div(count(self.blocks), self.warps.rows))
        self.sums = Fragments(
            code, self.warps, lambda row, n, width: output_spots(code, *self._row(row), step.column, n, width)
        )
        self.rows = [self._row(row)[0] for row in self.sums.rows()]
        self.softmax = Softmax(step, self.sums, self.rows)

    def _row(self, row: Size) -> tuple[dict[Symbol, Size], list[str]]:
        """The head and the query of one of the tile's rows."""
        code, query = self.code, self.step.query
        at, inside = code.locate("block", self.tile.index * self.warps.rows + row // 16, self.blocks)
        index, tests = code.clamp("query", at[self.blocks[-1]] * 16 + row % 16, query.extent)
        return {**at, query: index}, [*inside, *tests]

    def kernel(self) -> Kernel:
        code, step, warps, keys = self.code, self.step, self.warps, self.tiling.keys
        code.line(WAIT)
        queries = [self._read(step.q, row, step.depth) for row in self.rows]
        with code.bind(self.rows[0]):
            for first, key_words, value_words in (
                self._staged_blocks() if self.tiling.staged else self._blocks()
            ):
                code.line(f"float scores[{keys // 2}] = {{0}};")
                for rows, columns in zip(zip(*queries), zip(*key_words)):
                    multiply(code, self.dtype, "scores", rows, columns)
                self.softmax.take(first, keys)
                self._mix(value_words)
        self.softmax.normalise()
        self.sums.finish(step.total, step.store)
        memory = _staged_bytes(step, self.tiling) if self.tiling.staged else local_bytes(warps)
        return code.finished(f"attention {step.label}", self.tile.extent, memory, self.tiling.resident)

    def _blocks(self) -> Iterator[Block]:
        keys, shares = self.tiling.keys, self.warps.depth
        with self.code.loop("turn", ceil_div(self.step.key.extent, keys * shares), unroll=1) as turn:
            yield self._read_block((turn * shares + self.sums.share) * keys)

    def _staged_blocks(self) -> Iterator[Block]:
        """Each warp reads a block and leaves its registers in local memory, and all go through all blocks."""
        code, keys = self.code, self.tiling.keys
        blocks, warp = ceil_div(self.step.key.extent, keys), code.thread // 32
        code.line(f"local uint4 *staged = (local uint4 *)shared + {code.text(self.sums.lane)};")
        with code.loop("round", ceil_div(blocks, WARPS), unroll=1) as now:
            _, *operands = self._read_block((now * WARPS + warp) * keys)
            words = [word for operand in operands for key in operand for word in key]
            if not isinstance(now, int):
                code.line(BARRIER)
            for n, word in enumerate(words):
                code.line(f"staged[{code.text((warp * len(words) + n) * 32)}] = {word};")
            code.line(BARRIER)
            left = code.integer("blocks", f"min({code.text(blocks - now * WARPS)}, {WARPS})", WARPS + 1)
            with code.loop("turn", blocks if isinstance(now, int) else left, unroll=1) as turn:
                places = (f"staged[{code.text((turn * len(words) + n) * 32)}]" for n in itertools.count())
                key_words, value_words = (
                    [[code.let("uint4", next(places), "bits") for _ in key] for key in operand]
                    for operand in operands
                )
                yield (now * WARPS + turn) * keys, key_words, value_words

    def _read_block(self, first: Size) -> Block:
        code, step = self.code, self.step
        places: list[dict[Symbol, Size]] = [
            {step.key: code.clamp("key", first + n + self.sums.group, step.key.extent)[0]}
            for n in range(0, self.tiling.keys, 8)
        ]
        keys = [self._read(step.k, place, step.depth) for place in places]
        values = [self._read(step.v, place, step.column) for place in places]
        transposed = []
        for upper, lower in zip(values[::2], values[1::2]):
            name = code.name("values")
            words = [f"{pair}.{part}" for pairs in zip(upper, lower) for part in "xyzw" for pair in pairs]
            code.line(f"uint {name}[] = {{{', '.join(words)}}};")
            code.line(f"TRANSPOSE({name}, {len(words)});")
            elements = [f"{name}[{n}]" for n in range(len(words))]
            transposed.append([vector("uint", elements[n : n + 4]) for n in range(0, len(words), 4)])
        return first, keys, transposed

    def _read(self, x: Expr, place: dict[Symbol, Size], axis: Axis) -> list[str]:
        """This lane's eight elements of each chunk of `axis`."""
        code, words = self.code, []
        for first in range(0, int(axis.extent), CHUNK):
            start, tests = code.clamp(axis.name, first + self.sums.quad * 8, axis.extent, 8)
            with code.visit(Spot(place, axis, start, 8)):
                words.append(code.bits(x, self.dtype, tests).text)
        return words

    def _mix(self, value_words: list[list[str]]) -> None:
        code = self.code
        for n, words in enumerate(value_words):
            b = [f"({word}).{half}" for word in words for half in ("xy", "zw")]
            rounded = self.softmax.weights(n, self.dtype)
            multiply_fragments(code, self.dtype, "sums", [rounded.text], b)
            if estimate(self.step.key.extent) <= FEW_KEYS:
                kept = code.unpack(rounded, self.dtype)
                rest = code.pack([f"scores[{8 * n + e}] - {lane(kept, e)}" for e in range(8)], self.dtype)
                multiply_fragments(code, self.dtype, "sums", [rest.text], b)
