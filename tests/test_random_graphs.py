"""Random graphs against onnxruntime. ONNX_EXEC_RANDOM_GRAPHS=5000 asks for a long run, with new seeds."""

import os

import numpy as np
import onnx
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from random_graphs import random_graph
from targets import VARIANTS, variant_of

import onnx_exec
from onnx_exec.accuracy import TOLERANCES

LONG = int(os.environ.get("ONNX_EXEC_RANDOM_GRAPHS", 0))
GRAPHS = st.randoms(use_true_random=True).map(random_graph)
PRECISIONS = st.sampled_from([None, None, "fp16"])
OPTIONS = st.sampled_from([{}, {}, {}, {"fuse": False}, {"pack": False}])


def examples(quick):
    # A smaller seed gives no smaller graph, so there is nothing to shrink.
    return settings(
        max_examples=LONG or quick,
        derandomize=not LONG,
        database=None,
        deadline=None,
        print_blob=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def agrees(graph, device, precision=None, converted=False, **options):
    """Every element of every call is right, to within rounding at the graph's largest magnitude."""
    model, calls = graph.model()
    if converted:
        model = onnx_exec.convert(model, precision, check=False)
        onnx.checker.check_model(model, full_check=True)
    session = onnx_exec.InferenceSession(
        model, device, None if converted else precision, small_work_on_host=False, **options
    )
    for feeds, want in calls:
        for got, expected in zip(session.run(None, feeds), want, strict=True):
            np.testing.assert_allclose(got, expected, 0, TOLERANCES[precision] * graph.largest, strict=True)
    if session.device.kind != "numpy":
        steps = session.profile(calls[-1][0])
        assert {step.operators[0] for step in steps if step.engine != "opencl"} <= {"TopK", "Loop"}


def show(graph):
    note(onnx.helper.printable_graph(graph.model()[0].graph))
    return graph


@examples(40)
@given(GRAPHS, PRECISIONS)
def test_numpy_and_the_converted_model(graph, precision):
    agrees(show(graph), "numpy", precision)
    agrees(graph, "numpy", precision, converted=True)


@examples(4)
@given(GRAPHS, PRECISIONS, st.booleans(), st.sampled_from(list(VARIANTS)), OPTIONS)
def test_opencl(opencl, graph, precision, converted, variant, options):
    device = variant_of(opencl, variant) if opencl.kind == "cpu" else opencl
    agrees(show(graph), device, precision, converted, **options)
