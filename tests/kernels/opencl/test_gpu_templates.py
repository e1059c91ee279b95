"""The GPU templates, on a CPU driver with NVIDIA's instructions emulated, and on any real GPU."""

import gpu_cases
import pytest
from gpu_cases import CASES, check_case, gpu_like
from graphs import assert_same, normal, parse, reference

import onnx_exec
from onnx_exec.kernels.opencl.gpu import bands, program, tiling
from onnx_exec.kernels.opencl.gpu.fragments import Warps
from onnx_exec.runtime import gpu_plan

# Each case's lengths: one as a number, one as a symbol, and others for the same kernels.
LENGTHS = dict.fromkeys(CASES, (7, 19, 2, 64)) | dict.fromkeys(["block", "stem", "same"], (1, 2, 3))


def prefer(monkeypatch, wanted):
    """Products take the best tiling that is `wanted`, where they have one."""
    ranked = tiling.tensor_tilings
    monkeypatch.setattr(
        tiling, "tensor_tilings", lambda *args: [*filter(wanted, ranked(*args)), *ranked(*args)]
    )


@pytest.mark.parametrize(
    ("name", "target", "precision", "template"),
    [
        ("conv", "portable", None, "portable"),
        ("gemm_of_inputs", "small", None, "portable"),
        ("long_rows", "portable", None, "reduce"),
        ("grouped", "ampere", "bf16", "direct"),
        ("gemm", "chains", "fp16", "direct"),
        ("norm", "chains", "fp16", "reduce"),
        ("block", "chains", "fp16", "after gemm"),
        ("normed", "chains", "fp16", "after a norm"),
        ("activations", "ampere", "fp16", "direct"),
        ("stem", "ampere", "fp16", "x 16 x 144"),
        ("attention", "chains", "fp16", "attention"),
    ],
)
def test_template(cpu, name, target, precision, template):
    assert template in check_case(CASES[name], gpu_like(cpu.handle, target), precision, LENGTHS[name][:2])


@pytest.mark.parametrize(("target", "precision", "length"), [("ampere", "bf16", 5), ("hopper", "fp16", 45)])
def test_staged_convolution(cpu, monkeypatch, target, precision, length):
    prefer(monkeypatch, lambda option: isinstance(option, tiling.Staged))
    assert "staged" in check_case(CASES["conv"], gpu_like(cpu.handle, target), precision, (length,))


@pytest.mark.parametrize(
    ("teams", "members", "m", "kept"), [(2, 1, 2, False), (1, 2, 1, True), (3, 1, 1, True)]
)
def test_piped_convolution(cpu, monkeypatch, teams, members, m, kept):
    """The emulation needs a ring that holds all of a group's tiles."""
    ranked = tiling.tensor_tilings

    def piped(shape, target):
        warps, turns = Warps(4 * members, 1, 1, m, 4), -(-shape.depth // 64)
        groups = 2 * -(-shape.columns // warps.width)
        stages = turns * -(-shape.tiles(warps.height, warps.width, 1) // groups)
        return (
            [tiling.Piped(warps, teams, stages, turns * kept, groups)]
            if shape.copies
            else ranked(shape, target)
        )

    monkeypatch.setattr(tiling, "tensor_tilings", piped)
    assert "piped" in check_case(CASES["conv"], gpu_like(cpu.handle, "hopper"), "fp16", (35,))


@pytest.mark.parametrize(
    "product", ["b = Neg(v)  y = MatMul(x, b)", "a = Neg(x)  b = Neg(v)  y = MatMul(a, b)"]
)
def test_the_steps_that_prepare_a_piped_product_may_join_a_chain(cpu, monkeypatch, product):
    """A piped group has more work-items than a chain's."""
    piped = tiling.Piped(Warps(8, 1, 1, 1, 4), 2, 1, 0, 2)
    monkeypatch.setattr(tiling, "tensor_tilings", lambda *_: [piped])
    model = parse(f"g (float[3,64] x, float[64,33] u) => (y) {{ v = Softmax(u)  {product} }}")
    feeds = {"x": normal(3, 64), "u": normal(64, 33, seed=1)}
    session = onnx_exec.InferenceSession(
        model, gpu_like(cpu.handle, "chains"), "fp16", small_work_on_host=False
    )
    assert_same(session.run(None, feeds), reference(model, feeds), 0, 3e-3)
    assert "piped" in session.profile(feeds)[-1].detail


@pytest.mark.parametrize(("name", "m"), [("stem", 1), ("same", 2)])
def test_shifted_stages(cpu, monkeypatch, name, m):
    def piped(shape):
        warps, blocks = Warps(4, 1, 1, m, 4), -(-shape.depth // 64)
        stages = -(-shape.grid.channels // 64) * -(-shape.grid.positions // (3 * warps.height))
        return tiling.Piped(warps, 2, stages, blocks, 3, shape.grid)

    ranked = tiling.tensor_tilings
    monkeypatch.setattr(
        tiling, "tensor_tilings", lambda s, target: [piped(s)] if s.grid else ranked(s, target)
    )
    monkeypatch.setattr(bands, "MAX_DEPTH", 0)
    assert "shifted" in check_case(CASES[name], gpu_like(cpu.handle, "hopper"), "fp16", (3,))


@pytest.mark.parametrize(("target", "lengths"), [("ampere", (150,)), ("hopper", (83, 70))])
def test_attention_with_its_keys_in_local_memory(cpu, target, lengths):
    labels = check_case(CASES["heads"], gpu_like(cpu.handle, target), "fp16", lengths)
    assert labels.count("gemm") == 1 and ("grouped" in labels) == (target == "hopper")


@pytest.mark.parametrize("kind", [tiling.Direct, tiling.Staged])
def test_split_depth(cpu, monkeypatch, kind):
    prefer(monkeypatch, lambda option: isinstance(option, kind) and option.parts > 1)
    assert "2 parts" in check_case(CASES["gemm"], gpu_like(cpu.handle, "chains"), "fp16", (21,))


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("target", gpu_cases.TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_every_case_on_every_target(cpu, name, target, precision):
    assert check_case(CASES[name], gpu_like(cpu.handle, target), precision, LENGTHS[name])


@pytest.fixture
def real_gpu():
    gpus = [device for device in onnx_exec.devices() if device.kind == "gpu"]
    return gpus[0] if gpus else pytest.skip("needs a GPU")


@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_on_a_real_gpu(real_gpu, name, precision):
    assert check_case(CASES[name], real_gpu, precision, LENGTHS[name])


@pytest.mark.parametrize("teams", [1, 2, 3])
def test_rings_go_round_on_a_real_gpu(real_gpu, monkeypatch, teams):
    if "roles" not in real_gpu.target.features:
        pytest.skip("needs a Hopper GPU")
    prefer(monkeypatch, lambda option: isinstance(option, tiling.Piped) and option.teams == teams)
    assert "piped" in check_case(CASES["conv"], real_gpu, "fp16", (9001, 30001, 2))


@pytest.mark.parametrize("name", ["stem", "same"])
def test_shifted_stages_on_a_real_gpu(real_gpu, monkeypatch, name):
    if "roles" not in real_gpu.target.features:
        pytest.skip("needs a Hopper GPU")
    prefer(monkeypatch, lambda option: getattr(option, "grid", None))
    assert "shifted" in check_case(CASES[name], real_gpu, "fp16", (2001, 1501, 2))


def test_long_attention_on_a_real_gpu(real_gpu):
    assert check_case(CASES["heads"], real_gpu, "fp16", (2501, 2222, 3))


def launches(monkeypatch):
    """The number of kernels in each chain that is made from now on."""
    lengths, chain = [], gpu_plan.GpuPlan._chain

    def counted(plan, binding, positions):
        lengths.append(len(positions))
        return chain(plan, binding, positions)

    monkeypatch.setattr(gpu_plan.GpuPlan, "_chain", counted)
    return lengths


@pytest.mark.parametrize(("flops", "chains"), [(gpu_plan.CHAIN_FLOPS, [3]), (1, [1, 1, 1])])
def test_a_chain_ends_when_it_has_enough_work(cpu, monkeypatch, flops, chains):
    monkeypatch.setattr(gpu_plan, "CHAIN_FLOPS", flops)
    lengths = launches(monkeypatch)
    model = parse(
        "g (float[1,8] x) => (y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) }", w=normal(8, 8)
    )
    session = onnx_exec.InferenceSession(model, gpu_like(cpu.handle, "chains"), small_work_on_host=False)
    for seed in range(3):
        feeds = {"x": normal(1, 8, seed=seed)}
        assert_same(session.run(None, feeds), reference(model, feeds))
    assert lengths == chains


def test_ptx_gets_its_target_and_its_launch_bounds():
    entry = ".entry {}()\n.reqntid 256, 1, 1\n{}{{\n{}\n}}\n"
    before = ".target sm_90, texmode_independent\n" + entry.format("a", "", "// hopper: wgmma;")
    after = ".target sm_90a, texmode_independent\n" + entry.format("a", "", "wgmma;")
    before += entry.format("b", "", "// resident: 2")
    after += entry.format("b", ".minnctapersm 2\n", "// resident: 2")
    assert program.finish_ptx(before) == after
