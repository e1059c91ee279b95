"""Convolutions with fewer multiplications, by Winograd's nesting of a Toom-Cook scheme for each axis.

The image is cut into patches. A tile transforms a chunk of patches into its scratch memory, multiplies
them with transformed weights at each point, and transforms the sums back. Transforms and sums are
float32 whatever the storage type.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, Index, axes_of, count, estimate, flatten, index_of, likely, position
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer, Contents
from onnx_exec.kernels.opencl.cpu.dots import FLOATS, float_dot
from onnx_exec.kernels.opencl.cpu.registers import Block, block_height, block_vectors, prefetcher
from onnx_exec.kernels.opencl.cpu.toom_cook import Scheme, schemes
from onnx_exec.kernels.opencl.functions import c_type, literal
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Product
from onnx_exec.kernels.opencl.target import Target

FLOAT = dtypes.FLOAT32
# Bytes per cycle that one core draws from main memory, roughly.
BANDWIDTH = 5
# The sum of the axes' errors that six points in each of two axes have.
MAX_ERROR = 4
# The direct product is more exact and has smaller weights, so it is taken unless this much slower.
MARGIN = 1.15
Schemes = tuple[Scheme, ...]


def choose(step: Product, target: Target) -> Schemes | None:
    """The quickest scheme for each axis, if they beat the direct product."""
    if step.image is None or step.total.dtype != FLOAT or _weights(step) is None:
        return None
    window, dot = step.image.window, float_dot(step.narrow, target)
    channels, columns = estimate(step.image.taps[-1].extent), estimate(step.column.extent)
    images, *extents = (estimate(axis.extent) for axis in step.rows)

    def cycles(chosen: Schemes) -> float:
        points, depth = math.prod(x.points for x in chosen), channels * math.prod(x.parts for x in chosen)
        patches = images * math.prod(int(x.patches(n)) for x, n in zip(chosen, extents, strict=True))
        products = points * depth * ceil_div(columns, target.width) * max(patches, 4) / 2
        # Narrow storage alone earns no more points, which would take back the memory that it saves.
        fetches = points * depth * columns * dot.operand.itemsize / BANDWIDTH
        if points == 1:
            return max(products / (dot.pack * dot.speed), fetches) / MARGIN
        passes = sum(x.points > 1 for x in chosen)
        moves = points * patches * ((2 + 2 * passes) * depth + (2 + passes) * columns) / target.width
        return moves + max(products, fetches)

    choices = itertools.product(*map(schemes, window.kernel, window.strides, window.dilations))
    best = min((chosen for chosen in choices if sum(x.error for x in chosen) <= MAX_ERROR), key=cycles)
    return best if any(x.points > 1 for x in best) else None


def _weights(step: Product) -> np.ndarray | None:
    assert step.image is not None
    return expr.constant_view(step.b, [*step.batch, *step.image.taps, step.column])


def generate(step: Product, chosen: Schemes, target: Target) -> list[Kernel]:
    return [_Winograd(step, chosen, target).kernel()]


def _weighted_sum(code: Printer, factors: Sequence[float], terms: Sequence[str]) -> str:
    text = ""
    for factor, term in sorted(zip(factors, terms, strict=True), key=lambda pair: pair[0] != 1):
        if factor == -1 and text:
            text += f" - {term}"
        elif factor:
            text += " + " * bool(text) + (term if factor == 1 else f"{literal(factor, FLOAT)} * {term}")
    return code.let(c_type(FLOAT, code.width), text)


def _combine(code: Printer, matrix: np.ndarray, values: Sequence[str]) -> list[str]:
    """The matrix times a column of vectors. Rows and columns for opposite points share their work."""
    total, signs = functools.partial(_weighted_sum, code), (-1) ** np.arange(len(values))
    if len(matrix) == len(values):
        results = [total(matrix[0], values)]
        for row in matrix[1:-1:2]:
            even, odd = total(row * (signs > 0), values), row * (signs < 0)
            scale = odd[np.flatnonzero(odd)[-1]]
            rest = total(odd / scale, values)
            results += [total([1, sign * scale], [even, rest]) for sign in (1, -1)]
        return [*results, total(matrix[-1], values)]
    results = []
    for power, row in enumerate(matrix):
        paired = [total([1, int(signs[power])], values[n : n + 2]) for n in range(1, len(values) - 1, 2)]
        results.append(total([row[0], *row[1:-1:2], row[-1]], [values[0], *paired, values[-1]]))
    return results


def _transform(
    code: Printer,
    matrices: list[np.ndarray],
    read: Callable[[Index], str],
    write: Callable[[Index, str], None],
) -> None:
    """Multiply a grid of vectors by one matrix along each axis, a line at a time."""
    shape, passes = (
        [matrix.shape[1] for matrix in matrices],
        [n for n, x in enumerate(matrices) if x.size > 1],
    )
    for along in passes:
        others, inputs = (
            axes_of([1 if n == along else extent for n, extent in enumerate(shape)]),
            shape[along],
        )
        shape[along] = len(matrices[along])
        keep, recall = (write, read) if along == passes[-1] else _private_grid(code, tuple(shape))
        with code.loops(others, unroll=1):
            at = [code.index(index) for index in index_of(others)]
            line = [read((*at[:along], n, *at[along + 1 :])) for n in range(inputs)]
            for n, value in enumerate(_combine(code, matrices[along], line)):
                keep((*at[:along], n, *at[along + 1 :]), value)
        read = recall


def _private_grid(code: Printer, shape: Index) -> tuple[Callable[[Index, str], None], Callable[[Index], str]]:
    """The functions that write and read a new array of vectors."""
    array = code.name("half_done")
    code.line(f"{c_type(FLOAT, code.width)} {array}[{math.prod(shape)}];")

    def element(index: Index) -> str:
        return f"{array}[{code.text(flatten(index, shape))}]"

    return lambda index, value: code.line(f"{element(index)} = {value};"), element


class _Winograd:
    def __init__(self, step: Product, chosen: Schemes, target: Target) -> None:
        assert step.image is not None
        self.step, self.image, self.schemes, self.code = step, step.image, chosen, Printer(target)
        self.grid, self.parts = tuple(x.points for x in chosen), axes_of([x.parts for x in chosen], "part")
        self.points, self.depth = math.prod(self.grid), estimate(count([*self.parts, step.image.taps[-1]]))
        batch, *spatial = step.rows
        self.patch_axes = [
            batch,
            *(Axis(at.name, x.patches(at.extent)) for at, x in zip(spatial, chosen, strict=True)),
        ]
        self.patches, self.groups = count(self.patch_axes), estimate(count(step.batch))
        pieces = ceil_div(likely(self.patches), 32) * self.groups
        self.vectors = block_vectors(self.patches, step.column.extent, 1, FLOATS, target, pieces)
        self.height = block_height(self.patches, self.vectors, FLOATS, target)
        self.width = self.vectors * target.width
        self.panels = ceil_div(estimate(step.column.extent), self.width)
        self._choose_tiles(target)
        # Points are an odd number of cache lines apart, so that a transform uses different cache sets.
        self.input_pitch, self.sum_pitch = (
            16 * (ceil_div(self.chunk * n, 16) | 1) for n in (self.depth, self.width)
        )
        self.inputs = self.code.scratch("inputs", FLOAT, self.points * self.input_pitch)
        self.sums = self.code.scratch("sums", FLOAT, self.points * self.sum_pitch)

    def _choose_tiles(self, target: Target) -> None:
        """As many patches as the cache holds, but enough to make each pass over the weights worthwhile."""
        all_blocks = ceil_div(estimate(self.patches), self.height)
        block_bytes = 4 * self.points * max(self.depth, self.width) * self.height
        blocks = max(target.cache_bytes // 3 // block_bytes, 3)
        chunks, sharing = ceil_div(all_blocks, blocks), ceil_div(target.units, self.groups)
        # Each chunk reads all the weights. If those are many, the cores rather share out the panels.
        heavy = self.panels * self.width >= 4 * all_blocks * self.height and self.panels >= 2 * sharing
        if heavy and all_blocks * block_bytes <= target.cache_bytes:
            blocks, chunks, sharing = max(blocks, all_blocks), 1, 1
        if isinstance(self.patches, int):
            chunks = min(ceil_div(chunks, sharing) * sharing, max(all_blocks // 3, 1))
            blocks = ceil_div(all_blocks, chunks)
        self.blocks, self.chunk = blocks, blocks * self.height
        self.together = self.panels if chunks * self.groups >= 8 * target.units else 1

    def _packed_weights(self) -> Buffer:
        """[group, panel, point, part, channel, column]"""
        shares = functools.reduce(np.kron, (x.for_weights for x in self.schemes)).astype(FLOAT)
        shares, weights, width = shares.reshape(-1, shares.shape[-1]), _weights(self.step), self.width
        assert weights is not None

        def pack(source: np.ndarray, out: np.ndarray) -> None:
            taps = np.zeros((*source.shape[:-1], width), FLOAT)
            panels = out.reshape(len(source), -1, len(shares), source.shape[-2] * width)
            for n, panel in enumerate(panels.swapaxes(0, 1)):
                part = source[..., n * width : (n + 1) * width]
                taps[..., : part.shape[-1]] = part
                np.matmul(shares, taps.reshape(len(source), shares.shape[1], -1), out=panel, casting="unsafe")

        # The transform magnifies rounding, which float16 can bear and bfloat16 cannot.
        reach = float(abs(shares).sum(1).max())
        halves = self.step.narrow and dtypes.fits(weights, dtypes.FLOAT16, headroom=reach)
        size = self.groups * self.panels * self.points * self.depth * width
        return Buffer(
            dtypes.FLOAT16 if halves else FLOAT, size, Contents(weights, (self.schemes, width), pack)
        )

    def kernel(self) -> Kernel:
        code, step = self.code, self.step
        chunk = Axis("chunk", ceil_div(self.patches, self.chunk))
        columns = Axis("columns", self.panels // self.together)
        grid = [chunk, *step.batch, columns]
        at, weights = code.decode_tile(grid), self._packed_weights()
        first, first_panel = at[chunk] * self.chunk, at[columns] * self.together
        patches = code.integer("patches", sizes.minimum(self.patches - first, self.chunk), self.chunk + 1)
        with code.bind(at):
            with code.on_new_run(columns.extent), code.loop("patch", patches) as patch:
                self._transform_input(patch, *self._origin(first + patch))
            with code.loop("panel", first_panel + self.together, first_panel) as panel:
                matrix = code.index(position(step.batch)) * self.panels + panel
                self._multiply(weights, matrix, ceil_div(patches, self.height))
                with code.loop("patch", patches) as patch:
                    self._transform_output(patch, panel * self.width, *self._origin(first + patch))
        return code.kernel(
            f"winograd {'x'.join(str(x.outputs) for x in self.schemes)} {step.label}", count(grid)
        )

    def _origin(self, patch: Size) -> list[Size]:
        """The image and the place of a patch's first output."""
        code = self.code
        image, *at = code.decode(code.integer("at", patch, self.patches), self.patch_axes).values()
        return [image, *(scheme.first_output(n) for scheme, n in zip(self.schemes, at, strict=True))]

    def _transform_input(self, patch: Size, image: Size, *origin: Size) -> None:
        code, (batch, channel, *spatial) = self.code, self.image.axes
        element = expr.Guarded(
            [(at.size, at.extent) for at in spatial], self.image.element, expr.Const(0, FLOAT)
        )

        def read(index: Index) -> str:
            axes = zip(self.schemes, origin, index_of(self.parts), index, self.image.window.pads, strict=True)
            places = (code.index(x.source(first, part, n)) - pads[0] for x, first, part, n, pads in axes)
            with code.bind(dict(zip(spatial, places, strict=True))):
                return code.spread(element)

        def write(index: Index, value: str) -> None:
            start = flatten(index, self.grid) * self.input_pitch + patch * self.depth
            address = start + code.index(position(self.parts)) * channel.extent + first_channel
            code.write(self.inputs, address, Printed(value, code.width))

        with code.bind({batch: image}), code.loops(self.parts, unroll=1):
            for first_channel in code.sweep(channel, code.target.width):  # noqa: B007
                _transform(code, [x.for_inputs for x in self.schemes], read, write)

    def _multiply(self, weights: Buffer, panel: Size, blocks: Size) -> None:
        code, size = self.code, self.depth * self.width
        with code.loop("point", self.points) as point, code.loop("block", blocks) as at:
            columns = code.cursor("b", weights.dtype, code.at(weights, (panel * self.points + point) * size))
            rows = code.cursor(
                "a", FLOAT, code.at(self.inputs, point * self.input_pitch + at * self.height * self.depth)
            )
            ahead = prefetcher(code, columns, max(size, 2048), self.depth, self.width, at, self.blocks)
            block = Block(code, FLOATS, self.height, self.vectors)
            block.run([(rows, n * self.depth) for n in range(self.height)], 1, columns, self.depth, ahead)
            block.write(self.sums, point * self.sum_pitch + at * self.height * self.width, self.width)

    def _transform_output(self, patch: Size, first_column: Size, image: Size, *origin: Size) -> None:
        code, step, (batch, *spatial) = self.code, self.step, self.step.rows

        def read(index: Index) -> str:
            address = flatten(index, self.grid) * self.sum_pitch + patch * self.width + column
            return code.load(self.sums, address, code.width).text

        def write(index: Index, value: str) -> None:
            places = [first + n * x.gap for x, first, n in zip(self.schemes, origin, index, strict=True)]
            at = dict[Symbol, Size](zip(spatial, places, strict=True))
            with code.when([(at[axis], axis.extent) for axis in spatial]), code.bind(at):
                code.define(step.total, Printed(value, code.width))
                code.store(step.store)

        with code.bind({batch: image}):
            for column in code.sweep_part(step.column, first_column, self.width):  # noqa: B007
                _transform(code, [x.for_sums for x in self.schemes], read, write)
