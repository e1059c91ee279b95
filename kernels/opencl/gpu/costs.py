"""Estimates of a product's time under each tiling. The rates are fitted to timings on an H200."""

import operator
from dataclasses import replace
from typing import NamedTuple

from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl.gpu.stages import STAGE
from onnx_exec.kernels.opencl.gpu.tiles import CHUNK, Direct, Piped, Portable, Shape, Staged
from onnx_exec.kernels.opencl.target import Target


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


class _PipedRates(NamedTuple):
    """In nanoseconds."""

    launch: float
    tile: float
    # A stage: for a thousand sums, and for each row of `a` that is read and that is copied.
    sums: float
    read: float
    copied: float
    # Each row and each column that is copied, with all units at it.
    rows: float
    columns: float
    # The time that a stage takes to arrive.
    latency: float
    # A warpgroup's epilogue, for a thousand results: storing them, reading as many late, and each function.
    stores: float
    reads: float
    calls: float
    # A thousand elements in global memory.
    memory: float


_PIPED = _PipedRates(4200, 319, 14, 1.06, 0.548, 1.22, 1.11, 436, 123, 204, 1.75, 0.363)
# How many times slower a row is copied in small pieces.
_SCATTERED = 6


def _slowest(*times: float, sharpness: int = 4) -> float:
    """The time of things that run side by side, and get in each other's way a little."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _piped_nanoseconds(shape: Shape, tiling: Piped, target: Target) -> float:
    rates, height, width = _PIPED, tiling.warps.height, tiling.warps.width
    rows, copied, ahead = shape.rows, height * (_SCATTERED if shape.scattered else 1.0), tiling.stages - 1
    if grid := tiling.grid:
        rows, ahead = grid.positions, ahead * len(grid.shifts)
        copied = grid.lines(height) / len(grid.shifts)
    stage = _slowest(
        height * (width / 1000 * rates.sums + rates.read * (0.4 if grid else 1)),
        copied * rates.copied,
        (min(copied, height) * rates.rows + (not tiling.kept) * width * rates.columns)
        * tiling.groups
        / target.units,
        rates.latency / ahead,
    )
    products = rates.tile + ceil_div(shape.depth, STAGE) * stage
    late = max(shape.reads - 2 * tiling.early_vectors / (tiling.warps.m * tiling.warps.n), 0)
    per_result = rates.stores + late * rates.reads + shape.calls * rates.calls
    alone = products + height * width / 1000 * per_result / tiling.members
    steady = alone if tiling.teams == 1 else _slowest(products, alone / tiling.teams, sharpness=8)
    later_tiles = ceil_div(replace(shape, rows=rows).tiles(height, width, 1), tiling.groups) - 1
    elements = shape.matrices * shape.rows * (shape.depth / shape.overlap + shape.columns * (1 + shape.reads))
    memory = elements / 1000 * rates.memory + alone / 2
    return rates.launch + _slowest(alone + later_tiles * steady, memory, sharpness=3)


def nanoseconds(shape: Shape, tiling: Direct | Staged | Piped, target: Target) -> float:
    if isinstance(tiling, Piped):
        time = _piped_nanoseconds(shape, tiling, target)
    else:
        time = sum(map(operator.mul, _work(shape, tiling, target), _NANOSECONDS[type(tiling), tiling.small]))
        if "roles" in target.features and shape.copies and not (tiling.small or shape.scattered):
            # These rates were fitted without the piped template, and are too low beside its own.
            time *= 1.3
    if not (isinstance(tiling, Direct) or shape.copies):
        # Staging an `a` that cannot be copied takes a step of its own.
        time += 3500 + shape.matrices * shape.rows * shape.depth / (5 * target.units)
    return time


def cycles(shape: Shape, tiling: Portable, target: Target) -> float:
    turns, area = ceil_div(shape.depth, tiling.depth * tiling.parts), tiling.height * tiling.width
    reads = 1 + 1.6 * (tiling.m + tiling.n) / (tiling.m * tiling.n)
    copies = (tiling.height * (1 if shape.vectors else 4) + tiling.width / 2) / 10
    busy = turns * (tiling.depth * (area / 128 * reads + copies) + 40) + area / 8
    waves = ceil_div(shape.tiles(tiling.height, tiling.width, tiling.parts), target.units)
    return max(waves * busy, 600 * turns) + 4000 * (tiling.parts > 1)
