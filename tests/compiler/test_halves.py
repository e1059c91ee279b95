"""A batch is run in halves only where that is proved to change nothing."""

import numpy as np
import pytest
from gpu_cases import gpu_like
from graphs import assert_same, normal, parse, reference

import onnx_exec
from onnx_exec.runtime import halved_plan

CONSTANTS = {
    "w": normal(4, 4, 1),
    "matrix": normal(4, 4),
    "rows": normal(4, 1, 1),
    "alike": np.tile(normal(1, 1, 4), (4, 1, 1)),
    "flat": [16, 4],
    "order": [1, 0, 3, 2],
    "zero": [0],
    "one": [1],
    "last": [-1],
    "past": [-5],
    "first": np.int64(0),
}
APART = [
    "a = Conv(x, w)  b = MatMul(a, x)  c = Concat<axis=1>(alike, b)  d = Softmax(c)  "
    "y = Gather<axis=1>(d, one)",
    "a = Transpose<perm=[1,0,2]>(x)  b = ReduceMax(a, zero)  c = Transpose<perm=[1,0,2]>(b)  y = Sub(x, c)",
    "a = Reshape(x, flat)  y = MatMul(a, matrix)",
]
TOGETHER = [
    "y = Softmax<axis=0>(x)",
    "y = Add(x, rows)",
    "y = CumSum(x, first)",
    "y = Gather(x, order)",
    "y = Slice(x, last, past, zero, last)",
    "y = Concat<axis=0>(x, x)",
    "a = Transpose(x)  y = Add(x, a)",
    "a = Transpose(x)  y = Neg(a)",
    "y = Conv(x, x)",
    "a = Flatten(x)  y = MatMul(matrix, a)",
    "a = Flatten(x)  b = Transpose(a)  y = MatMul(a, b)",
]


@pytest.mark.parametrize("nodes", APART + TOGETHER)
def test_halves(cpu, monkeypatch, plans, nodes):
    monkeypatch.setattr(halved_plan, "LEAST_BYTES", 0)
    constants = {name: array for name, array in CONSTANTS.items() if name in nodes}
    model, feeds = parse(f"g (float[4,4,4] x) => (y) {{ {nodes} }}", **constants), {"x": normal(4, 4, 4)}
    session = onnx_exec.InferenceSession(model, gpu_like(cpu.handle, "portable"), small_work_on_host=False)
    assert_same(session.run(None, feeds), reference(model, feeds))
    assert [inputs[0].shape[0] for inputs, *_ in plans] == [2 if nodes in APART else 4]
