"""Chooses a product's template and tile by estimating the time that each would take."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnx_exec.ir.indexing import count
from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl.gpu.fragments import WARPS, Warps
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.program import CHAIN_BYTES
from onnx_exec.kernels.opencl.gpu.stages import ROW_BYTES, STAGE
from onnx_exec.kernels.opencl.target import Target

# The depths that the direct template reads at once.
CHUNK = 32
# Local memory is taken from the first-level cache, which the other steps of a chain need.
CHAINED_LOCAL_BYTES = 128 << 10


@dataclass(frozen=True)
class Shape:
    matrices: int
    rows: int
    columns: int
    depth: int
    # How many rows read each element of `a`.
    overlap: int
    # Whether `a` can be read in vectors, and whether they can be copied as they are.
    vectors: bool
    copies: bool
    light: bool
    # Whether the number of rows is the only size that may change from call to call.
    fixed: bool

    @staticmethod
    def of(matrices: Matrices, width: int, copies: bool, target: Target) -> "Shape":
        vectors, light = matrices.has_vectors(width), matrices.is_light(target)
        fixed = all(
            isinstance(n, int) for n in (count(matrices.step.batch), matrices.columns, matrices.depth)
        )
        return Shape(*matrices.dimensions, matrices.overlap, vectors, copies, light, fixed)

    def tiles(self, height: int, width: int, parts: int) -> int:
        return self.matrices * ceil_div(self.rows, height) * ceil_div(self.columns, width) * parts


@dataclass(frozen=True)
class Direct:
    warps: Warps
    # The chunks of the depth that a warp has in flight.
    chunks: int
    parts: int
    # The groups that are to share a compute unit.
    resident: int
    small: bool


@dataclass(frozen=True)
class Staged:
    warps: Warps
    stages: int
    # Whether a stage's products still run while the next stage is awaited.
    overlapped: bool
    parts: int
    resident: int
    small: bool

    @property
    def local_bytes(self) -> int:
        return self.stages * (self.warps.height + self.warps.width) * 2 * STAGE


@dataclass(frozen=True)
class Piped:
    # One team's.
    warps: Warps
    teams: int
    stages: int
    # The stages of a panel of weights that stays in local memory, if one does.
    kept: int
    groups: int
    parts = resident = 1
    small = False

    @property
    def stage_bytes(self) -> int:
        return (self.stages * self.warps.height + (self.kept or self.stages) * self.warps.width) * ROW_BYTES

    @property
    def local_bytes(self) -> int:
        return self.stage_bytes + 8 * (2 * self.stages + self.teams)

    @property
    def registers(self) -> tuple[int, int]:
        """Those of a work-item that copies, and of one that multiplies. Together they have all."""
        workers = self.teams * self.warps.rows // 4
        if workers == 2:
            return (88, 208) if self.warps.m * self.warps.n <= 32 else (56, 224)
        return {1: (128, 232), 3: (56, 152), 4: (64, 104)}[workers]


@dataclass(frozen=True)
class Portable:
    """`rows` by `columns` work-items, each with `m` by `n` sums."""

    rows: int
    columns: int
    m: int
    n: int
    depth: int
    parts: int

    @property
    def height(self) -> int:
        return self.rows * self.m

    @property
    def width(self) -> int:
        return self.columns * self.n

    @property
    def pitch(self) -> int:
        return self.height + 4

    @property
    def floats(self) -> int:
        return self.depth * (self.pitch + self.width)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.floats


def chained_local_bytes(target: Target) -> int:
    return min(target.local_bytes - CHAIN_BYTES, CHAINED_LOCAL_BYTES)


def _splits(shape: Shape, height: int, width: int, target: Target) -> list[int]:
    """The numbers of parts that the depth may be split into: more than one only to fill idle units."""
    fitting = (n for n in (2, 3, 4, 6, 8, 16) if shape.tiles(height, width, n) <= target.units)
    return [1, *(n for n in fitting if shape.depth >= 128 * n)]


def _is_small(shape: Shape, tiles: int, target: Target) -> bool:
    return shape.light and tiles <= target.units


def _direct_tilings(shape: Shape, target: Target) -> Iterator[Direct]:
    sides = (1, 2, 4, 8)
    for rows, columns, m, n in itertools.product(sides, sides, (1, 2, 4), (1, 2, 3, 4, 6, 8)):
        if rows * columns > WARPS or m * n > 16:
            continue
        warps = Warps(rows, columns, WARPS // (rows * columns), m, n)
        if warps.partial_bytes > chained_local_bytes(target):
            continue
        for parts in _splits(shape, warps.height, warps.width, target):
            small = _is_small(shape, shape.tiles(warps.height, warps.width, parts), target)
            chunks = ceil_div(shape.depth, CHUNK * warps.depth * parts)
            per_chunk = 4 * n + (8 if shape.copies else 16 if shape.vectors else 32) * m
            most = ((200 if small else 104) - 4 * m * n) // per_chunk
            if most:
                chunks = ceil_div(chunks, ceil_div(chunks, most))
                registers = chunks * per_chunk + 4 * m * n + 24
                yield Direct(warps, chunks, parts, 1 if small else min(256 // registers, 4), small)


def _staged_tilings(shape: Shape, target: Target) -> Iterator[Staged]:
    asynchronous = "wgmma" in target.features
    if asynchronous:
        options = [Warps(8, 1, 1, 1, n) for n in (2, 4, 6, 8, 12, 16, 24, 32)]
        options += [Warps(4, 2, 1, 1, n) for n in (1, 2, 3, 4, 6, 8, 12, 16)]
    else:
        options = [Warps(4, 2, 1, m, n) for m in (1, 2) for n in (2, 4, 8)]
    for warps in options:
        for parts in _splits(shape, warps.height, warps.width, target):
            turns, size = ceil_div(shape.depth, STAGE * parts), (warps.height + warps.width) * 2 * STAGE
            small = _is_small(shape, shape.tiles(warps.height, warps.width, parts), target)
            sums = 4 * warps.m * warps.n
            alone = small or sums > 64 or shape.tiles(warps.height, warps.width, parts) <= target.units
            resident = 1 if alone else 2 if sums > 16 else 3
            room = chained_local_bytes(target) if small else target.local_bytes // resident
            stages = min((room - 1024 * (resident > 1)) // size, turns, 8 if small else 5)
            if stages >= min(turns, 2):
                overlapped = asynchronous and (stages >= 4 or stages == turns)
                yield Staged(warps, stages, overlapped, parts, resident, small)


def _piped_tilings(shape: Shape, target: Target) -> Iterator[Piped]:
    turns = ceil_div(shape.depth, STAGE)
    # The teams, the warpgroups in each, and the fragments that a warp has registers for.
    for teams, members, most in ((2, 1, 48), (1, 2, 48), (3, 1, 24), (1, 3, 24), (2, 2, 16)):
        for m, n in itertools.product((1, 2), (4, 8, 12, 16, 24, 32)):
            warps = Warps(4 * members, 1, 1, m, n)
            panels, tiles = ceil_div(shape.columns, warps.width), shape.tiles(warps.height, warps.width, 1)
            if m * n > most or (n > 4 and panels * warps.width > 1.34 * shape.columns):
                continue
            room = (target.local_bytes - 256) // ROW_BYTES
            keeps = shape.fixed and shape.matrices == 1 and panels <= target.units < tiles
            if keeps and (stages := min((room - turns * warps.width) // warps.height, 12)) >= 3:
                yield Piped(warps, teams, stages, turns, target.units // panels * panels)
            elif (stages := min(room // (warps.height + warps.width), 8)) >= 3:
                yield Piped(warps, teams, stages, 0, min(target.units, tiles))


class _Work(NamedTuple):
    """What a product asks of its busiest compute unit, or the nanoseconds that one of each takes."""

    steps: float
    # Tiles, and rounds of loads, whose latency no other group hides.
    tiles: float
    rounds: float
    # Thousands of elements: read from the second-level cache, read by the warps, and stored.
    a: float
    b: float
    reread: float
    results: float
    # Thousands of sums that pass through local memory, and of multiply-adds.
    shared: float
    products: float
    # A further step that adds up the parts of the depth.
    split: float


def _work(shape: Shape, tiling: Direct | Staged, target: Target) -> _Work:
    warps = tiling.warps
    tiles, area = shape.tiles(warps.height, warps.width, tiling.parts), warps.height * warps.width
    if isinstance(tiling, Direct):
        per_round = CHUNK * tiling.chunks * warps.depth
        reading, overlap = 1 if shape.copies else 2.5 if shape.vectors else 8, shape.overlap**0.5
    else:
        per_round, reading, overlap = STAGE, 1, 1
    rounds = ceil_div(shape.depth, per_round * tiling.parts)
    waves = ceil_div(tiles, target.units)
    exposed, share = waves / min(tiling.resident, waves), waves / 1000
    depth = share * rounds * per_round
    return _Work(
        steps=1,
        tiles=exposed,
        rounds=exposed * rounds,
        a=depth * warps.height * reading / overlap,
        b=depth * warps.width,
        reread=depth * (warps.height * warps.columns * reading + warps.width * warps.rows / 2),
        results=share * area * (4 / warps.run) ** 0.5,
        shared=share * area * warps.depth * (warps.depth > 1),
        products=depth * area,
        split=(tiling.parts > 1) * (1 + share * area / 20),
    )


# Fitted to timings on an H200, by template and by whether the product is small.
_NANOSECONDS = {
    (Direct, True): _Work(94, 700, 400, 21, 1.5, 19, 29, 65, 0.15, 2700),
    (Direct, False): _Work(11000, 250, 31, 17, 4.5, 1.7, 23, 32, 0.57, 2000),
    (Staged, True): _Work(100, 1200, 51, 19, 2.3, 5.9, 75, 10, 0.093, 2700),
    (Staged, False): _Work(4600, 350, 26, 22, 24, 0.67, 83, 9.6, 0.048, 5100),
}


def _estimate(shape: Shape, tiling: Direct | Staged, target: Target) -> float:
    if isinstance(tiling, Piped):
        return 1e12
    rates = _NANOSECONDS[type(tiling), tiling.small]
    nanoseconds = sum(map(operator.mul, _work(shape, tiling, target), rates))
    if isinstance(tiling, Staged) and not shape.copies:
        # Staging an `a` that cannot be copied takes a step of its own.
        nanoseconds += 2500 + shape.matrices * shape.rows * shape.depth / (6 * target.units)
    return nanoseconds


@functools.lru_cache(1024)
def tensor_tilings(shape: Shape, target: Target) -> list[Direct | Staged]:
    """Best first."""
    stageable = shape.copies or (shape.vectors and shape.overlap == 1)
    options = [*_direct_tilings(shape, target), *(_staged_tilings(shape, target) if stageable else ())]
    options += (
        _piped_tilings(shape, target) if stageable and "roles" in target.features and not shape.light else ()
    )
    return sorted(options, key=lambda tiling: _estimate(shape, tiling, target))


@functools.lru_cache(1024)
def portable_tilings(shape: Shape, target: Target) -> list[Portable]:
    """Best first. There are none for a device with very little local memory or very small groups."""

    def cycles(tiling: Portable) -> float:
        turns, area = ceil_div(shape.depth, tiling.depth * tiling.parts), tiling.height * tiling.width
        reads = 1 + 1.6 * (tiling.m + tiling.n) / (tiling.m * tiling.n)
        copies = (tiling.height * (1 if shape.vectors else 4) + tiling.width / 2) / 10
        busy = turns * (tiling.depth * (area / 128 * reads + copies) + 40) + area / 8
        waves = ceil_div(shape.tiles(tiling.height, tiling.width, tiling.parts), target.units)
        return max(waves * busy, 600 * turns) + 4000 * (tiling.parts > 1)

    options, room = [], chained_local_bytes(target) if "chains" in target.features else target.local_bytes
    for columns, (m, n), depth in itertools.product((4, 8, 16, 32), ((4, 4), (8, 4), (8, 8)), (8, 16, 32)):
        rows = target.threads // columns
        if rows >= 4 and (rows * m + columns * n) * depth <= 20 * target.threads:
            options += [
                Portable(rows, columns, m, n, depth, p) for p in _splits(shape, rows * m, columns * n, target)
            ]
    return sorted((tiling for tiling in options if tiling.local_bytes <= room), key=cycles)
