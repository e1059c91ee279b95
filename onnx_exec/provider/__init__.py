"""onnx_exec as an execution provider of onnxruntime."""

from __future__ import annotations

import sys
import tempfile
from types import ModuleType
from typing import TYPE_CHECKING

from onnx_exec.errors import Error
from onnx_exec.provider.library import absolute_symbols
from onnx_exec.runtime.locks import Lock

if TYPE_CHECKING:
    from onnx_exec.provider.group import Group
    from onnx_exec.provider.plugin import Factory

__all__ = ["NAME", "groups", "register"]

NAME = "OnnxExecExecutionProvider"
# Releases from 1.24 have the interface too, but fail our tests or crash in them.
_OLDEST_ONNXRUNTIME = (1, 27)

_registering = Lock()
_factory: Factory | None = None


def register() -> None:
    """Let onnxruntime take `providers=["OnnxExecExecutionProvider"]`. Calling this again does nothing."""
    global _factory
    onnxruntime = _suitable_onnxruntime()
    from onnx_exec.provider.plugin import Factory

    with _registering:
        if _factory is None:
            factory = Factory(NAME)
            with tempfile.NamedTemporaryFile(prefix="onnx_exec_provider_", suffix=".so") as library:
                library.write(absolute_symbols(factory.exports()))
                library.flush()
                onnxruntime.register_execution_provider_library(NAME, library.name)
            _factory = factory


def groups() -> list[Group]:
    """What our engine has claimed from the onnxruntime sessions now alive, oldest first."""
    return _factory.groups() if _factory else []


def _suitable_onnxruntime() -> ModuleType:
    if sys.platform != "linux" or sys.maxsize < 2**32 or sys.byteorder != "little":
        raise Error(
            "The onnxruntime provider works only on 64-bit little-endian Linux. "
            "Use onnx_exec.InferenceSession, which takes the same calls as onnxruntime's."
        )
    oldest = ".".join(map(str, _OLDEST_ONNXRUNTIME))
    mend = f"Run: pip install --upgrade 'onnxruntime>={oldest}'"
    try:
        import onnxruntime
    except ImportError as error:
        raise Error(f"The provider needs onnxruntime, which is not installed. {mend}") from error
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST_ONNXRUNTIME:
        raise Error(f"The provider needs onnxruntime {oldest}, and this is {onnxruntime.__version__}. {mend}")
    return onnxruntime
