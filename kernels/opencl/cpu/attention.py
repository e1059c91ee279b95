"""Attention on a CPU. A tile is a few queries of one head, whose scores never leave the cache."""

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, ceil_div
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.cpu.registers import FLOATS, Block, block_shape, spilled
from onnx_exec.kernels.opencl.expr import Load, Store
from onnx_exec.kernels.opencl.functions import c_type
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Attention, Kernel
from onnx_exec.kernels.opencl.target import Target

FLOAT = dtypes.FLOAT32
# Blocks of queries in a tile, which share each panel of keys and values while it is in the nearest cache.
BLOCKS = 4
# The width of the softmax's vectors.
WIDE = 16


def generate(step: Attention, target: Target) -> list[Kernel]:
    return [_Attention(step, target).kernel()]


class _Attention:
    def __init__(self, step: Attention, target: Target) -> None:
        self.step, self.code = step, Printer(target)
        self.height, self.vectors = block_shape(step.query.extent, step.column.extent, FLOATS, target)
        self.panel, self.rows = self.vectors * target.width, BLOCKS * self.height
        self.key_panels, self.value_panels = (
            ceil_div(axis.extent, self.panel) for axis in (step.key, step.column)
        )
        self.pitch = 16 * (ceil_div(self.key_panels * self.panel, 16) + 1)
        scratch = self.code.scratch
        self.queries = scratch("queries", FLOAT, self.rows * step.depth.extent)
        self.keys = scratch("keys", FLOAT, self.key_panels * step.depth.extent * self.panel)
        self.values = scratch("values", FLOAT, self.value_panels * step.key.extent * self.panel)
        self.scores = scratch("scores", FLOAT, self.rows * self.pitch)

    def kernel(self) -> Kernel:
        code, step = self.code, self.step
        chunk = Axis("chunk", ceil_div(step.query.extent, self.rows))
        grid = [*step.batch, chunk]
        at = code.decode_tile(grid)
        first = at[chunk] * self.rows
        rows = code.integer("rows", sizes.minimum(step.query.extent - first, self.rows), self.rows + 1)
        with code.bind(at):
            with code.on_new_run(chunk.extent):
                self._pack_head()
            self._score(first, rows)
            # A loop per stage lets one row's horizontal steps overlap with the next row's work.
            code.line(f"float scales[{self.rows}];")
            with code.loop("row", rows) as row, code.bind({step.query: first + row}):
                self._adjust(row)
            for stage in (self._find_greatest, self._soften):
                with code.loop("row", rows) as row:
                    stage(
                        code.cursor("line", FLOAT, code.at(self.scores, row * self.pitch), True),
                        code.text(row),
                    )
            self._mix(first, rows)
        extents = (count(step.batch), step.query.extent, step.key.extent, step.depth.extent)
        return code.kernel("attention {} of {} x {} x {}".format(*map(estimate, extents)), count(grid))

    def _pack_head(self) -> None:
        code, step, panel, width = self.code, self.step, self.panel, self.code.target.width
        key, column, depth = step.key.index, step.column.index, step.depth.index
        keys = Store(self.keys, (key // panel * step.depth.extent + depth) * panel + key % panel, step.k)
        values = Store(
            self.values, (column // panel * step.key.extent + key) * panel + column % panel, step.v
        )
        # Stale padding could hold denormals, which are slow to multiply.
        for buffer, panels, lines in (
            (self.keys, self.key_panels, step.depth),
            (self.values, self.value_panels, step.key),
        ):
            if not sizes.same((step.key if lines is step.depth else step.column).extent % panel, 0):
                with code.loop("at", lines.extent * self.vectors) as at:
                    zero = Printed(f"({c_type(FLOAT, width)})(0)", width)
                    code.write(buffer, (panels - 1) * lines.extent * panel + at * width, zero)
        with code.loops([step.key]):
            for store, axis in (keys, step.depth), (values, step.column):
                for _ in code.sweep(axis, width):
                    code.store(store)

    def _score(self, first: Size, rows: Size) -> None:
        code, step, depth = self.code, self.step, self.step.depth.extent
        blocks = ceil_div(rows, self.height)
        with code.loop("row", blocks * self.height) as row:
            query = code.integer(
                "query", sizes.minimum(first + row, step.query.extent - 1), step.query.extent
            )
            with code.bind({step.query: query}):
                for _ in code.sweep(step.depth, code.target.width):
                    code.store(Store(self.queries, row * depth + step.depth.index, step.q))
        with code.loop("panel", self.key_panels) as panel, code.loop("block", blocks) as at:
            columns = code.cursor("b", FLOAT, code.at(self.keys, panel * depth * self.panel))
            start = code.cursor("a", FLOAT, code.at(self.queries, at * self.height * depth))
            block = Block(code, FLOATS, self.height, self.vectors)
            block.run([(start, n * depth) for n in range(self.height)], 1, columns, depth)
            block.write(self.scores, at * self.height * self.pitch + panel * self.panel, self.pitch)

    def _adjust(self, row: Size) -> None:
        """Turn a row of products into scores, and fill its last vector with minus infinity."""
        code, step, keys = self.code, self.step, self.step.key.extent
        line = code.cursor("line", FLOAT, code.at(self.scores, row * self.pitch), True)
        if step.score is not step.product:
            code.hoist(step.score, {*step.batch, step.query})
            for _ in code.sweep(step.key, WIDE):
                code.define(step.product, code.value(Load(line, step.key.index)))
                code.store(Store(line, step.key.index, step.score))
        if not sizes.same(keys % WIDE, 0):
            code.write(line, keys, Printed(f"(float{WIDE})(-INFINITY)", WIDE))

    def _find_greatest(self, line: Buffer, row: str) -> None:
        code, top = self.code, Printed("top", WIDE)
        code.line(f"float{WIDE} top = -INFINITY;")
        with code.loop("key", ceil_div(self.step.key.extent, WIDE)) as key:
            scores = code.load(line, key * WIDE, WIDE)
            code.line(f"top = {code.formula('at_least', [top, scores], FLOAT, FLOAT).text};")
        code.line(f"scales[{row}] = {self._across('at_least', top).text};")

    def _soften(self, line: Buffer, row: str) -> None:
        """Turn scores into the softmax's numerators, and note one over their sum."""
        code, greatest = self.code, Printed(self.code.let("float", f"scales[{row}]"))
        code.line(f"float{WIDE} total = 0;")
        with code.loop("key", ceil_div(self.step.key.extent, WIDE), unroll=1) as key:
            shifted = code.apply("subtract", [code.load(line, key * WIDE, WIDE), greatest], FLOAT, FLOAT)
            power = code.apply("decay", [shifted], FLOAT, FLOAT)
            code.write(line, key * WIDE, power)
            code.line(f"total += {power.text};")
        code.line(f"scales[{row}] = 1 / {self._across('add', Printed('total', WIDE)).text};")

    def _across(self, function: str, x: Printed) -> Printed:
        while x.width > 1:
            x = self.code.apply(
                function, [Printed(f"{x.text}.{half}", x.width // 2) for half in ("lo", "hi")], FLOAT, FLOAT
            )
        return x

    def _mix(self, first: Size, rows: Size) -> None:
        code, step, keys = self.code, self.step, self.step.key.extent
        with (
            code.loop("panel", self.value_panels) as panel,
            code.loop("block", ceil_div(rows, self.height)) as at,
        ):
            columns = code.cursor("b", FLOAT, code.at(self.values, panel * keys * self.panel))
            start = code.cursor("a", FLOAT, code.at(self.scores, at * self.height * self.pitch))
            block = Block(code, FLOATS, self.height, self.vectors)
            block.run([(start, n * self.pitch) for n in range(self.height)], 1, columns, keys)
            array = block.spill()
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
