"""Real models and a published application, through onnxruntime, on the default device."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw, ImageFont

import models
from onnx_exec import provider

pytestmark = pytest.mark.slow

SIZES = {
    "resnet50": [{}],
    "minilm": [{"length": 16}, {"length": 128}, {"length": 37, "batch": 2}],
    "ppocr_det": [{}, {"size": (160, 256)}],
    "ppocr_rec": [{}, {"size": (48, 200)}],
    "silero": [{}, {"batch": 2}],
}


@pytest.mark.parametrize("name", SIZES)
def test_a_real_model_is_claimed_whole_and_is_right(through_onnxruntime, name):
    try:
        path = models.fetch(name)
    except models.Unavailable as error:
        pytest.skip(str(error))
    session, (group,) = through_onnxruntime(path, device=None)
    oracle = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for sizes in SIZES[name]:
        feeds = models.inputs(name, **sizes)
        for got, want in zip(session.run(None, feeds), oracle.run(None, feeds), strict=True):
            assert models.relative_error(got, want) < 1e-4
    assert group.calls == len(SIZES[name])

    # With this setting, onnxruntime refuses a model of which any node is left to it.
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    onnxruntime.InferenceSession(path, settings, [(provider.NAME, {"device": "numpy"})])


@pytest.mark.usefixtures("through_onnxruntime")
def test_rapidocr_reads_text_with_only_its_providers_changed(monkeypatch):
    rapidocr = pytest.importorskip("rapidocr_onnxruntime")
    lines = ["Kernels", "OpenCL 2048", "Provider"]
    picture = Image.new("RGB", (480, 240), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(picture).text((30, 20 + 70 * row), line, "black", ImageFont.load_default(40))

    def open_session(path, sess_options, providers):
        return onnxruntime.InferenceSession(path, sess_options, [provider.NAME])

    monkeypatch.setattr(rapidocr.utils.infer_engine, "InferenceSession", open_session)
    before = provider.groups()
    reader = rapidocr.RapidOCR()
    found, _ = reader(np.asarray(picture))
    assert [text for _, text, _ in found] == lines
    # The detector, the classifier of direction and the recogniser.
    assert [group.calls for group in provider.groups() if group not in before] == [1, 1, 1]
