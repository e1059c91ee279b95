import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from graphs import check, normal, parse
from onnx import helper

import onnx_exec
from onnx_exec.errors import InputError, ModelError
from onnx_exec.kernels.ops.registry import OPERATORS

X = normal(2, 4)


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    for key in [key for key in OPERATORS if key[0] == "com.example"]:
        del OPERATORS[key]


def register(function, **options):
    onnx_exec.register_operator("Mine", domain="com.example", **options)(function)


def calling(attributes="", version=1):
    model = parse(f"g (float[2, 4] x) => (float[2, 4] y) {{ y = com.example.Mine{attributes}(x) }}")
    model.opset_import.append(helper.make_opsetid("com.example", version))
    return model


def test_array_code_is_compiled(device):
    register(lambda x, *, gain=1.0: gain * (x - x.mean(1, keepdims=True)))
    check(calling("<gain = 3.0>"), {"x": X}, device, want=[3 * (X - X.mean(1, keepdims=True))])


def test_what_does_not_trace_runs_on_the_host(device):
    register(lambda x: np.sort(x))
    check(calling(), {"x": X}, device, want=[np.sort(X)], on_host=["Mine"])


def test_host_only_code_sees_real_arrays(device):
    def checksum(x):
        return np.full(x.shape, zlib.crc32(x) % 100, x.dtype)

    register(checksum, host_only=True)
    check(calling(), {"x": X}, device, want=[checksum(X)], on_host=["Mine"])


@pytest.mark.parametrize(("version", "want"), [(2, -X), (4, X * 2)])
def test_the_opset_chooses_the_meaning(version, want):
    register(lambda x: -x)
    register(lambda x: x * 2, since=3)
    (y,) = onnx_exec.InferenceSession(calling(version=version), "numpy").run(None, {"x": X})
    assert np.array_equal(y, want)


def test_an_attribute_that_the_function_lacks_is_refused_at_load():
    register(lambda x: x, host_only=True)
    with pytest.raises(ModelError, match="gain"):
        onnx_exec.InferenceSession(calling("<gain = 3.0>"), "numpy")


@pytest.mark.parametrize("domain", ["", "ai.onnx", "ai.onnx.ml"])
def test_standard_domains_are_refused(domain):
    with pytest.raises(InputError, match="domain of your own"):
        onnx_exec.register_operator("Relu", domain=domain)


def test_the_manual_s_example():
    page = (Path(__file__).parents[1] / "docs/custom-operators.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    np.testing.assert_allclose(names["y"], [0, 2.7727, 6], rtol=1e-4)
