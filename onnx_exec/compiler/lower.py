"""From a graph of primitives to steps, choosing each stored value's layout on the way."""

from dataclasses import dataclass, replace

import numpy as np

from onnx_exec.compiler.anchors import lower_anchor
from onnx_exec.compiler.elements import Elements
from onnx_exec.compiler.fusion import FEW_CHANNELS, Group, plan_fusion
from onnx_exec.compiler.layout import (
    Home,
    channels_last,
    dtype_of,
    memory_order,
    operands,
    shape_of,
    source_index,
    viewed_index,
)
from onnx_exec.compiler.repeats import gather_loops
from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.indexing import Axis, axes_of, dense_strides, dot, estimate, index_of
from onnx_exec.ir.primitives import VIEWS, Repeat
from onnx_exec.ir.sizes import Size
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Call, Expr, Load, Store
from onnx_exec.kernels.opencl.steps import Loop, Step
from onnx_exec.kernels.opencl.target import Target

# Smaller tables are not worth narrowing.
_LARGE_TABLE = 4096


@dataclass
class Lowered:
    inputs: list[Buffer]
    outputs: list[Buffer]
    # Each step with the ONNX nodes that it computes.
    steps: list[tuple[Step, list[Node]]]
    # The element counts of the tensors that steps index, stored or not.
    counts: list[Size]
    # The loop that repeats a step, by the step's store.
    loops: dict[Store, Repeat]


def lower(graph: Graph, target: Target, fuse: bool, pack: bool) -> Lowered:
    """The graph's outputs must be distinct, and each the result of a node."""
    return _Lowering(graph, target, fuse, pack).run()


class _Lowering:
    def __init__(self, graph: Graph, target: Target, fuse: bool, pack: bool) -> None:
        self.graph, self.target, self.pack = graph, target, pack
        self.loops = gather_loops(graph)
        self.producers, self.position = graph.producers(), {node: n for n, node in enumerate(graph.nodes)}
        _share_storage(graph)
        self.fusion = plan_fusion(graph, target, fuse)
        self.homes = {
            value: Home.dense(shape_of(value), dtype_of(value)) for value in graph.inputs + graph.outputs
        }
        self.finished = set(graph.inputs)
        # Stored parts of a concatenation are written straight into it.
        self.destinations: dict[Value, tuple[Node, int]] = {}
        # What a convolution reads is stored channels last, whatever it was made from.
        self.images = {
            x
            for node in graph.nodes
            if node.op == "conv" and estimate(shape_of(x := operands(node)[0])[1]) >= FEW_CHANNELS
        }
        for node in graph.nodes:
            if node.op == "recur":
                self._place_history(node)
            if node.op == "concat" and node.output in self.fusion.stored:
                for n, part in enumerate(operands(node)):
                    if part in self.fusion.stored and self._storage(part) == self._storage(node.output):
                        self.destinations.setdefault(part, (node, n))
            if node.op == "gather" and (table := operands(node)[0]).const is not None:
                narrow = node.output.storage
                if narrow and table.const.size >= _LARGE_TABLE and dtypes.fits(table.const, narrow):
                    self.homes.setdefault(table, Home.constant(table.const, narrow))

    def _place_history(self, node: Node) -> None:
        """Each turn reads its state from one row of the result, and writes the next row."""
        whole = self.homes[node.output] = Home.dense(shape_of(node.output), dtype_of(node.output))
        state, before = operands(node)
        turn = self.producers[before].attrs["loop"].turn
        for value, row in (before, turn), (state, turn + 1):
            self.homes[value] = Home(whole.buffer, whole.strides[1:], row * whole.strides[0])

    def run(self) -> Lowered:
        steps, loops = [], dict[Store, Repeat]()
        for node in self.graph.nodes:
            if node.output in self.fusion.stored:
                elements = Elements(self.producers, self._finished_home)
                made = self._steps(node, elements)
                self.finished.add(node.output)
                primitives = sorted(elements.nodes or [node], key=self.position.__getitem__)
                origins = list(
                    dict.fromkeys(primitive.origin for primitive in primitives if primitive.origin)
                )
                steps += [(step, origins) for step in made]
                loops.update({step.store: self.loops[node] for step in made if node in self.loops})
        inputs, outputs = (
            [self.homes[v].buffer for v in ends] for ends in (self.graph.inputs, self.graph.outputs)
        )
        # Attention's scores are the one tensor that is never indexed as a whole.
        matches = (group.attention for group in self.fusion.groups.values() if group.attention)
        scores = {node for match in matches for node in match.inner}
        counts = (sizes.product(shape_of(node.output)) for node in self.graph.nodes if node not in scores)
        return Lowered(inputs, outputs, steps, list({repr(count): count for count in counts}.values()), loops)

    def _finished_home(self, value: Value) -> Home | None:
        if value.const is not None and value not in self.homes:
            self.homes[value] = Home.constant(value.const)
        return self.homes[value] if value in self.finished or value.const is not None else None

    def _storage(self, value: Value) -> np.dtype:
        # A scan and a scatter keep their running totals where they are stored.
        wide = value in self.graph.outputs or self.producers[value].op in ("scan", "scatter")
        return dtype_of(value) if value.storage is None or wide else value.storage

    def _home(self, value: Value, order: list[int]) -> Home:
        """The place to store a value, with its axes in `order` unless its place is settled."""
        order = channels_last(len(order)) if value in self.images else order
        if value not in self.homes:
            if value in self.destinations:
                self.homes[value] = self._part_home(*self.destinations[value], order)
            else:
                home = Home.dense(shape_of(value), self._storage(value), order if self.pack else None)
                home.buffer.inexact = home.buffer.dtype != dtype_of(value)
                self.homes[value] = home
        return self.homes[value]

    def _part_home(self, concat: Node, n: int, order: list[int]) -> Home:
        whole, axis = self._home(concat.output, order), concat.attrs["axis"]
        start = sum(shape_of(part)[axis] for part in operands(concat)[:n])
        return Home(whole.buffer, whole.strides, whole.offset + start * whole.strides[axis])

    def _steps(self, node: Node, elements: Elements) -> list[Step]:
        value = node.output
        if value in self.fusion.groups:
            return self._group(value, self.fusion.groups[value], elements)
        if node.op in ("concat", "scan", "scatter", "custom", "previous", "recur"):
            elements.nodes[node] = None
            return getattr(self, f"_{node.op}")(node, elements)
        axes = axes_of(shape_of(value))
        element = elements.compute(node, index_of(axes))
        return [_fill(self._home(value, _inherited_order(element, axes)), axes, element)]

    def _group(self, value: Value, group: Group, elements: Elements) -> list[Step]:
        anchor = lower_anchor(group.anchor, group.attention, elements, self.target)
        index, axes = anchor.index, axes_of(shape_of(value))
        for view in group.views:
            index = viewed_index(view, index)
        source = index_of(axes)
        for view in reversed(group.views):
            source = source_index(view, source)
        natural = dot(source, dense_strides(shape_of(group.anchor.output), anchor.order))
        home = self._home(value, memory_order(natural, axes) if group.views else anchor.order)
        elements.supplied[group.anchor.output] = lambda _: anchor.total
        return anchor.finish(Store(home.buffer, home.address(index), elements.at(value, index)))

    def _concat(self, node: Node, elements: Elements) -> list[Step]:
        steps: list[Step] = []
        for n, part in enumerate(operands(node)):
            if self.destinations.get(part) != (node, n) or part in self.graph.outputs:
                axes = axes_of(shape_of(part))
                element = elements.at(part, index_of(axes))
                steps.append(_fill(self._part_home(node, n, _inherited_order(element, axes)), axes, element))
        return steps

    def _previous(self, node: Node, elements: Elements) -> list[Step]:
        axes, home = axes_of(shape_of(node.output)), self.homes[node.output]
        return [_fill(replace(home, offset=0), axes, elements.at(operands(node)[0], index_of(axes)))]

    def _recur(self, node: Node, elements: Elements) -> list[Step]:
        return []

    def _scan(self, node: Node, elements: Elements) -> list[Step]:
        axes, function = axes_of(shape_of(node.output)), node.attrs["function"]
        along, element = axes[node.attrs["axis"]], elements.at(operands(node)[0], index_of(axes))
        home = self._home(node.output, _inherited_order(element, axes))
        earlier = Load(home.buffer, home.address(tuple(axis.index - (axis is along) for axis in axes)))
        before = expr.guarded(
            [(along.index - 1, along.extent)], earlier, expr.identity(function, element.dtype)
        )
        store = Store(home.buffer, home.address(index_of(axes)), Call(function, [before, element]))
        return [Loop([axis for axis in axes if axis is not along], store, [along])]

    def _custom(self, node: Node, elements: Elements) -> list[Step]:
        """The operands are the flat index, whole tensors, which are copied unless dense, and scalars."""
        (position, *rest), axes = operands(node), axes_of(shape_of(node.output))
        tensors, scalars = rest[: node.attrs["whole"]], rest[node.attrs["whole"] :]
        steps: list[Step] = []
        args = [elements.at(position, index_of(axes))]
        for x in tensors:
            home, dense = self._finished_home(x), Home.dense(shape_of(x), dtype_of(x))
            if not (home and home.is_like(dense)):
                home, whole = dense, axes_of(shape_of(x))
                steps.append(_fill(home, whole, elements.at(x, index_of(whole))))
            args.append(expr.Dense(home.buffer, shape_of(x)))
        args += [elements.at(x, ()) for x in scalars]
        element = expr.UserCall(node.attrs["function"], args, dtype_of(node.output))
        return [*steps, _fill(self._home(node.output, list(range(len(axes)))), axes, element)]

    def _scatter(self, node: Node, elements: Elements) -> list[Step]:
        (x, updates, *indices), function = operands(node), node.attrs["function"]
        whole, axes = axes_of(shape_of(x)), axes_of(shape_of(updates))
        original = elements.at(x, index_of(whole))
        home = self._home(node.output, _inherited_order(original, whole))
        picks = len(axes) - (len(whole) - len(indices))
        index = (*elements.picked(indices, index_of(axes[:picks]), shape_of(x)), *index_of(axes[picks:]))
        update = elements.at(updates, index_of(axes))
        if function:
            update = Call(function, [Load(home.buffer, home.address(index)), update])
        # Updates that may hit the same element are applied in order.
        serial = [axis for axis in axes if not any(sizes.same(axis.index, at) for at in (*index, 0))]
        store = Store(home.buffer, home.address(index), update)
        return [
            _fill(home, whole, original),
            Loop([axis for axis in axes if axis not in serial], store, serial),
        ]


def _share_storage(graph: Graph) -> None:
    """A view that may be narrow passes that on to what it shows, if nothing else reads that."""
    readers = graph.consumers()
    for node in reversed(graph.nodes):
        if node.op in VIEWS and node.output.storage is not None and len(readers[operands(node)[0]]) == 1:
            source = operands(node)[0]
            source.storage = node.output.storage if source.const is None else None


def _inherited_order(element: Expr, axes: list[Axis]) -> list[int]:
    """The layout of the largest tensor that an expression reads."""
    load = expr.heaviest_load(element)
    return memory_order(load.address, axes) if load else list(range(len(axes)))


def _fill(home: Home, axes: list[Axis], element: Expr) -> Loop:
    address = home.address(index_of(axes))
    return Loop([axes[n] for n in memory_order(address, axes)], Store(home.buffer, address, element))
