"""A scatter that adds many updates into few bins. Each part counts by itself, and the parts are then merged.

A GPU's work-group counts 32-bit integers with atomics in local memory, which gives the same bits in
any order. Otherwise a part belongs to one work-item, which adds its updates in a fixed order.
"""

from collections.abc import Callable

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.sizes import Size, Symbol, ceil_div
from onnx_exec.kernels.opencl import expr, loops
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Call, Const, Expr, Load, Reduce, Store
from onnx_exec.kernels.opencl.gpu.printer import BARRIER
from onnx_exec.kernels.opencl.printer import Printed, Printer
from onnx_exec.kernels.opencl.steps import Kernel, Loop
from onnx_exec.kernels.opencl.target import Target

# The most bins: 16 KB of counts, which any device's local memory holds.
MAX_BINS = 4096
# With fewer updates, one pass in order is as quick.
FEWEST_UPDATES = 1 << 12
# The updates in a part that a core or a work-group counts, and in one that a GPU's work-item does.
GROUP_SHARE, ITEM_SHARE = 1 << 16, 1 << 8


def applies(step: Loop) -> bool:
    store, bins = step.store, step.store.buffer.size
    if not (step.serial and expr.indirects(store.address) and isinstance(bins, int) and bins <= MAX_BINS):
        return False
    total = store.value
    if not (isinstance(total, Call) and total.function == "add" and store.dtype != dtypes.BOOL):
        return False
    before = total.args[0]
    accumulates = isinstance(before, Load) and before.buffer is store.buffer
    return accumulates and estimate(count(step.serial)) >= max(FEWEST_UPDATES, bins)


def generate(step: Loop, target: Target, generate_loop: Callable[[Loop], list[Kernel]]) -> list[Kernel]:
    result, update = step.store.buffer, step.store.value.args[1]
    # Equal updates are counted, and multiplied once.
    is_counted = isinstance(update, Const) and bool(np.isfinite(update.value))
    added = Const(1, dtypes.INT32) if is_counted else update
    in_groups = not target.is_cpu and added.dtype in (dtypes.INT32, np.dtype(np.uint32))
    parts = _Parts(step, added, target)
    counting = parts.count_in_groups() if in_groups else parts.count_in_items()

    part, bin_ = parts.part, Axis("bin", result.size)
    partial = Load(parts.partial, part.index * bin_.extent + bin_.index)
    merge, total = loops.materialise(Reduce("add", partial, [part]), [bin_])
    amount = Call("multiply", [expr.cast(total, update.dtype), update]) if is_counted else total
    finish = Loop([bin_], Store(result, bin_.index, Call("add", [Load(result, bin_.index), amount])))
    return [counting, *generate_loop(merge), *generate_loop(finish)]


class _Parts:
    """Either way of counting sets `part`, and `partial`, which holds each part's bins."""

    def __init__(self, step: Loop, added: Expr, target: Target) -> None:
        self.code, self.target, self.added = Printer(target), target, added
        self.address, self.bins = step.store.address, int(step.store.buffer.size)
        self.axes = step.serial + step.axes
        if load := expr.heaviest_load(expr.indirects(self.address)[0].source):
            self.axes.sort(key=lambda axis: -expr.spread(load.address, axis))

    def _divide(self, extent: Size, share: Size) -> None:
        self.part = Axis("part", ceil_div(extent, share))
        self.partial = Buffer(self.added.dtype, self.part.extent * self.bins)

    def _label(self) -> str:
        return f"histogram of {loops.extents(self.axes)} in {self.bins} bins"

    def count_in_items(self) -> Kernel:
        code, long = self.code, max(self.axes, key=lambda axis: estimate(axis.extent))
        others = estimate(count([axis for axis in self.axes if axis is not long]))
        updates = GROUP_SHARE if self.target.is_cpu else max(ITEM_SHARE, self.bins)
        share, split = ceil_div(updates, others), self.axes.index(long)
        self._divide(long.extent, share)
        with loops.items(code, [self.part], self.target.threads):
            part = code.index(self.part.index)
            mine = code.cursor("bins", self.added.dtype, code.at(self.partial, part * self.bins, True), True)
            with code.loop("bin", self.bins) as at:
                code.write(mine, at, code.value(Const(0, self.added.dtype)))
            first, stop = part * share, sizes.minimum((part + 1) * share, long.extent)
            with (
                code.loops(self.axes[:split]),
                code.loop("update", stop, first, limit=long.extent) as at,
                code.bind({long: at}),
                code.loops(self.axes[split + 1 :]),
            ):
                code.store(Store(mine, self.address, Call("add", [Load(mine, self.address), self.added])))
        return code.kernel(self._label(), ceil_div(self.part.extent, self.target.threads))

    def count_in_groups(self) -> Kernel:
        code, threads, total = self.code, self.target.threads, count(self.axes)
        self._divide(total, GROUP_SHARE)
        tile, kind = (
            Symbol("tile", 0, self.part.extent).size,
            "int" if self.added.dtype.kind == "i" else "uint",
        )
        thread = code.integer("thread", "get_local_id(0)", threads)
        code.line(f"local {kind} *bins = (local {kind} *)shared;")
        with code.loop("bin", self.bins, thread, threads) as at:
            code.line(f"bins[{code.text(at)}] = 0;")
        code.line(BARRIER)
        first, stop = tile * GROUP_SHARE, sizes.minimum((tile + 1) * GROUP_SHARE, total)
        with (
            code.loop("update", stop, first + thread, threads, total) as at,
            code.bind(code.decode(at, self.axes)),
        ):
            place = code.text(code.index(self.address))
            code.line(f"atomic_add(bins + {place}, {code.value(self.added).text});")
        code.line(BARRIER)
        with code.loop("bin", self.bins, thread, threads) as at:
            code.write(self.partial, tile * self.bins + at, Printed(f"bins[{code.text(at)}]"))
        return code.kernel(self._label(), self.part.extent, local_bytes=4 * self.bins)
