import sys

import onnxruntime
import pytest

from onnx_exec import provider


@pytest.fixture
def through_onnxruntime():
    """Opens an onnxruntime session on our provider, and returns it with the groups that we claimed."""
    if sys.platform != "linux":
        pytest.skip("The provider works only on Linux")
    provider.register()

    def open_session(model, **options):
        before = provider.groups()
        source = model.SerializeToString() if hasattr(model, "graph") else model
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        providers = [(provider.NAME, {"device": "numpy", **options})]
        session = onnxruntime.InferenceSession(source, settings, providers)
        return session, [group for group in provider.groups() if group not in before]

    return open_session
