"""Readable test graphs, and their comparison with onnxruntime."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import onnx_exec


def parse(text, opset=18, **weights):
    """A model from ONNX's text format, with keyword arrays as its initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()
    )
    return model


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def reference_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def reference(model, feeds):
    return reference_session(model).run(None, feeds)


def assert_same(got, want, rtol=1e-4, atol=1e-5):
    for actual, expected in zip(got, want, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(model, feeds, device, want=None, rtol=1e-4, atol=1e-5, on_host=(), **options):
    """Compare with `want` or onnxruntime, and assert that OpenCL ran all but the `on_host` operators."""
    session = onnx_exec.InferenceSession(model, device, small_work_on_host=False, **options)
    assert_same(session.run(None, feeds), reference(model, feeds) if want is None else want, rtol, atol)
    if device.kind != "numpy":
        steps = session.profile(feeds)
        assert {name for step in steps if step.engine != "opencl" for name in step.operators} == set(on_host)
    return session
