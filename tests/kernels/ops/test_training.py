import numpy as np
import pytest
from graphs import assert_same, normal, parse
from onnx import helper

import onnx_exec
from onnx_exec.errors import ModelError, UnsupportedError


def gradient_model(activation, names='xs = ["w", "b"], zs = ["x"]'):
    model = parse(f"""g (float[2, 3] x, float[3] w, float b) => (float[3] dw, float db) {{
        product = Mul(x, w)
        sum = Add(product, b)
        y = {activation}(sum)
        dw, db = ai.onnx.preview.training.Gradient<{names}, y = "y">(w, b, x)
    }}""")
    model.opset_import.append(helper.make_opsetid("ai.onnx.preview.training", 1))
    return model


FEEDS = {"x": normal(2, 3), "w": normal(3), "b": normal()}


def test_gradient_sums_over_broadcast_axes(device):
    x, w, b = FEEDS.values()
    slope = 1 - np.tanh(x * w + b) ** 2
    got = onnx_exec.InferenceSession(gradient_model("Tanh"), device).run(None, FEEDS)
    assert_same(got, [(slope * x).sum(0), slope.sum()])


def test_gradient_names_the_operator_that_it_cannot_differentiate():
    with pytest.raises(UnsupportedError, match="cannot pass through Erf"):
        onnx_exec.InferenceSession(gradient_model("Erf"), "numpy").run(None, FEEDS)


def test_gradient_needs_all_its_sources_listed():
    with pytest.raises(ModelError, match=r"also depends on \['x'\]"):
        onnx_exec.InferenceSession(gradient_model("Tanh", 'xs = ["w", "b"]'), "numpy")
