"""Chooses the groups of nodes to take from onnxruntime."""

from collections import defaultdict

import onnx

from onnx_exec.converters.load import load_model
from onnx_exec.errors import Error
from onnx_exec.kernels.ops.registry import lookup
from onnx_exec.provider.graphs import OrtGraph, OrtNode, OrtValueInfo
from onnx_exec.provider.tensors import VIEWABLE


def claim(graph: OrtGraph) -> list[list[OrtNode]]:
    """The groups to fuse. Each can run as one node without making a cycle."""
    if _is_off_limits(graph):
        return []
    wanted = {node for node in graph.nodes if _can_run(node, graph.opsets)}
    while True:
        groups = _largest_groups(graph.nodes, wanted)
        stranded = _at_impassable_borders(graph, groups)
        if not stranded:
            return groups
        wanted -= stranded


def _is_off_limits(graph: OrtGraph) -> bool:
    parent = graph.parent
    if parent is None:
        return False
    # Other owners are functions, which onnxruntime cannot inline once they hold a fused node.
    if parent.op not in ("If", "Loop", "Scan"):
        return True
    # Subgraphs are offered first, and a claim in one would keep us from taking its owner whole.
    return _can_run(parent, graph.opsets) and all(map(_can_cross, parent.reads + parent.writes))


def _can_run(node: OrtNode, opsets: dict[str, int]) -> bool:
    return all(not inner.is_taken and _is_known(inner, opsets[inner.domain]) for inner in node.walk())


def _is_known(node: OrtNode, opset: int) -> bool:
    """Whether the importer takes the node. What its subgraphs hold is not considered."""
    if node.subgraphs:
        return lookup(node.domain, node.op, opset) is not None
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    model.opset_import.add(domain=node.domain, version=opset)
    for name in {value.name for value in node.reads}:
        model.graph.input.add(name=name)
    try:
        node.add_to(model.graph)
        load_model(model)
    except Error:
        return False
    return True


def _largest_groups(nodes: list[OrtNode], wanted: set[OrtNode]) -> list[list[OrtNode]]:
    """Group nodes by the most times that a path to them passes from our engine to onnxruntime.

    A path that leaves a group can then lead only to later groups, and no fewer groups would do.
    """
    groups = defaultdict(list)
    producers: dict[str, OrtNode] = {}
    handovers: dict[OrtNode, int] = {}
    for node in nodes:
        sources = [producers[value.name] for value in node.reads if value.name in producers]
        handovers[node] = max(
            (handovers[source] + (source in wanted and node not in wanted) for source in sources), default=0
        )
        producers.update({value.name: node for value in node.writes})
        if node in wanted:
            groups[handovers[node]].append(node)
    return list(groups.values())


def _at_impassable_borders(graph: OrtGraph, groups: list[list[OrtNode]]) -> set[OrtNode]:
    """The nodes that would have to exchange a string, a sequence or a map with onnxruntime."""
    stranded = set()
    for group in groups:
        others = set(graph.nodes).difference(group)
        made_here = {value.name for node in group for value in node.writes}
        used_elsewhere = {value.name for node in others for value in node.reads}
        used_elsewhere.update(value.name for value in graph.outputs)
        for node in group:
            border = [value for value in node.reads if value.name not in made_here]
            border += [value for value in node.writes if value.name in used_elsewhere]
            if not all(_can_cross(value) for value in border):
                stranded.add(node)
    return stranded


def _can_cross(value: OrtValueInfo) -> bool:
    return value.element in VIEWABLE or value.is_constant
