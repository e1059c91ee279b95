"""Decides which values reach memory. All others are computed inside the step that reads them.

Products, convolutions and pools first take the elementwise work after them as an epilogue. The
remaining nodes are then visited last to first: each knows the places where it would be evaluated,
and is stored if that would repeat costly work. Reductions along the same axes share one step with
their consumer, which is what fuses a softmax or a spelled-out norm.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from onnx_exec.compiler.attention import AttentionMatch, match_attention
from onnx_exec.compiler.layout import dtype_of, operands, shape_of
from onnx_exec.compiler.rereads import is_strided, reread_values
from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.indexing import estimate
from onnx_exec.ir.primitives import VIEWS
from onnx_exec.kernels.opencl.generate import fuses_attention
from onnx_exec.kernels.opencl.target import Target

ANCHORS = ("matmul", "conv", "pool")
# The longest chain of primitives in one step, and the most parts of a concatenation that is not stored.
MAX_DEPTH = 48
MAX_PARTS = 4
# What a reshape that regroups axes counts for in that chain. Each may multiply the length of an index.
REGROUPING_DEPTH = 8
# A convolution with fewer input channels makes its own padded copy of the input.
FEW_CHANNELS = 8
_CHEAP = frozenset(
    """add subtract multiply negative absolute maximum minimum where cast equal not_equal less less_equal
    greater greater_equal bitwise_and bitwise_or bitwise_xor invert floor ceil trunc rint""".split()  # noqa: SIM905
)


class Reach(IntEnum):
    """How a step gets to a value, from the most direct way to the least."""

    ALIGNED = 0  # through elementwise nodes and reductions only
    RESHAPED = 1  # also through reshapes and transposes
    INDEXED = 2  # through anything else that reads an element about once
    STAGED = 3  # as the rows of a product, which are copied to the cache before they are reused
    REUSED = 4  # as an operand that is read many times


class Place(NamedTuple):
    step: Value
    # Tells apart the index expressions by which one step reads the value.
    route: Hashable
    reach: Reach


@dataclass
class Group:
    """A product, convolution or pool, and the views on the way from it to the value that is stored."""

    anchor: Node
    views: tuple[Node, ...] = ()
    attention: AttentionMatch | None = None


@dataclass
class Fusion:
    stored: set[Value] = field(default_factory=set)
    groups: dict[Value, Group] = field(default_factory=dict)


def is_widening(node: Node) -> bool:
    """Whether a node is a cast that loading its operand does anyway."""
    if node.op != "elementwise" or node.attrs["function"] != "cast":
        return False
    source, result = dtype_of(operands(node)[0]), node.output.dtype
    return dtypes.widened(source) == result or (source, result) == (dtypes.UINT8, dtypes.INT16)


def is_depthwise(node: Node) -> bool:
    """Whether each filter reads one channel, in several groups or as the only filter of a grey image."""
    if node.op != "conv":
        return False
    filters, inputs = shape_of(operands(node)[1])[:2]
    return (node.attrs["group"] > 1 or sizes.same(filters, 1)) and inputs == 1


def copies_input(node: Node) -> bool:
    return (
        node.op == "conv"
        and node.attrs["group"] == 1
        and not is_depthwise(node)
        and estimate(shape_of(operands(node)[1])[1]) < FEW_CHANNELS
    )


def _depth(node: Node) -> int:
    if node.op != "reshape":
        return 1
    before, after = ([n for n in shape_of(x) if not sizes.same(n, 1)] for x in (*operands(node), node.output))
    return 1 if sizes.same_shape(tuple(before), tuple(after)) else REGROUPING_DEPTH


def _elements(value: Value) -> int:
    return estimate(sizes.product(shape_of(value)))


class _Planner:
    def __init__(self, graph: Graph, target: Target, fuse: bool) -> None:
        self.graph, self.target, self.fuse = graph, target, fuse
        self.producers = graph.producers()
        self.position = {node: n for n, node in enumerate(graph.nodes)}
        # None stands for the caller, who reads the outputs.
        self.readers: defaultdict[Value, list[Node | None]] = graph.consumers()  # type: ignore[assignment]
        for value in graph.outputs:
            self.readers[value].append(None)
        self.result = Fusion(set(graph.outputs))
        for node in graph.nodes:
            if node.op == "recur":
                self.result.stored.update([node.output, *operands(node)])
        self.claimed: dict[Node, Value] = {}
        self.places: defaultdict[Value, dict[Place, int]] = defaultdict(dict)
        self.rows: dict[Value, Hashable] = {}
        self.after_reduction: set[Value] = set()
        self.reread = reread_values(graph)
        self.from_memory = set(graph.inputs)
        for node in graph.nodes:
            if node.op == "reduce" or (node.op == "elementwise" and self.after_reduction & set(node.inputs)):
                self.after_reduction.add(node.output)
            if any(
                x in self.from_memory or (x.const is not None and x.const.size > 1) for x in operands(node)
            ):
                self.from_memory.add(node.output)

    def plan(self) -> Fusion:
        for node in reversed(self.graph.nodes):
            if node.op in ANCHORS and node not in self.claimed:
                self._claim(node)
        for node in reversed(self.graph.nodes):
            if node in self.claimed:
                self._read_by_group(node)
            else:
                self._place(node)
        return self.result

    def _claim(self, anchor: Node) -> None:
        members, views = self._epilogue(anchor) if self.fuse else ([anchor], ())
        group, result = Group(anchor, views), members[-1].output
        if (
            self.fuse
            and anchor.op == "matmul"
            and (match := match_attention(anchor, self.producers, self.readers))
        ):
            (*_, queries, depth), columns = shape_of(operands(match.product)[0]), shape_of(anchor.output)[-1]
            if fuses_attention(self.target, queries, depth, columns) and self.claimed.keys().isdisjoint(
                match.inner
            ):
                group.attention = match
                members += match.inner
        self.claimed.update(dict.fromkeys(members, result))
        self.result.groups[result] = group
        self.result.stored.add(result)

    def _epilogue(self, anchor: Node) -> tuple[list[Node], tuple[Node, ...]]:
        """The longest run after `anchor` of which only the last value is read from outside."""
        members, routes = [anchor], {anchor.output: tuple[Node, ...]()}
        waiting: list[int] = []
        best, depth, node = 1, 1, anchor
        while depth < MAX_DEPTH and None not in self.readers[node.output]:
            for reader in self.readers[node.output]:
                heapq.heappush(waiting, self.position[reader])  # type: ignore[index]
            node = self.graph.nodes[waiting[0]]
            while waiting and waiting[0] == self.position[node]:
                heapq.heappop(waiting)
            inside = [x for x in operands(node) if x in routes]
            is_view = node.op in ("reshape", "transpose")
            aligned = node.op == "elementwise" and all(
                routes[x] == routes[inside[0]] and sizes.same_shape(shape_of(x), shape_of(node.output))
                for x in inside
            )
            if node in self.claimed or not (is_view or aligned):
                break
            members.append(node)
            depth += _depth(node)
            routes[node.output] = routes[inside[0]] + (node,) * is_view
            # A view is free after the store, unless the store can then go straight to its destination.
            placed = any(reader is None or reader.op == "concat" for reader in self.readers[node.output])
            if not waiting and (placed or not (is_view or is_widening(node))):
                best = len(members)
        return members[:best], routes[members[best - 1].output]

    def _read_by_group(self, node: Node) -> None:
        step = self.claimed[node]
        for n, value in enumerate(operands(node)):
            reach = Reach.REUSED if node.op in ANCHORS else Reach.INDEXED
            if n == 0 and copies_input(node):
                reach = Reach.INDEXED
            elif n == 0 and node.op in ANCHORS and self._is_plain_product(node):
                reach = Reach.STAGED
            if self.claimed.get(self.producers.get(value)) is not step:  # type: ignore[arg-type]
                self.places[value][Place(step, (node, n) if node.op in ANCHORS else None, reach)] = 0

    def _is_plain_product(self, node: Node) -> bool:
        if node.op == "conv":
            return not is_depthwise(node) and sizes.product(node.attrs["window"].kernel) == 1
        return node.op == "matmul" and operands(node)[1].const is not None

    def _place(self, node: Node) -> None:
        value = node.output
        places = self.places[value]
        if value in self.result.stored or self._must_store(node, places):
            self.result.stored.add(value)
            places = {Place(value, None, Reach.ALIGNED): 0}
            if node.op == "reduce":
                self.rows[value] = self._row_kind(node)
            if node.op == "concat":
                computed = (
                    x for x in operands(node) if x in self.producers and not self._is_free(self.producers[x])
                )
                self.result.stored.update(computed)
        for n, operand in enumerate(operands(node)):
            for place, depth in places.items():
                onward = self._onward(node, n, place)
                self.places[operand][onward] = max(self.places[operand].get(onward, 0), depth + _depth(node))

    def _is_free(self, node: Node) -> bool:
        return node.op in (*VIEWS, "iota", "sizes") or is_widening(node)

    def _onward(self, node: Node, n: int, place: Place) -> Place:
        """The place of operand `n` of a node that is evaluated at `place`."""
        step, route, reach = place
        if reach == Reach.STAGED and not self._is_free(node):
            reach = Reach.REUSED
        if node.op == "elementwise":
            return Place(step, route, reach)
        if node.op == "reduce":
            return Place(step, None, Reach.ALIGNED)
        least = Reach.RESHAPED if node.op in ("reshape", "transpose") else Reach.INDEXED
        if node.op == "gather" and n == 0:
            least = Reach.REUSED
        return Place(step, (node, n, route), max(reach, least))

    def _must_store(self, node: Node, places: dict[Place, int]) -> bool:
        value, reach = node.output, max(place.reach for place in places)
        if max(places.values()) > MAX_DEPTH or len(places) > MAX_DEPTH:
            return node.op not in ("iota", "sizes")
        reread = value in self.from_memory and value in self.reread
        if self._is_free(node):
            return reread and is_strided(node)
        if reread:
            return True
        if not self.fuse or node.op in ("scatter", "scan", "custom") or reach == Reach.REUSED:
            return True
        if node.op == "reduce":
            return not self._joins_rows(node, places)
        if node.op == "concat" and (
            len(node.inputs) > MAX_PARTS or self.result.groups.keys() & set(node.inputs)
        ):
            return True
        cheap = node.op == "elementwise" and node.attrs["function"] in _CHEAP
        if node.op == "elementwise" and value not in self.from_memory and dtypes.is_integer(dtype_of(value)):
            return False
        whole = sum(x.const is None and _elements(x) == _elements(value) for x in operands(node))
        if reach == Reach.STAGED and not self.target.is_cpu and self._has_computed_operand(node):
            return True
        if len(places) > 1 or reach == Reach.STAGED:
            return not (cheap and whole <= 1 and len(places) <= 2)
        (place,) = places
        repeated = 2 * _elements(value) <= _elements(place.step)
        return repeated and not cheap and not (place.reach == Reach.ALIGNED and value in self.after_reduction)

    def _has_computed_operand(self, node: Node) -> bool:
        """Whether an operand as large as the result would be stored only to spare storing the result."""
        return any(
            x in self.producers
            and not (x in self.result.stored or self._is_free(self.producers[x]))
            and _elements(x) == _elements(node.output)
            for x in operands(node)
        )

    def _row_kind(self, reduction: Node) -> Hashable:
        return repr(shape_of(operands(reduction)[0])), reduction.attrs["axes"]

    def _joins_rows(self, node: Node, places: dict[Place, int]) -> bool:
        """Whether a reduction can run inside its reader's step and still be computed only once."""
        if len(places) > 1:
            return False
        (place,) = places
        shape, kind = shape_of(place.step), self._row_kind(node)
        once = place.reach <= Reach.RESHAPED and sizes.same(
            sizes.product(shape), sizes.product(shape_of(node.output))
        )
        broadcast = place.reach == Reach.ALIGNED and sizes.same_shape(shape, shape_of(operands(node)[0]))
        return (once or broadcast) and self.rows.setdefault(place.step, kind) == kind


def plan_fusion(graph: Graph, target: Target, fuse: bool) -> Fusion:
    return _Planner(graph, target, fuse).plan()
