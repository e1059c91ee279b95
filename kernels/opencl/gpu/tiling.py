"""Lists the tilings that a device allows for a product, best first."""

import functools
import itertools
from collections.abc import Iterator

from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl.gpu import costs
from onnx_exec.kernels.opencl.gpu.fragments import WARPS, Warps
from onnx_exec.kernels.opencl.gpu.program import CHAIN_BYTES
from onnx_exec.kernels.opencl.gpu.stages import ROW_BYTES, STAGE
from onnx_exec.kernels.opencl.gpu.tiles import CHUNK, Direct, Piped, Portable, Shape, Staged
from onnx_exec.kernels.opencl.target import Target

# Local memory is taken from the first-level cache, which the other steps of a chain need.
CHAINED_LOCAL_BYTES = 208 << 10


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
            turns, size = ceil_div(shape.depth, STAGE * parts), (warps.height + warps.width) * ROW_BYTES
            small = _is_small(shape, shape.tiles(warps.height, warps.width, parts), target)
            sums = 4 * warps.m * warps.n
            alone = small or sums > 64 or shape.tiles(warps.height, warps.width, parts) <= target.units
            resident = 1 if alone else 2 if sums > 16 else 3
            room = chained_local_bytes(target) if small else target.local_bytes // resident
            stages = min((room - 1024 * (resident > 1)) // size, turns, 12 if small else 5)
            if stages >= min(turns, 2):
                overlapped = asynchronous and (stages >= 4 or stages == turns)
                yield Staged(warps, stages, overlapped, parts, resident, small)


def _piped_tilings(shape: Shape, target: Target) -> Iterator[Piped]:
    # The signals take some local memory, and aligning it takes more.
    turns, room = ceil_div(shape.depth, STAGE), (target.local_bytes - 2048) // ROW_BYTES
    # The teams, the warpgroups in each, and the fragments that a warp has registers for.
    for teams, members, most in ((2, 1, 48), (1, 2, 48), (3, 1, 24), (1, 3, 24), (2, 2, 16)):
        for m, n in itertools.product((1, 2), (4, 8, 12, 16, 24, 32)):
            warps = Warps(4 * members, 1, 1, m, n)
            panels, tiles = ceil_div(shape.columns, warps.width), shape.tiles(warps.height, warps.width, 1)
            if m * n > most or (n > 4 and panels * warps.width > 1.34 * shape.columns):
                continue
            keeps = shape.fixed and shape.matrices == 1 and panels <= target.units < tiles
            spare, keeping = room - turns * warps.width, target.units // panels * panels
            if keeps and (stages := min(spare // warps.height, 12)) >= 3:
                yield Piped(warps, teams, stages, turns, keeping)
            elif (stages := min(room // (warps.height + warps.width), 8)) >= 3:
                yield Piped(warps, teams, stages, 0, min(target.units, tiles))
            if keeps and shape.grid:
                stages = min(spare * ROW_BYTES // shape.grid.stage_bytes(warps.height), 8)
                yield from [Piped(warps, teams, stages, turns, keeping, shape.grid)] * (stages >= 3)


@functools.lru_cache(1024)
def tensor_tilings(shape: Shape, target: Target) -> list[Direct | Staged | Piped]:
    options: list[Direct | Staged | Piped] = [*_direct_tilings(shape, target)]
    if shape.copies or (shape.vectors and shape.overlap == 1):
        staged = [*_staged_tilings(shape, target)]
        piped = [*_piped_tilings(shape, target)] if "roles" in target.features else []
        # Roles are faster wherever a product has a launch of its own and fills the device.
        options += [*piped, *(x for x in staged if not piped or x.small or x.parts > 1)]
    return sorted(options, key=lambda tiling: costs.nanoseconds(shape, tiling, target))


@functools.lru_cache(1024)
def portable_tilings(shape: Shape, target: Target) -> list[Portable]:
    """There are none for a device with very little local memory or very small groups."""
    options, room = [], chained_local_bytes(target) if "chains" in target.features else target.local_bytes
    for columns, (m, n), depth in itertools.product((4, 8, 16, 32), ((4, 4), (8, 4), (8, 8)), (8, 16, 32)):
        rows = target.threads // columns
        if rows >= 4 and (rows * m + columns * n) * depth <= 20 * target.threads:
            options += [
                Portable(rows, columns, m, n, depth, p) for p in _splits(shape, rows * m, columns * n, target)
            ]
    return sorted(
        (tiling for tiling in options if tiling.local_bytes <= room),
        key=lambda tiling: costs.cycles(shape, tiling, target),
    )
