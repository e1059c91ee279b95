"""Random graphs against onnxruntime. A seed decides the graph, the precision, the target and the options.

ONNX_EXEC_RANDOM_GRAPHS asks for a long run over a range of seeds: `5000`, or `0:2500` and `2500:5000`
in two processes.
"""

import os
from dataclasses import replace
from random import Random
from unittest import mock

import numpy as np
import onnx
import pytest
from gpu_cases import TARGETS, gpu_like
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from random_graphs import random_graph
from targets import VARIANTS, emulating, variant_of

import onnx_exec
from onnx_exec.kernels.opencl.gpu import tiling

LONG_RUN = range(*map(int, os.environ.get("ONNX_EXEC_RANDOM_GRAPHS", "0").split(":")))
# The error allowed in any element, as a share of the largest magnitude on the way to it.
TOLERANCES = {None: 1e-4, "fp16": 1e-2, "bf16": 8e-2}
OPTIONS = [{}, {}, {}, {}, {"fuse": False}, {"pack": False}]
INSTRUCTIONS = [("avx512_bf16", "avx512_vnni"), ("avx512_bf16", "avx512_vnni", "amx_bf16", "amx_int8")]
MAY_RUN_ON_HOST = {"TopK", "Loop", "LSTM", "GRU", "RNN"}


def seeds(quick):
    """Hypothesis draws a few, the same each time. A long run has a test for each of its own."""
    if LONG_RUN:
        return pytest.mark.parametrize("seed", LONG_RUN)
    # A smaller seed gives no smaller graph, so there is nothing to shrink.
    few = settings(
        max_examples=quick,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: few(given(seed=st.integers(0, 2**32))(test))


def agrees(graph, device, precision=None, converted=False, **options):
    """Every element of every call is right."""
    model, calls = graph.model()
    print(device, precision, f"{converted=}", options, *map(onnx.printer.to_text, model.graph.node), sep="\n")
    if converted:
        model = onnx_exec.convert(model, precision, check=False)
        # ONNX's own shape inference is wrong about some pools, and then refuses the original too.
        onnx.checker.check_model(
            model, full_check="MaxPool" not in {node.op_type for node in model.graph.node}
        )
    session = onnx_exec.InferenceSession(
        model, device, None if converted else precision, small_work_on_host=False, **options
    )
    for feeds, want in calls:
        for got, expected, output in zip(session.run(None, feeds), want, graph.outputs, strict=True):
            tolerance = TOLERANCES[precision or ("fp16" if output.through_halves else None)]
            np.testing.assert_allclose(got, expected, 0, tolerance * output.largest, strict=True)
    if session.device.kind != "numpy":
        steps = session.profile(calls[-1][0])
        on_host = [step for step in steps if step.engine != "opencl" and "an empty" not in step.detail]
        assert {step.operators[0] for step in on_host} <= MAY_RUN_ON_HOST


def any_tiling(seed):
    """Small products would all get the same few tiles, so the seed ranks a template's tiles anew."""
    ranked = tiling.tensor_tilings

    def shuffled(shape, target):
        options, random = ranked(shape, target), Random(f"{seed} {shape}")
        kind = random.choice(list(dict.fromkeys(map(type, options))))
        return [random.choice([option for option in options if type(option) is kind]), *options]

    return mock.patch.object(tiling, "tensor_tilings", shuffled if seed % 2 else ranked)


def agrees_on_opencl(graph, random, device, precision):
    converted = precision != "bf16" and random.random() < 0.25
    agrees(graph, device, precision, converted, **random.choice(OPTIONS))


@seeds(quick=40)
def test_numpy_and_the_converted_model(seed):
    random = Random(seed)
    graph, precision = random_graph(random), random.choice([None, None, "fp16"])
    agrees(graph, "numpy", precision)
    agrees(graph, "numpy", precision, converted=True)


@seeds(quick=5)
def test_each_driver(opencl, seed):
    """A CPU driver also stands in for other CPUs, with more workers than the machine has cores."""
    random = Random(seed)
    graph, variant = random_graph(random), random.choice(list(VARIANTS))
    device, precision = opencl, random.choice([None, None, None, "fp16"])
    if opencl.kind == "cpu" and seed % 8:
        device = variant_of(opencl, variant)
    elif opencl.kind == "cpu":
        device, precision = emulating(opencl, *random.choice(INSTRUCTIONS)), "bf16"
    with any_tiling(seed):
        agrees_on_opencl(graph, random, device, precision)


def skip_on_pocl(cpu):
    if "Portable Computing Language" in cpu.name:
        pytest.skip("PoCL takes half a minute over some of these kernels, and gets some chains wrong")


@seeds(quick=4)
def test_emulated_gpus(cpu, seed):
    skip_on_pocl(cpu)
    random = Random(seed)
    graph, device = random_graph(random), gpu_like(cpu.handle, random.choice(list(TARGETS)))
    # Tensor cores take narrow operands only.
    usual = ["fp16"] * 5 + ["bf16"] if "mma" in device.target.features else [None] * 3 + ["fp16"]
    with any_tiling(seed):
        agrees_on_opencl(graph, random, device, random.choice([None, *usual]))


@seeds(quick=3)
def test_emulated_roles(cpu, seed):
    """The emulation cannot go round a ring, so each tile gets a group, and its whole depth must fit."""
    skip_on_pocl(cpu)
    ranked, random = tiling.tensor_tilings, Random(seed)

    def piped(shape, target):
        depth = shape.depth * (1 if shape.fixed else 4)
        options = ranked(shape, replace(target, features=target.features | {"roles"}))
        options = [
            x for x in options if isinstance(x, tiling.Piped) and not x.kept and depth <= 64 * x.stages
        ]
        chosen = Random(f"{seed} {shape}").sample(options, min(len(options), 1))
        return [*(replace(x, groups=64) for x in chosen), *ranked(shape, target)]

    with mock.patch.object(tiling, "tensor_tilings", piped):
        agrees_on_opencl(random_graph(random), random, gpu_like(cpu.handle, "chains"), "fp16")
