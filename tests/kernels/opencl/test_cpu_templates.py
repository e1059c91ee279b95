from dataclasses import replace

import numpy as np
import pytest
import template_cases
from graphs import check, normal, parse
from targets import VARIANTS, variant_of
from template_cases import CASES, check_case

from onnx_exec.runtime.opencl import OpenCLDevice

LENGTHS = (23, 19, 2, 5, 16, 17, 71)


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)), ids=list(CASES))
def test_each_template_on_one_target(cpu, number, name):
    check_case(CASES[name], variant_of(cpu, list(VARIANTS)[number % len(VARIANTS)]), LENGTHS)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CASES)
def test_each_template_on_every_target_and_driver(opencl, name, variant):
    if opencl.kind != "cpu":
        pytest.skip("these are a CPU's templates")
    check_case(CASES[name], variant_of(opencl, variant), LENGTHS)


def test_oclgrind_finds_no_access_out_of_bounds_and_no_race(oclgrind):
    assert oclgrind(template_cases.__file__) == list(CASES)


@pytest.mark.parametrize("reach", [64, 127])
def test_byte_products_are_exact_at_the_ends_of_their_range(opencl, reach):
    """Pairs of 255 * 127 would saturate the instruction that small weights may use."""
    rng = np.random.default_rng(0)
    w = rng.choice([-reach, reach], (39, 37)).astype(np.int8)
    x = rng.choice([0, 254, 255], (11, 39)).astype(np.uint8)
    text = "g (uint8[11, 39] x) => (int32[11, 37] y) { y = MatMulInteger(x, w, zero) }"
    want = (x.astype(np.int32) - 3) @ w.astype(np.int32)
    check(parse(text, w=w, zero=np.uint8(3)), {"x": x}, opencl, [want])


def test_products_of_bfloat16_pairs(cpu):
    target = replace(cpu.target, features=cpu.target.features | {"emulated"})
    device = OpenCLDevice(cpu.handle, "pairs", cpu.kind, target)
    text = """g (float[1, 9, 7, 5] x) => (float[1, 21, 4, 3] y) {
        a = Conv(x, first)
        y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(a, second)
    }"""
    model = parse(text, first=normal(18, 9, 1, 1, scale=0.3), second=normal(21, 18, 3, 3, scale=0.08))
    feeds = {"x": normal(1, 9, 7, 5)}
    session = check(model, feeds, device, rtol=0, atol=0.03, precision="bf16")
    assert "& -65536" in session.profile(feeds)[0].source or "vdpbf16ps" in session.profile(feeds)[0].source


def test_plain_kernels_hold_no_assembly(cpu):
    """PoCL 4 to 6 crash on it."""
    text = (
        "g (float[9, 40] x) => (float[9, 40] y) { a = MatMul(x, w)  b = Clip(a, low, high)  y = Sigmoid(b) }"
    )
    model, feeds = parse(text, w=normal(40, 40), low=np.float32(0), high=np.float32(6)), {"x": normal(9, 40)}
    assert "asm" not in check(model, feeds, cpu).profile(feeds)[0].source


def test_halves_need_no_alignment(opencl):
    """PoCL's own vload_half8 and vstore_half8 take their pointer to be a multiple of 16 bytes."""
    text = """g (float16[7, 18] x) => (float16[7, 18] y, float16[7, 19] z, float16[18, 7] t) {
        y = Softmax(x)  a = Pad(x, pads)  z = Neg(a)  b = ReduceSum(x, axes)  c = Mul(x, b)  t = Transpose(c)
    }"""
    model = parse(text, pads=[0, 1, 0, 0], axes=[1])
    x = normal(1 + 7 * 18, dtype=np.float16)[1:].reshape(7, 18)
    check(model, {"x": x}, opencl, rtol=4e-3, atol=4e-3)
