"""Attention on a CPU. A tile is a few queries of one head, whose scores never leave the cache."""

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.cpu.dots import float_dot
from onnx_exec.kernels.opencl.cpu.panels import lines_for, pack_in_kernel, padded_depth
from onnx_exec.kernels.opencl.cpu.registers import (
    Block,
    array_of_sums,
    block_height,
    block_vectors,
    new_block,
    prepare,
    spilled,
)
from onnx_exec.kernels.opencl.expr import Load, Store
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Attention, Kernel
from onnx_exec.kernels.opencl.target import Target

FLOAT = dtypes.FLOAT32
# The least queries in a tile. They share each panel of keys and values while it is in the nearest cache.
QUERIES = 24
# The width of the softmax's vectors.
WIDE = 16


def generate(step: Attention, target: Target) -> list[Kernel]:
    return [_Attention(step, target).kernel()]


class _Attention:
    def __init__(self, step: Attention, target: Target) -> None:
        self.step, self.code = step, Printer(target)
        self.dot = dot = float_dot(step.narrow, target)
        self.vectors = block_vectors(step.query.extent, step.column.extent, 1, dot, target)
        self.height = block_height(step.query.extent, self.vectors, dot, target)
        self.panel, self.rows = self.vectors * target.width, ceil_div(QUERIES, self.height) * self.height
        self.key_panels, self.value_panels = (
            ceil_div(axis.extent, self.panel) for axis in (step.key, step.column)
        )
        self.depth, self.length = (padded_depth(axis.extent, dot, target) for axis in (step.depth, step.key))
        self.pitch = 16 * (ceil_div(self.key_panels * self.panel, 16) + 1)
        scratch = self.code.scratch
        self.queries = scratch("queries", dot.operand, self.rows * self.depth)
        self.keys = scratch("keys", dot.operand, self.key_panels * self.depth * self.panel)
        self.values = scratch("values", dot.operand, self.value_panels * self.length * self.panel)
        self.weights = self.scores = scratch("scores", FLOAT, self.rows * self.pitch)
        self.weight_pitch = self.pitch
        if dot.operand != FLOAT:
            self.weight_pitch = 32 * (ceil_div(step.key.extent, 32) + 1)
            self.weights = scratch("weights", dot.operand, self.rows * self.weight_pitch)
        prepare(self.code, dot)

    def kernel(self) -> Kernel:
        code, step = self.code, self.step
        chunk = Axis("chunk", ceil_div(step.query.extent, self.rows))
        grid = [*step.batch, chunk]
        at = code.decode_tile(grid)
        first = at[chunk] * self.rows
        rows = code.integer("rows", sizes.minimum(step.query.extent - first, self.rows), self.rows + 1)
        with code.bind(at):
            with code.on_new_run(chunk.extent):
                pack_in_kernel(code, self.keys, step.k, step.depth, step.key, self.panel, self.dot)
                pack_in_kernel(code, self.values, step.v, step.key, step.column, self.panel, self.dot)
                self._clear_padding()
            self._score(first, rows)
            # A loop per stage lets one row's horizontal steps overlap with the next row's work.
            code.line(f"float scales[{self.rows}];")
            with code.loop("row", rows) as row, code.bind({step.query: first + row}):
                self._adjust(row)
            for stage in (self._find_greatest, self._soften):
                with code.loop("row", rows) as row:
                    stage(row)
            self._mix(first, rows)
        extents = (count(step.batch), step.query.extent, step.key.extent, step.depth.extent)
        return code.kernel("attention {} of {} x {} x {}".format(*map(estimate, extents)), count(grid))

    def _clear_padding(self) -> None:
        """Zero the ends of the rows, which an instruction reads beyond the depth or the keys."""
        code, step = self.code, self.step
        for buffer, pitch, axis in (
            (self.queries, self.depth, step.depth),
            (self.weights, self.weight_pitch, step.key),
        ):
            if not sizes.same(stop := lines_for(axis.extent, self.dot) * self.dot.pack, axis.extent):
                with code.loop("row", self.rows) as row, code.loop("k", stop, axis.extent) as k:
                    code.line(f"*({code.at(buffer, row * pitch + k)}) = 0;")

    def _multiply(
        self, rows: Buffer, pitch: Size, block: Size, columns: Buffer, start: Size, over: Axis
    ) -> Block:
        code, dot = self.code, self.dot
        panel = code.cursor("b", dot.operand, code.at(columns, start * self.panel))
        first = code.cursor("a", dot.operand, code.at(rows, block * self.height * pitch))
        sums = new_block(code, dot, self.height, self.vectors)
        sums.run(
            [(first, n * pitch) for n in range(self.height)], dot.pack, panel, lines_for(over.extent, dot)
        )
        return sums

    def _score(self, first: Size, rows: Size) -> None:
        code, step, blocks = self.code, self.step, ceil_div(rows, self.height)
        with code.loop("row", blocks * self.height) as row:
            query = code.integer(
                "query", sizes.minimum(first + row, step.query.extent - 1), step.query.extent
            )
            with code.bind({step.query: query}):
                for _ in code.sweep(step.depth, code.target.width):
                    code.store(Store(self.queries, row * self.depth + step.depth.index, step.q))
        with code.loop("panel", self.key_panels) as panel, code.loop("block", blocks) as at:
            sums = self._multiply(self.queries, self.depth, at, self.keys, panel * self.depth, step.depth)
            sums.write(self.scores, at * self.height * self.pitch + panel * self.panel, self.pitch)

    def _line(self, buffer: Buffer, start: Size) -> Buffer:
        return self.code.cursor("line", buffer.dtype, self.code.at(buffer, start), written=True)

    def _adjust(self, row: Size) -> None:
        """Turn a row of products into scores, and fill its last vector with minus infinity."""
        code, step, keys = self.code, self.step, self.step.key.extent
        line = self._line(self.scores, row * self.pitch)
        if step.score is not step.product:
            code.hoist(step.score, {*step.batch, step.query})
            for _ in code.sweep(step.key, WIDE):
                code.define(step.product, code.value(Load(line, step.key.index)))
                code.store(Store(line, step.key.index, step.score))
        if not sizes.same(keys % WIDE, 0):
            code.write(line, keys, Printed(f"(float{WIDE})(-INFINITY)", WIDE))

    def _find_greatest(self, row: Size) -> None:
        code, top, line = self.code, Printed("top", WIDE), self._line(self.scores, row * self.pitch)
        code.line(f"float{WIDE} top = -INFINITY;")
        with code.loop("key", ceil_div(self.step.key.extent, WIDE)) as key:
            scores = code.load(line, key * WIDE, WIDE)
            code.line(f"top = {code.formula('at_least', [top, scores], FLOAT, FLOAT).text};")
        code.line(f"scales[{code.text(row)}] = {self._across('at_least', top).text};")

    def _soften(self, row: Size) -> None:
        """Turn scores into the softmax's numerators, and note one over their sum."""
        code, line = self.code, self._line(self.scores, row * self.pitch)
        weights = self._line(self.weights, row * self.weight_pitch)
        greatest = Printed(code.let("float", f"scales[{code.text(row)}]"))
        code.line(f"float{WIDE} total = 0;")
        with code.loop("key", ceil_div(self.step.key.extent, WIDE), unroll=1) as key:
            shifted = code.apply("subtract", [code.load(line, key * WIDE, WIDE), greatest], FLOAT, FLOAT)
            power = code.apply("decay", [shifted], FLOAT, FLOAT)
            code.write(weights, key * WIDE, power)
            code.line(f"total += {power.text};")
        code.line(f"scales[{code.text(row)}] = 1 / {self._across('add', Printed('total', WIDE)).text};")

    def _across(self, function: str, x: Printed) -> Printed:
        while x.width > 1:
            x = self.code.apply(
                function, [Printed(f"{x.text}.{half}", x.width // 2) for half in ("lo", "hi")], FLOAT, FLOAT
            )
        return x

    def _mix(self, first: Size, rows: Size) -> None:
        code, step = self.code, self.step
        with (
            code.loop("panel", self.value_panels) as panel,
            code.loop("block", ceil_div(rows, self.height)) as at,
        ):
            start, array = panel * self.length, array_of_sums(code, self.dot, self.height, self.vectors)
            self._multiply(self.weights, self.weight_pitch, at, self.values, start, step.key).spill(array)
            with code.loop("r", sizes.minimum(rows - at * self.height, self.height)) as r:
                scale = Printed(code.let("float", f"scales[{code.text(at * self.height + r)}]"))
                with code.bind(
                    {step.query: code.integer("query", first + at * self.height + r, step.query.extent)}
                ):
                    for n in code.sweep_part(step.column, panel * self.panel, self.panel):
                        total = code.apply(
                            "multiply",
                            [spilled(code, array, FLOAT, r * self.panel + n), scale],
                            FLOAT,
                            FLOAT,
                        )
                        if step.zero_masked:
                            kind = c_type(FLOAT, code.width)
                            total = Printed(
                                code.let(kind, f"isnan({scale.text}) ? ({kind})0 : {total.text}"), code.width
                            )
                        code.define(step.total, total)
                        code.store(step.store)
