"""A graph builder that knows each value's shape and type, by tracing the operator that makes it."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnx_exec.converters.builder import Builder
from onnx_exec.errors import ModelError
from onnx_exec.interpreter.walk import Interpreter
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Node, Value
from onnx_exec.ir.sizes import Untraceable
from onnx_exec.ir.tensor import Tensor
from onnx_exec.webnn import checks


class TracingBuilder(Builder):
    def append(self, node: Node) -> None:
        try:
            results = _evaluate(node, lambda x: Tensor("input", [], x.dtype, x.shape))
        except Untraceable:
            # No shape here depends on the elements, so any will do.
            results = _evaluate(node, lambda x: np.zeros(x.shape, x.dtype))
        for value, result in zip(node.writes(), results, strict=True):
            value.dtype, value.shape = result.dtype, tuple(int(size) for size in result.shape)
        super().append(node)

    def widened(self, x: Value) -> Value:
        """float16 as float32, for arithmetic of several steps that should round only once."""
        return self.cast(x, dtypes.widened(checks.dtype(x)))


def _evaluate(node: Node, stand_in: Any) -> list[Any]:
    env = {}
    inputs: list[Value | None] = []
    for x in node.inputs:
        # Data is traced even when it is constant, so that building computes nothing. Parameters are read.
        if x is not None and not (inputs and _is_parameter(x)):
            x = replace(x, const=None)
            env[x] = stand_in(x)
        inputs.append(x)
    try:
        Interpreter().evaluate(replace(node, inputs=inputs), env)
    except ModelError as error:
        # The caller wrote a WebNN operator, and has no use for the name of an ONNX node.
        raise ValueError(error.__cause__ or error) from error
    return [env[value] for value in node.writes()]


def _is_parameter(x: Value) -> bool:
    """Whether this can be a shape, axes or bounds."""
    return x.const is not None and x.const.dtype == dtypes.INT64 and x.const.ndim <= 1
