import numpy as np
import onnx
import pytest
from graphs import assert_same, normal, parse, reference
from PIL import Image

import onnx_exec
from onnx_exec import InputError, vision
from onnx_exec.vision.presets import as_preset

PIXELS = np.random.default_rng(0).integers(256, size=(2, 6, 8, 3), dtype=np.uint8)
# Each preset, and its formula on NHWC RGB.
FORMULAS = {
    "torch": lambda x: (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    "torch:mean=0.5:deviation=1,2,4": lambda x: (x / 255 - 0.5) / [1, 2, 4],
    "tensorflow": lambda x: x / 127.5 - 1,
    "tensorflow:low=2:high=5": lambda x: 2 + x / 85,
    "caffe:mean=104,117,123:scale=0.017": lambda x: (x[..., ::-1] - np.array([104, 117, 123])) * 0.017,
}


def echo(kind="float", shape="N,3,6,8", opset=18):
    return parse(f"g ({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}", opset)


@pytest.mark.parametrize("preset", FORMULAS)
@pytest.mark.parametrize(("kind", "dtype", "tolerance"), [("float", "f", 1e-5), ("float16", "e", 1e-3)])
@pytest.mark.parametrize(("shape", "axes"), [("N,3,6,8", (0, 3, 1, 2)), ("N,6,8,3", (0, 1, 2, 3))])
def test_a_file_and_a_session_follow_the_formula(preset, kind, dtype, tolerance, shape, axes):
    model, want = echo(kind, shape, 11), [FORMULAS[preset](PIXELS).transpose(axes).astype(dtype)]
    baked = onnx_exec.convert(model, preprocess=preset)
    onnx.checker.check_model(baked, full_check=True)
    assert_same(reference(baked, {"x": PIXELS}), want, tolerance, 1e-5)
    # A model that already preprocesses is not normalised again.
    for source, given in [
        (model, f"{preset}:crop=1"),
        (onnx_exec.convert(model, preprocess=f"{preset}:crop=1"), "caffe"),
    ]:
        results = vision.ImageSession(source, given, "numpy").run(PIXELS)
        assert_same([np.stack([y for (y,) in results])], want, tolerance, 1e-5)


@pytest.mark.parametrize("opset", [7, 9, 10, 21])
def test_the_nodes_suit_the_models_opset(opset):
    baked = onnx_exec.convert(echo(shape="N,6,8,3", opset=opset), preprocess="caffe:mean=0")
    assert_same(reference(baked, {"x": PIXELS}), [np.float32(PIXELS[..., ::-1])])


def test_the_layout_of_the_pixels_can_be_chosen():
    baked = onnx_exec.convert(echo(), layout="nchw", preprocess="tensorflow")
    planes = PIXELS.transpose(0, 3, 1, 2)
    assert_same(reference(baked, {"x": planes}), [np.float32(planes / 127.5 - 1)])


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_arithmetic_needs_no_kernel_of_its_own(opencl, precision):
    model = parse("g (float[N,3,6,8] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=normal(16, 3, 3, 3))
    floats = {"x": np.float32(FORMULAS["caffe:mean=104,117,123:scale=0.017"](PIXELS)).transpose(0, 3, 1, 2)}
    options = {"device": opencl, "precision": precision, "small_work_on_host": False}
    session = vision.ImageSession(model, "caffe:mean=104,117,123:scale=0.017", **options).session
    assert_same(session.run(None, {"x": PIXELS}), reference(model, floats), atol=0.05 if precision else 1e-4)
    steps = session.profile({"x": PIXELS})
    assert all(step.engine == "opencl" and "Conv" in step.operators for step in steps)
    assert len(steps) == len(onnx_exec.InferenceSession(model, **options).profile(floats))


def test_several_images_need_names():
    model = parse("g (float[1,3,6,8] left, float[1,3,6,8] right) => (y) { y = Sub(left, right) }")
    with pytest.raises(InputError, match="Name one of its inputs: 'left'"):
        onnx_exec.convert(model, preprocess="torch")
    baked = onnx_exec.convert(model, preprocess="torch", preprocess_inputs=["left", "right"])
    assert not reference(baked, {"left": PIXELS[:1], "right": PIXELS[:1]})[0].any()
    with pytest.raises(InputError, match="already preprocesses 'left'"):
        onnx_exec.convert(baked, preprocess="torch", preprocess_inputs=["left"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("keras", "Use one of torch"),
        ("torch:std=1", "takes mean, deviation, crop"),
        ("torch:mean=1,2", "one for each of 3 channels"),
        ("torch:mean=red", "not like mean=0.5"),
        ("torch:mean=nan", "finite"),
        ("torch:deviation=1,0,1", "neither can be 0"),
        ("torch:crop=1,1", "one finite number"),
        ("tensorflow:low=1", "low the smaller"),
        ("caffe:scale=0", "other than 0"),
    ],
)
def test_bad_presets(text, message):
    with pytest.raises(InputError, match=message):
        as_preset(text)


def test_a_large_turned_jpeg_is_decoded_small_with_nearly_the_same_pixels(tmp_path):
    exif, path = Image.Exif(), tmp_path / "large.jpg"
    exif[0x0112] = 6
    Image.fromarray(PIXELS[0]).resize((1600, 1200)).save(path, exif=exif)
    wanted = vision.ImageSession(echo(shape="1,3,64,48"), device="numpy").input
    np.testing.assert_allclose(wanted.read(path).astype(int), wanted.fit(vision.load_image(path)), atol=3)


def test_outputs_must_have_a_row_for_each_image():
    model = parse("g (float[N,3,6,8] x) => (y) { y = ReduceSum<keepdims=0>(x) }")
    with pytest.raises(InputError, match="Use a batch of 1"):
        vision.ImageSession(model, device="numpy").run(PIXELS)
    assert len(vision.ImageSession(model, device="numpy", batch=1).run(PIXELS)) == 2
