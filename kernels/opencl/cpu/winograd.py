"""3x3 convolutions with fewer multiplications, by Winograd's F(m x m, 3 x 3).

The image is cut into patches that give m x m outputs each. A tile transforms a chunk of patches into
its scratch memory, multiplies them with transformed weights at each of the (m + 2)^2 points, and
transforms the sums back. Transforms and sums are float32 whatever the storage type.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count, estimate, likely
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer, Contents
from onnx_exec.kernels.opencl.cpu.dots import FLOATS, choose_dot
from onnx_exec.kernels.opencl.cpu.registers import Block, block_shape, prefetcher
from onnx_exec.kernels.opencl.functions import c_type, literal
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Product
from onnx_exec.kernels.opencl.target import Target

FLOAT = dtypes.FLOAT32
# Bytes per cycle that one core draws from main memory, roughly.
_BANDWIDTH = 5


@dataclass(frozen=True)
class Transform:
    """Toom-Cook at zero, at plus and minus each of `pairs`, and at infinity."""

    pairs: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.pairs)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @cached_property
    def matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those that transform the input, the weights and the sums."""
        points = [0.0, *(sign * point for point in self.pairs for sign in (1, -1))]

        def powers(n: int) -> np.ndarray:
            return np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]])

        interpolate = np.linalg.inv(powers(self.inputs)).T.round(12)
        # With a last coefficient of one in each row, the input's transform needs fewer multiplications.
        scales = np.array([row[np.flatnonzero(row)[-1]] for row in interpolate])[:, None]
        return (interpolate / scales).round(9), powers(3) * scales, powers(self.outputs).T


# The usual points 1 and 2 give twice the rounding error of these.
TRANSFORMS = Transform((1.0,)), Transform((0.625, 1.5))


def choose(step: Product, target: Target) -> Transform | None:
    """The quickest transform, if any beats the direct product."""
    image = step.image
    if image is None or step.total.dtype != FLOAT or image.window.kernel != (3, 3):
        return None
    if {*image.window.strides, *image.window.dilations} != {1} or _weights(step) is None:
        return None
    depth, columns = estimate(image.taps[-1].extent), estimate(step.column.extent)
    images, height, width = (estimate(axis.extent) for axis in step.rows)
    dot = choose_dot(step, target)
    assert dot is not None

    def cycles(points: int, patches: int, rate: int, transforms: int) -> float:
        products = points * depth * ceil_div(columns, target.width) * max(patches, 4) / (2 * rate)
        moves = transforms * points * patches * (depth + columns) / target.width
        return moves + max(products, points * depth * columns * 4 / _BANDWIDTH)

    def cost(transform: Transform | None) -> float:
        if transform is None:
            return cycles(9, images * height * width, dot.pack * dot.speed, 0)
        patches = images * ceil_div(height, transform.outputs) * ceil_div(width, transform.outputs)
        return cycles(transform.inputs**2, patches, 1, 4)

    return min([None, *TRANSFORMS], key=cost)


def _weights(step: Product) -> np.ndarray | None:
    assert step.image is not None
    return expr.constant_view(step.b, [*step.image.taps, step.column])


def generate(step: Product, transform: Transform, target: Target) -> list[Kernel]:
    return [_Winograd(step, transform, target).kernel()]


def _combine(code: Printer, matrix: np.ndarray, values: Sequence[str]) -> list[str]:
    """The matrix times a column of vectors. Rows and columns for opposite points share their work."""
    kind, signs = c_type(FLOAT, code.width), (-1) ** np.arange(max(matrix.shape))

    def total(row: np.ndarray, terms: Sequence[str]) -> str:
        text = ""
        for factor, term in sorted(zip(row, terms, strict=True), key=lambda pair: pair[0] != 1):
            if factor:
                product = term if factor == 1 else f"{literal(factor, FLOAT)} * {term}"
                text = (
                    f"{text} - {term}"
                    if text and factor == -1
                    else f"{text} + {product}"
                    if text
                    else product
                )
        return code.let(kind, text)

    if len(matrix) == len(values):
        results = [total(matrix[0], values)]
        for row in matrix[1:-1:2]:
            even, odd = total(row * (signs > 0), values), row * (signs < 0)
            scale = odd[np.flatnonzero(odd)[-1]]
            rest = total(odd / scale, values)
            results += [total(np.array([1, sign * scale]), [even, rest]) for sign in (1, -1)]
        return [*results, total(matrix[-1], values)]
    results = []
    for power, row in enumerate(matrix):
        paired = [total(np.array([1, signs[power]]), values[n : n + 2]) for n in range(1, len(values) - 1, 2)]
        results.append(total(np.array([row[0], *row[1:-1:2], row[-1]]), [values[0], *paired, values[-1]]))
    return results


class _Winograd:
    def __init__(self, step: Product, transform: Transform, target: Target) -> None:
        assert step.image is not None
        self.step, self.image, self.transform, self.code = step, step.image, transform, Printer(target)
        self.points, self.depth = transform.inputs**2, estimate(step.image.taps[-1].extent)
        batch, *spatial = step.rows
        self.patch_axes = [
            batch,
            *(Axis(axis.name, ceil_div(axis.extent, transform.outputs)) for axis in spatial),
        ]
        self.patches = count(self.patch_axes)
        pieces = ceil_div(likely(self.patches), 18)
        self.height, self.vectors = block_shape(self.patches, step.column.extent, 1, FLOATS, target, pieces)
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
        blocks = max(target.cache_bytes // 3 // (4 * self.points * self.depth * self.height), 3)
        chunks = ceil_div(all_blocks, blocks)
        if isinstance(self.patches, int):
            chunks = min(ceil_div(chunks, target.units) * target.units, max(all_blocks // 3, 1))
            blocks = ceil_div(all_blocks, chunks)
        self.blocks, self.chunk = blocks, blocks * self.height
        self.group = self.panels if chunks >= 8 * target.units else 1

    def _packed_weights(self) -> Buffer:
        both = np.kron(*[self.transform.matrices[1]] * 2).astype(FLOAT)
        weights, width = _weights(self.step), self.width
        assert weights is not None

        def pack(source: np.ndarray, out: np.ndarray) -> None:
            taps = np.zeros((3, 3, source.shape[2], width), FLOAT)
            for n, panel in enumerate(out.reshape(-1, len(both), taps[0, 0].size)):
                part = source[..., n * width : (n + 1) * width]
                taps[..., : part.shape[-1]] = part
                np.matmul(both, taps.reshape(9, -1), out=panel, casting="unsafe")

        # The transform magnifies rounding, which float16 can bear and bfloat16 cannot.
        reach = float(abs(both).sum(1).max())
        halves = self.step.narrow and dtypes.fits(weights, dtypes.FLOAT16, headroom=reach)
        size = self.panels * self.points * self.depth * width
        return Buffer(
            dtypes.FLOAT16 if halves else FLOAT, size, Contents(weights, (self.transform, width), pack)
        )

    def kernel(self) -> Kernel:
        code = self.code
        chunk, group = (
            Axis("chunk", ceil_div(self.patches, self.chunk)),
            Axis("group", self.panels // self.group),
        )
        at = code.decode_tile([chunk, group])
        first = at[chunk] * self.chunk
        patches = code.integer("patches", sizes.minimum(self.patches - first, self.chunk), self.chunk + 1)
        with code.on_new_run(group.extent), code.loop("patch", patches) as patch:
            self._transform_input(patch, self._origin(first + patch))
        weights = self._packed_weights()
        with code.loop("panel", (at[group] + 1) * self.group, at[group] * self.group) as panel:
            self._multiply(weights, panel, ceil_div(patches, self.height))
            with code.loop("patch", patches) as patch:
                self._transform_output(patch, self._origin(first + patch), panel * self.width)
        return code.kernel(f"winograd F{self.transform.outputs} {self.step.label}", count([chunk, group]))

    def _origin(self, patch: Size) -> list[Size]:
        """The image, row and column of a patch's first output."""
        image, *corner = self.code.decode(
            self.code.integer("at", patch, self.patches), self.patch_axes
        ).values()
        return [image, *(at * self.transform.outputs for at in corner)]

    def _transform_input(self, patch: Size, origin: list[Size]) -> None:
        code, side, matrix = self.code, self.transform.inputs, self.transform.matrices[0]
        batch, channel, y, x = self.image.axes
        top, left = (at - pads[0] for at, pads in zip(origin[1:], self.image.window.pads, strict=True))
        zero = expr.Const(0, FLOAT)
        element = expr.Guarded([(y.size, y.extent)], self.image.element, zero)
        with code.bind({batch: origin[0]}):
            for c in code.sweep(channel, code.target.width):
                code.line(f"{c_type(FLOAT, code.width)} half_done[{side}][{side}];")
                with code.loop("j", side, unroll=1) as j, code.bind({x: left + j}):
                    with code.when([(left + j, x.extent)]):
                        column = []
                        for i in range(side):
                            with code.bind({y: top + i}):
                                column.append(code.spread(element))
                        for i, value in enumerate(_combine(code, matrix, column)):
                            code.line(f"half_done[{i}][{code.text(j)}] = {value};")
                    if code.tests([(left + j, x.extent)]):
                        code.line(
                            f"else {' = '.join(f'half_done[{i}][{code.text(j)}]' for i in range(side))} = 0;"
                        )
                with code.loop("i", side, unroll=1) as line:
                    row = [f"half_done[{code.text(line)}][{j}]" for j in range(side)]
                    for j, value in enumerate(_combine(code, matrix, row)):
                        address = (line * side + j) * self.input_pitch + patch * self.depth + c
                        code.write(self.inputs, address, Printed(value, code.width))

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

    def _transform_output(self, patch: Size, origin: list[Size], first_column: Size) -> None:
        code, step, matrix = self.code, self.step, self.transform.matrices[2]
        (outputs, side), (batch, y, x) = matrix.shape, step.rows
        with code.bind({batch: origin[0]}):
            for n in code.sweep_part(step.column, first_column, self.width):
                code.line(f"{c_type(FLOAT, code.width)} half_done[{outputs}][{side}];")
                with code.loop("j", side, unroll=1) as j:
                    places = ((i * side + j) * self.sum_pitch + patch * self.width + n for i in range(side))
                    column = [code.load(self.sums, place, code.width).text for place in places]
                    for i, value in enumerate(_combine(code, matrix, column)):
                        code.line(f"half_done[{i}][{code.text(j)}] = {value};")
                with code.loop("i", outputs, unroll=1) as line, code.when([(origin[1] + line, y.extent)]):
                    row = [f"half_done[{code.text(line)}][{j}]" for j in range(side)]
                    for j, value in enumerate(_combine(code, matrix, row)):
                        with (
                            code.when([(origin[2] + j, x.extent)]),
                            code.bind({y: origin[1] + line, x: origin[2] + j}),
                        ):
                            code.define(step.total, Printed(value, code.width))
                            code.store(step.store)
