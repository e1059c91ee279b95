"""The real ONNX models against onnxruntime, on real inputs. TFLite ones are tested with their importer."""

import functools
import re

import numpy as np
import onnxruntime
import pytest

import models
import onnx_exec
from models.catalog import MODELS
from onnx_exec.accuracy import TOLERANCES, relative_error

pytestmark = pytest.mark.slow

NAMES = [name for name, model in MODELS.items() if model.suffix == ".onnx"]
CLASSIFIERS = [name for name in NAMES if re.match("resnet|mobilenet|efficientnet", name)]
# Their lengths and branches depend on the data, so some of their steps run on the host.
SPEECH = ("piper", "silero")
ALREADY_NARROW = ("resnet50_half", "minilm_int8")
# Small differences grow in a waveform, and under dynamic quantisation.
OWN_TOLERANCES = {"piper": 1e-2, "minilm_int8": 6e-2, "resnet50_half": TOLERANCES["fp16"]}


def fetched(function, name, **sizes):
    try:
        return function(name, **sizes)
    except models.Unavailable as error:
        pytest.skip(str(error))


@functools.lru_cache(maxsize=1)
def oracle(name):
    return onnxruntime.InferenceSession(fetched(models.fetch, name))


def open_session(name, device, precision=None):
    return onnx_exec.InferenceSession(fetched(models.fetch, name), device, precision)


def assert_within_tolerance(name, session, **sizes):
    feeds = fetched(models.inputs, name, **sizes)
    tolerance = OWN_TOLERANCES.get(name, TOLERANCES[session.options.precision])
    for got, want in zip(session.run(None, feeds), oracle(name).run(None, feeds), strict=True):
        assert got.dtype == want.dtype
        if name.startswith("distilgpt2"):
            # The logits' large offset would hide any error.
            got, want = (x - x.mean(-1, keepdims=True) for x in (got, want))
        assert relative_error(got, want) <= tolerance
        if want.shape[-1] >= 1000 and name not in SPEECH:
            second, first = np.moveaxis(np.sort(want)[..., -2:], -1, 0)
            clear = first - second > 0.5 * want.std(-1)
            np.testing.assert_array_equal(got.argmax(-1)[clear], want.argmax(-1)[clear])
    if session.device.kind != "numpy" and name not in SPEECH:
        assert [step for step in session.profile(feeds) if step.engine != "opencl"] == []


def test_dynamic_quantisation(device):
    """One activation that rounds the other way can move a long text's result by 0.1.

    onnxruntime differs from itself by as much when a weight moves by one unit in the last place. So
    only a sentence is held to the tolerance, and a long text to onnxruntime's distance from fp32.
    """
    session = open_session("minilm_int8", device)
    assert_within_tolerance("minilm_int8", session, length=12)
    feeds = fetched(models.inputs, "minilm_int8", length=128)
    ours, theirs, exact = (x.run(None, feeds)[0] for x in (session, oracle("minilm_int8"), oracle("minilm")))
    assert relative_error(ours, exact) <= 1.1 * relative_error(theirs, exact)


@pytest.mark.parametrize("name", NAMES)
def test_model(name, device, request):
    if name == "minilm_int8":
        request.applymarker(pytest.mark.xfail(reason="0.10 from onnxruntime at 128 tokens", strict=False))
    session = open_session(name, device)
    assert_within_tolerance(name, session)
    full_bytes = session.device_bytes
    if name in CLASSIFIERS:
        assert_within_tolerance(name, session, batch=2)
    if name not in (*SPEECH, *ALREADY_NARROW):
        session = open_session(name, device, "fp16")
        assert_within_tolerance(name, session)
        assert name not in CLASSIFIERS or session.device_bytes <= 0.6 * full_bytes


@pytest.mark.parametrize(
    ("name", "keyword", "seen", "new"),
    [
        ("minilm", "length", [128, 40, 77], [5, 6, 12, 64, 129, 256]),
        ("piper", "length", [50, 20, 35], [12, 41, 80]),
        ("ppocr_det", "size", [(320, 480), (256, 352), (416, 320)], [(192, 640), (288, 288), (512, 224)]),
        ("ppocr_rec", "size", [(48, 320), (48, 200), (48, 411)], [(48, 97), (48, 256), (48, 640)]),
    ],
)
def test_new_sizes_stop_compiling(name, keyword, seen, new, opencl, plans):
    session = open_session(name, opencl)
    for size in seen:
        session.run(None, fetched(models.inputs, name, **{keyword: size}))
    plans.clear()
    for size in new:
        assert_within_tolerance(name, session, **{keyword: size})
    assert len(plans) == 0
