"""Runs the passes on a small model, with the graph verified and its results compared after each one."""

from collections import Counter

import onnx
from graphs import assert_same, reference

from onnx_exec.converters.load import load_model
from onnx_exec.converters.onnx_export import export_model
from onnx_exec.ir.verify import verify
from onnx_exec.passes.simplify import MAX_ROUNDS, PASSES
from onnx_exec.samples import sample_inputs


def operators(graph):
    """The operators of an ONNX graph and its subgraphs, counted."""
    counts = Counter(node.op_type for node in graph.node)
    return sum((operators(a.g) for node in graph.node for a in node.attribute if a.HasField("g")), counts)


def counted(text):
    return Counter(text.split())


def simplified(proto, *feed_sets):
    """The operators that simplification leaves. onnxruntime checks every step, on each set of feeds."""
    model = load_model(proto)
    feed_sets = feed_sets or [sample_inputs(model.graph)]
    wanted = [reference(proto, feeds) for feeds in feed_sets]
    for _ in range(MAX_ROUNDS):
        changed = False
        for run in PASSES.values():
            if run(model.graph):
                changed = True
                verify(model.graph)
                for feeds, want in zip(feed_sets, wanted):
                    assert_same(reference(export_model(model), feeds), want)
        if not changed:
            result = export_model(model)
            onnx.checker.check_model(result, full_check=True)
            return operators(result.graph)
    raise AssertionError("the passes do not come to rest")
