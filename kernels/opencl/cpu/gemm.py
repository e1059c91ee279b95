"""Matrix products and convolutions on a CPU, as one implicit GEMM, in tiles that suit the cache."""

from dataclasses import dataclass

from onnx_exec.ir import sizes
from onnx_exec.ir.indexing import Axis, count, estimate, likely
from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl import expr, loops
from onnx_exec.kernels.opencl.cpu import transposes, winograd
from onnx_exec.kernels.opencl.cpu.dots import choose_dot
from onnx_exec.kernels.opencl.cpu.multiplier import Multiplier
from onnx_exec.kernels.opencl.printer import Printer
from onnx_exec.kernels.opencl.steps import Kernel, Product
from onnx_exec.kernels.opencl.target import Target

# Multiply-add vectors in a tile: enough to hide the cost of drawing it.
TILE_WORK = 1 << 13
# Tiles per core: enough that all finish at about the same time.
TILES_PER_CORE = 8
FEW_ROWS = 2


def applies(step: Product, target: Target) -> bool:
    """Not where a plain reduction wastes less: for few columns, or few rows with an operand to pack."""
    if sizes.same(count(step.depth), 0) or choose_dot(step, target) is None:
        return False
    if isinstance(columns := step.column.extent, int) and columns < target.width:
        # Cycles per row. A reduction loads both operands, and ends with a sum across its lanes.
        depth, taps = estimate(count(step.depth)), estimate(count(step.depth[:-1]))
        if columns * (2 * depth / target.width + 3 * taps + 12) < depth / 2 + 12:
            return winograd.choose(step, target) is not None
    rows = count(step.rows)
    constant = expr.constant_view(step.b, [*step.batch, *step.depth, step.column]) is not None
    return constant or not isinstance(rows, int) or rows > FEW_ROWS


@dataclass(frozen=True)
class Tiling:
    """A tile is `blocks` blocks of rows by `group` panels. `parts` split the columns among the cores."""

    blocks: int
    group: int
    parts: int = 1
    # How many blocks share the fetching of the next panel; 0 if the weights stay in the cache.
    turns: int = 0


def _tiling(product: Multiplier, target: Target) -> Tiling:
    step, rows, enough = product.step, likely(product.rows), TILES_PER_CORE * target.units
    batch, steps, panels = estimate(count(step.batch)), estimate(product.steps), estimate(product.panels)
    all_blocks = max(estimate(product.blocks.count), ceil_div(rows, product.height))
    block_work = steps * product.height * product.vectors // product.dot.speed
    if 4 * steps * panels * product.width <= target.cache_bytes // 2 and batch * all_blocks >= enough:
        # The weights stay in the cache, so each block of rows goes through all of them at once.
        return Tiling(
            min(ceil_div(TILE_WORK, block_work * panels), ceil_div(batch * all_blocks, enough)), panels
        )
    # Otherwise a chunk of rows stays in the cache while panels stream past it.
    row_bytes = 4 * ceil_div(estimate(step.depth[-1].extent), product.dot.pack)
    blocks = max(target.cache_bytes // 2 // (row_bytes * product.height), 8)
    by_columns = batch < target.units and panels * product.width > rows // 2 and panels >= 4 * target.units
    chunks = max(ceil_div(all_blocks, blocks), min(ceil_div(enough, batch * panels), all_blocks))
    if isinstance(product.rows, int) or chunks > 1:
        blocks = ceil_div(all_blocks, chunks)
    turns = min(blocks, all_blocks)
    group = min(ceil_div(TILE_WORK, block_work * turns), ceil_div(panels, enough))
    # The CPU itself foresees a single pass over the weights.
    return Tiling(blocks, group, target.units if by_columns else 1, turns if turns > 1 else 0)


def generate(step: Product, target: Target) -> list[Kernel]:
    if schemes := winograd.choose(step, target):
        return winograd.generate(step, schemes, target)
    code = Printer(target)
    product = Multiplier(code, step)
    tiling, blocks = _tiling(product, target), product.blocks.count
    part, chunk = Axis("part", tiling.parts), Axis("chunk", ceil_div(blocks, tiling.blocks))
    group = Axis("group", ceil_div(product.panels, tiling.group * tiling.parts))
    grid = [*product.step.batch, part, chunk, group]
    at = code.decode_tile(grid)
    start, panel = at[chunk] * tiling.blocks, (at[part] * group.extent + at[group]) * tiling.group
    stop = sizes.minimum(start + tiling.blocks, blocks)
    with code.bind(at):
        product.stage(start, stop, tiling.blocks, group.extent)
        with code.loop("block", stop, start, limit=blocks) as block:
            product.block(block, panel, tiling.group, block - start, tiling.turns)
    packing = [
        kernel for stage in product.before for kernel in loops.generate(stage, target, transposes.generate)
    ]
    return [*packing, code.kernel(f"gemm {step.label}", count(grid))]
