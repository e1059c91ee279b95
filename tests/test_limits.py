"""The limits of docs/limits.md on folding and indexing, and the time that a long model takes to load."""

import json
import math
import sys

import greedy_models
import numpy as np
import pytest
from graphs import check, normal, parse
from onnx import helper
from programs import run_program

import onnx_exec
from onnx_exec.compiler.schedule import MAX_ELEMENTS
from onnx_exec.interpreter import folding


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_a_tiny_file_never_makes_folding_allocate_much():
    allowed = 8 << 20
    peaks = json.loads(run_program(greedy_models.__file__, allowed))
    assert peaks.keys() == {*greedy_models.SINGLE, *greedy_models.CHAINS}
    assert {name: ways for name, ways in peaks.items() if max(ways.values()) > 4 * allowed} == {}


@pytest.mark.parametrize(("elements", "on_host"), [(100, []), (20_000, ["Tile"])])
def test_what_is_too_large_to_fold_is_computed_in_each_run(cpu, monkeypatch, elements, on_host):
    monkeypatch.setattr(folding, "BASE_BYTES", 0)
    text = "g (float[1] x) => (y) { a = Tile(c, times)  y = Add(a, x) }"
    model = parse(text, c=normal(elements), times=[100])
    session = check(model, {"x": normal(1)}, cpu, on_host=on_host)
    assert session.device_bytes < 1000


def test_a_long_table_of_positions_is_computed_on_the_device(cpu):
    text = 'g (float[1,3] x) => (y) { y = Resize<mode="linear">(x, , , sizes) }'
    check(parse(text, sizes=[1, 2 * folding.LONGEST_TABLE + 1]), {"x": normal(1, 3)}, cpu)


def test_the_last_elements_that_kernels_index(opencl):
    """The square is just within the limit, and is never stored."""
    side = math.isqrt(MAX_ELEMENTS)
    text = """g (int32[N,1] tall, int32[1,N] wide) => (y) {
        square = Sub(tall, wide)  line = Reshape(square, flat)  y = Slice(line, start, stop, first, step)
    }"""
    model = parse(text, flat=[-1], start=[-2], stop=[0], first=[0], step=[-(10**8)])
    numbers = np.arange(side, dtype=np.int32)
    rows, columns = np.divmod(np.arange(side**2 - 2, 0, -(10**8)), side)
    feeds = {"tall": 3 * numbers[:, None], "wide": numbers[None]}
    assert check(model, feeds, opencl, [np.int32(3 * rows - columns)]).device_bytes < 1000


def test_elements_more_than_2_gib_into_an_input(cpu):
    """Pages that are never touched take no memory."""
    x = np.zeros(2**29 + 3, np.float32)
    x[-2:] = 5, 7
    model = parse(
        "g (float[N] x) => (y) { end = Slice(x, start, stop)  y = Neg(end) }", start=[-2], stop=[2**31]
    )
    check(model, {"x": x}, cpu, [np.float32([-5, -7])])


def calls_to_load(length, constant):
    """Python's function calls stand in for time, which a busy machine would blur."""
    model = parse(f"g (float[2] x) => (float[2] y) {{ y = Add(x, v{length}) }}", c=np.float32([1, 2]))
    names = ["c" if constant else "x", *(f"v{n + 1}" for n in range(length))]
    model.graph.node.extend(helper.make_node("Neg", [a], [b]) for a, b in zip(names, names[1:]))
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        session = onnx_exec.InferenceSession(model, "numpy")
    finally:
        sys.setprofile(None)
    assert session.run(None, {"x": [1.0, 2.0]})[0].tolist() == [2, 4]
    return len(calls)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("length", [2_000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_a_chain_loads_in_time_proportional_to_its_length(length, constant):
    assert calls_to_load(length, constant) < 10.5 * calls_to_load(length // 10, constant)
