import numpy as np
import pytest
from graphs import assert_same, check, normal, parse, reference
from targets import VARIANTS, emulating, variant_of
from template_cases import CASES, check_case

from onnx_exec import InferenceSession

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


def test_uneven_blocks_serve_every_number_of_rows_with_one_plan(cpu, plans):
    check_case(CASES["gemm_in_uneven_blocks"], cpu, range(60, 1, -1))
    assert len(plans) == 2


@pytest.mark.parametrize("reach", [64, 127])
def test_byte_products_are_exact_at_the_ends_of_their_range(opencl, reach):
    """Pairs of 255 * 127 would saturate the instruction that small weights may use."""
    rng = np.random.default_rng(0)
    w = rng.choice([-reach, reach], (39, 37)).astype(np.int8)
    x = rng.choice([0, 254, 255], (11, 39)).astype(np.uint8)
    text = "g (uint8[11, 39] x) => (int32[11, 37] y) { y = MatMulInteger(x, w, zero) }"
    want = (x.astype(np.int32) - 3) @ w.astype(np.int32)
    check(parse(text, w=w, zero=np.uint8(3)), {"x": x}, opencl, [want])


@pytest.mark.parametrize("variant", VARIANTS)
def test_rows_staged_as_shorts_are_read_as_words(opencl, variant):
    """A compiler may take a store of one type and a load of another to be independent."""
    text = "g (uint8[12, 1] x) => (int32[12, 8] y) { y = MatMulInteger(x, w) }"
    x, w = np.arange(12, dtype=np.uint8)[:, None], np.arange(100, 108, dtype=np.int8)[None]
    device = variant_of(opencl, variant) if opencl.kind == "cpu" else opencl
    check(parse(text, w=w), {"x": x}, device, [x.astype(np.int32) @ w])


@pytest.mark.parametrize(
    ("feature", "macro"), [("avx512_bf16", "ADD_BFLOATS"), ("amx_bf16", "MATRIX_BFLOATS")]
)
def test_products_of_bfloat16_pairs(cpu, feature, macro):
    text = """g (float[1, 9, N, 5] x) => (y) {
        a = Conv(x, first)
        b = Conv<pads = [1, 1, 1, 1], group = 34>(a, depthwise)
        c = Conv<pads = [1, 1, 1, 1], strides = [1, 2]>(b, second)
        d = Reshape(c, heads)  q = Transpose<perm = [0, 2, 1]>(d)
        s = MatMul(q, d)  p = Softmax(s)  y = MatMul(p, q)
    }"""
    first, second = normal(34, 9, 1, 1, scale=0.3), normal(21, 34, 3, 3, scale=0.04)
    model = parse(
        text, first=first, depthwise=normal(34, 1, 3, 3, scale=0.3), second=second, heads=[3, 7, -1]
    )
    session = InferenceSession(model, emulating(cpu, feature), "bf16")
    for length in 13, 23, 3:
        feeds = {"x": normal(1, 9, length, 5)}
        assert_same(session.run(None, feeds), reference(model, feeds), rtol=0, atol=0.03)
    functions = session.profile(feeds)[0].source.split("\n// ")
    for template in "after gemm", "Conv: gemm", "attention":
        assert any(template in text.partition("\n")[0] and macro in text for text in functions), template


@pytest.mark.parametrize(
    ("features", "macro"), [(["avx512_vnni"], "ADD_BYTES"), (["avx512_vnni", "amx_int8"], "MATRIX_BYTES")]
)
def test_products_of_four_bytes(cpu, features, macro):
    rng = np.random.default_rng(0)
    w, x = rng.integers(-128, 128, (71, 37), np.int8), rng.integers(0, 256, (35, 71), np.uint8)
    text = "g (uint8[35, 71] x) => (int32[35, 37] y) { y = MatMulInteger(x, w, zero) }"
    want = (x.astype(np.int32) - 3) @ w.astype(np.int32)
    session = check(parse(text, w=w, zero=np.uint8(3)), {"x": x}, emulating(cpu, *features), [want])
    assert f" {macro}(" in session.profile({"x": x})[0].source.partition("void step")[2]


def test_halves_need_no_alignment(opencl):
    """PoCL's own vload_half8 and vstore_half8 take their pointer to be a multiple of 16 bytes."""
    text = """g (float16[7, 18] x) => (float16[7, 18] y, float16[7, 19] z, float16[18, 7] t) {
        y = Softmax(x)  a = Pad(x, pads)  z = Neg(a)  b = ReduceSum(x, axes)  c = Mul(x, b)  t = Transpose(c)
    }"""
    model = parse(text, pads=[0, 1, 0, 0], axes=[1])
    x = normal(1 + 7 * 18, dtype=np.float16)[1:].reshape(7, 18)
    check(model, {"x": x}, opencl, rtol=4e-3, atol=4e-3)


def test_a_short_last_block_writes_nothing_beyond_its_rows(cpu, monkeypatch):
    """Intel's loop vectoriser made the stores of 6 rows into 8."""
    text = """g (float[H, W, 21] x, float[W, 1] w) => (y) {
        t = Transpose<perm = [2, 0, 1]>(x)  y = MatMul(t, w)
    }"""
    model, device, margins = parse(text), variant_of(cpu, "width4"), []
    allocate = device.allocate

    def with_margin(nbytes):
        memory = allocate(nbytes + 64)
        memory[nbytes:] = 0x5A
        margins.append(memory[nbytes:])
        return memory[:nbytes]

    monkeypatch.setattr(device, "allocate", with_margin)
    session = InferenceSession(model, device)
    for height, width in (7, 25), (10, 27), (9, 5):
        feeds = {"x": normal(height, width, 21), "w": normal(width, 1)}
        assert_same([y.numpy() for y in session.dispatch(feeds)], reference(model, feeds))
    assert (np.array(margins) == 0x5A).all()
    assert any(step.detail.startswith("gemm") for step in session.profile(feeds))


def test_a_scatter_adds_transposed_updates_once(cpu):
    text = """g (float[21, 19] x, float[19, 20] a, float[19, 20] b) => (y) {
        c = Add(a, b)  t = Transpose(c)  y = ScatterND<reduction = "add">(x, rows, t)
    }"""
    feeds = {"x": normal(21, 19), "a": normal(19, 20), "b": normal(19, 20, seed=1)}
    check(parse(text, rows=np.arange(20)[:, None]), feeds, cpu)
