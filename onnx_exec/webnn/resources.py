"""What a context owns: built graphs, and tensors on its device."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from onnx_exec.casting import cast_safely
from onnx_exec.converters.onnx_export import export_model
from onnx_exec.converters.save import save_model
from onnx_exec.errors import InputError
from onnx_exec.ir.graph import Model, Value
from onnx_exec.session import InferenceSession

if TYPE_CHECKING:
    from onnx_exec.webnn.context import MLContext


def conform(name: str, data: Any, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """`data`, which has this shape or is flat, as an array of it. A cast that loses values is refused."""
    array = np.asarray(data)
    if array.shape != tuple(shape) and (array.ndim > 1 or array.size != math.prod(shape)):
        raise ValueError(
            f"{name} has shape {list(array.shape)}, but must have shape {list(shape)} or be flat"
        )
    try:
        return cast_safely(array, dtype).reshape(shape)
    except ValueError as error:
        raise ValueError(f"{name} holds {array.dtype}, but must hold {dtype}: {error}") from error


class _Resource:
    def __init__(self, context: MLContext, handle: Any) -> None:
        self.context, self._handle = context, handle
        context.resources.add(self)

    def destroy(self) -> None:
        """Free the memory now. Any later use is an error."""
        self._handle = None

    def handle(self, context: MLContext) -> Any:
        """The runtime's own object, for the context that owns it."""
        context.check_alive()
        if context is not self.context:
            raise ValueError(f"the {type(self).__name__} belongs to another context")
        if self._handle is None:
            raise ValueError(f"the {type(self).__name__} has been destroyed")
        return self._handle


class MLGraph(_Resource):
    """A built graph. `inputs` and `outputs` give each name's data type and shape."""

    def __init__(self, context: MLContext, make_model: Callable[[], Model]) -> None:
        # A session rewrites the model that it is given, so saving makes a new one.
        model = make_model()
        self.inputs, self.outputs = _descriptors(model.graph.inputs), _descriptors(model.outputs)
        self._make_model: Callable[[], Model] | None = make_model
        super().__init__(context, InferenceSession(model, context.device, **context.session_options))

    @property
    def session(self) -> InferenceSession:
        """The session that runs the graph, for its profile."""
        self._check_alive()
        return self._handle

    def to_onnx(self) -> onnx.ModelProto:
        return export_model(self._check_alive()())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as a standard ONNX file."""
        save_model(self._check_alive()(), path)

    def destroy(self) -> None:
        self._make_model = None
        super().destroy()

    def _check_alive(self) -> Callable[[], Model]:
        if self._make_model is None:
            raise InputError("The MLGraph has been destroyed. Build it again.")
        return self._make_model


def _descriptors(values: list[Value]) -> dict[str, tuple[str, list[Any]]]:
    return {value.name: (str(value.dtype), list(value.shape or ())) for value in values}


class MLTensor(_Resource):
    """A tensor on the context's device. A constant one stays on the host until a graph is built with it."""

    def __init__(
        self, context: MLContext, data: np.ndarray, readable: bool, writable: bool, constant: bool = False
    ) -> None:
        self.data_type, self.shape = data.dtype.name, list(data.shape)
        self.readable, self.writable, self.constant = readable, writable, constant
        super().__init__(context, data.copy() if constant else context.device.tensor(data))

    def constant_data(self, context: MLContext) -> np.ndarray:
        if not self.constant:
            raise ValueError("the tensor is not constant. Make it with create_constant_tensor()")
        return self.handle(context)

    def take_over(self, result: Any) -> None:
        """Become a device tensor that a session returned, which spares a copy."""
        self.destroy()
        self._handle = result

    def destroy(self) -> None:
        if self._handle is not None and not self.constant:
            self._handle.release()
        super().destroy()

    def __repr__(self) -> str:
        return f"<MLTensor {self.data_type}{self.shape}>"
