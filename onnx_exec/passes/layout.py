"""Transposes cancel across the operators that work in any axis order.

Such operators form regions. A region is rewritten in another order when that leaves fewer Transposes
on its border, so a residual network turns as a whole, and a rewrite never makes things worse.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_exec.ir import families
from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.passes.reordering import Reordering, reordering
from onnx_exec.passes.rewriting import Editor, Replacement, Rule, required, rewrite
from onnx_exec.passes.transposes import cancel_transposes, inverse, keeps_order, permutation

# Between equal counts, the order wins that spares the convolutions their Transposes.
_BESIDE_CONVOLUTION = 1 / 1024

Region = dict[Node, Reordering]


def push_transposes(graph: Graph) -> bool:
    """Needs the ranks that inference noted."""
    turns: dict[Node, tuple[Reordering, list[int]]] = {}
    for inner in graph.walk():
        if any(node.op == "Transpose" for node in inner.nodes):
            turns.update(_Planner(inner).turns())

    def turn(node: Node, editor: Editor) -> Replacement:
        return _turned(node, *turns[node], editor) if node in turns else None

    return bool(turns) and rewrite(graph, Rule(frozenset(), turn), cancel_transposes)


def regions(graph: Graph) -> list[Region]:
    """The connected sets of nodes that can change their axis order together."""
    found = {node: how for node in graph.nodes if (how := reordering(node))}
    touching: defaultdict[Value, list[Node]] = defaultdict(list)
    for node, how in found.items():
        for value in how.turning(node):
            touching[value].append(node)
    result, unseen = [], dict(found)
    while unseen:
        region, pending = {}, [next(iter(unseen))]
        while pending:
            if (node := pending.pop()) in unseen:
                region[node] = unseen.pop(node)
                pending += [other for value in found[node].turning(node) for other in touching.pop(value, ())]
        result.append(region)
    return result


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers, self._consumers = graph.producers(), graph.consumers()

    def turns(self) -> dict[Node, tuple[Reordering, list[int]]]:
        turns = {}
        # Two regions cannot both gain from the Transpose between them. The second waits for the next round.
        claimed: set[Node | None] = set()
        for region in regions(self._graph):
            read = {required(node, n): None for node, how in region.items() for n in how.operands}
            sources = [v for v in read if v.const is None and self._producers.get(v) not in region]
            results = [value for node, how in region.items() if how.keeps_rank for value in node.writes()]
            before = [node for value in sources if self._perm(node := self._producers.get(value))]
            after = [node for value in results for node in self._consumers[value] if self._perm(node)]
            orders = [inverse(self._perm(node)) for node in before] + [self._perm(node) for node in after]
            rank = next(iter(region.values())).rank
            costs = {
                order: self._cost(region, sources, list(order))
                for order in dict.fromkeys(map(tuple, orders))
                if len(order) == rank and all(how.only in (None, list(order)) for how in region.values())
            }
            if costs and min(costs.values()) < 0 and claimed.isdisjoint(before + after):
                claimed.update(before + after)
                best = list(min(costs, key=costs.__getitem__))
                turns.update({node: (how, best) for node, how in region.items()})
        return turns

    @staticmethod
    def _perm(node: Any) -> list[int]:
        return (node and node.op == "Transpose" and not node.domain and permutation(node)) or []

    def _cost(self, region: Region, sources: list[Value], perm: list[int]) -> float:
        """How many more Transposes there would be with the region's values transposed by `perm`."""
        cost = 0.0
        for value in sources:
            node = self._producers.get(value)
            old = self._perm(node)
            is_shared = bool(self._outside_readers(value, region)) or value in self._graph.outputs
            if node and self._leads_back(node, region):
                cost += is_shared
                continue
            cancels = old == inverse(perm)
            cost += not (cancels or keeps_order(value.shape, perm))
            if node and old:
                cost -= (not is_shared) + cancels * self._bonus([self._producers.get(required(node))])
        for node, how in region.items():
            for value in node.writes():
                cost += self._result_cost(value, region, how.result_order(perm))
        return cost

    def _result_cost(self, value: Value, region: Region, perm: list[int]) -> float:
        if perm == sorted(perm):
            return 0
        readers = [
            node for node in self._outside_readers(value, region) if not self._leads_back(node, region)
        ]
        cancelled = [node for node in readers if self._perm(node) == perm]
        needed = value in self._graph.outputs or not all(map(self._perm, readers))
        saved = sum(1 + self._bonus(self._consumers[node.output]) for node in cancelled)
        return (needed and not keeps_order(value.shape, perm)) - saved

    def _leads_back(self, node: Node, region: Region) -> bool:
        """Whether the node is a Transpose from the region into the region, which no order removes."""
        from_region = self._perm(node) and self._producers.get(required(node)) in region
        return bool(from_region) and any(reader in region for reader in self._consumers[node.output])

    def _outside_readers(self, value: Value, region: Region) -> list[Node]:
        return [node for node in self._consumers[value] if node not in region]

    @staticmethod
    def _bonus(neighbours: Sequence[Node | None]) -> float:
        return _BESIDE_CONVOLUTION * any(node and node.op in families.SPATIAL for node in neighbours)


def _turned(node: Node, how: Reordering, perm: list[int], editor: Editor) -> list[Value]:
    """The node at work on transposed operands, with its results transposed back."""
    inputs, attrs = how.parameters(node, perm)
    for position, rank in how.operands.items():
        inputs[position] = _transposed(required(node, position), rank, perm, editor)
    back = inverse(how.result_order(perm))
    return [editor.add("Transpose", result, perm=back) for result in editor.copy(node, *inputs, **attrs)]


def _transposed(value: Value, rank: int, perm: list[int], editor: Editor) -> Value:
    missing = list(range(len(perm) - rank))
    if value.const is not None:
        if value.const.size == 1:
            return value
        return Value.constant(np.expand_dims(value.const, tuple(missing)).transpose(perm), value.name)
    if missing:
        if value.shape is not None and all(size == 1 for size in value.shape):
            return value
        value = editor.add_with_axes("Unsqueeze", value, missing)
    return editor.add("Transpose", value, perm=perm)
