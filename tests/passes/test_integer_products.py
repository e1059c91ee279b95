from dataclasses import replace

import numpy as np
import pytest
from graphs import assert_same, normal, parse, reference

from onnx_exec import InferenceSession
from onnx_exec.runtime.opencl import OpenCLDevice

TEXT = """g (float[2, 9, 6, 5] x) => (float[2, 19, 3, 5] y, float[2, 19, 3, 7] z, float[114, 7] g) {
    q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
    w = DequantizeLinear<axis = 0>(w_codes, w_scales, w_zeros)
    y = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(d, w, bias)
    p = QuantizeLinear(y, scale, zero)  e = DequantizeLinear(p, scale, zero)
    v = DequantizeLinear<axis = 1>(v_codes, v_scales)
    z = MatMul(e, v)
    f = Flatten<axis = 3>(p)  h = DequantizeLinear(f, scale, zero)
    u_codes = QuantizeLinear(u_floats, scale, zero)  u = DequantizeLinear(u_codes, scale, zero)
    g = Gemm<transB = 1>(h, u, v_scales)
}"""


def model_with(zero, text=TEXT):
    """Scales are powers of two, so that every engine's floats are exact and round alike."""
    random = np.random.default_rng(0)
    return parse(
        text,
        scale=np.float32(2**-5),
        zero=zero,
        w_codes=random.integers(-128, 128, (19, 9, 3, 3), np.int8),
        w_scales=np.float32(2) ** random.integers(-11, -8, 19).astype(np.float32),
        w_zeros=np.zeros(19, np.int8),
        bias=np.float32(random.integers(-8, 8, 19) / 8),
        v_codes=random.integers(-128, 128, (5, 7), np.int8),
        v_scales=np.float32(2) ** random.integers(-9, -6, 7).astype(np.float32),
        u_floats=normal(7, 5),
    )


def operators_run(model, cpu, *features):
    target = replace(cpu.target, width=16, registers=32, features=frozenset({"emulated", *features}))
    session = InferenceSession(model, OpenCLDevice(cpu.handle, "emulating", cpu.kind, target))
    feeds = {"x": normal(2, 9, 6, 5, scale=2)}
    assert_same(session.run(None, feeds), reference(model, feeds), rtol=0, atol=0)
    steps = session.profile(feeds)
    assert {step.engine for step in steps} == {"opencl"}
    return {operator for step in steps for operator in step.operators}


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-7)], ids=repr)
def test_dequantised_bytes_are_multiplied_as_bytes(cpu, zero):
    operators = operators_run(model_with(zero), cpu, "avx2", "avx512_vnni")
    assert operators >= {"ConvInteger", "MatMulInteger"}
    assert not operators & {"Conv", "MatMul", "Gemm"}


def test_a_device_without_such_instructions_keeps_floats(cpu):
    assert operators_run(model_with(np.uint8(3)), cpu) >= {"Conv", "MatMul", "Gemm"}


def test_scales_along_the_summed_axis_keep_floats(cpu):
    text = TEXT.replace("<axis = 1>(v_codes, v_scales)", "<axis = 0>(v_codes, along)")
    text = text.replace("v = ", "along = Constant<value_floats = [1.0, 2.0, 0.5, 4.0, 1.0]>()  v = ")
    assert "MatMul" in operators_run(model_with(np.uint8(3), text), cpu, "avx2", "avx512_vnni")
