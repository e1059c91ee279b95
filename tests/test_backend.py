import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest
from graphs import normal, parse
from onnx import helper

from onnx_exec import backend
from onnx_exec.errors import InputError

MODEL = parse("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
A, B = normal(2), normal(2, seed=1)


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    prepared = backend.prepare(MODEL, "numpy")
    assert np.array_equal(prepared.run([A, B])["y"], A - B)
    assert np.array_equal(prepared.run({"b": A, "a": B})[0], B - A)
    with pytest.raises(InputError, match="takes 2 inputs"):
        prepared.run([A, B, A])


def test_run_node_honours_the_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"], axis=1), np.zeros((1, 2, 2), np.float32)
    assert (backend.run_node(node, [x], "numpy")[0] == 0.5).all()
    assert (backend.run_node(node, [x], "numpy", opset_version=11)[0] == 0.25).all()


def test_devices():
    assert [backend.supports_device(name) for name in ("CPU", "CUDA", "no such device")] == [
        True,
        False,
        False,
    ]


def test_onnx_s_runner_takes_the_module():
    with warnings.catch_warnings(action="ignore"):
        tests = onnx.backend.test.BackendTest(backend).tests
    result = unittest.TestSuite(map(tests, ["test_add_cpu", "test_sequence_model1_cpu"])).run(
        unittest.TestResult()
    )
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (2, [], [], [])
