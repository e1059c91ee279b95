"""The table of translations, and the view of one TFLite operator that a translation works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tflite
from onnx_exec.converters.builder import Builder
from onnx_exec.converters.tflite.reader import Quantization, Tensor, vector
from onnx_exec.errors import UnsupportedError
from onnx_exec.ir.graph import Value

Translate = Callable[[Builder, "Operation"], Value | list[Value]]
_Activation = tflite.ActivationFunctionType
_CLIPS = {_Activation.RELU6: (0, 6), _Activation.RELU_N1_TO_1: (-1, 1)}
_PLAIN = {_Activation.RELU: "Relu", _Activation.TANH: "Tanh"}


@dataclass(frozen=True)
class Translation:
    function: Translate
    moves: bool
    activates: bool


TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str, moves: bool = False, activates: bool = False) -> Callable[[Translate], Translate]:
    """Register the translation of these operators.

    It reads and returns real values, and quantisation is put round it. With `moves`, it only moves
    elements, so it works on them as they are stored. With `activates`, the fused activation follows it.
    """

    def register(function: Translate) -> Translate:
        TRANSLATIONS.update(dict.fromkeys(names, Translation(function, moves, activates)))
        return function

    return register


@dataclass
class Operation:
    build: Builder
    name: str
    options: Any
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    # The value of a tensor, as it is stored.
    lookup: Callable[[Tensor], Value]
    # Translates another subgraph in place, from its index and inputs to its outputs.
    call: Callable[[int, list[Value]], list[Value]]
    # The imaginary part of each complex tensor. `lookup` gives the real part.
    imaginary: dict[Tensor, Value]

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def tensor(self, index: int) -> Tensor:
        tensor = self.inputs[index] if self.has(index) else None
        if tensor is None:
            raise ValueError(f"it lacks input {index}")
        return tensor

    def rank(self, index: int) -> int:
        return len(self.tensor(index).shape)

    def stored(self, index: int) -> Value:
        return self.lookup(self.tensor(index))

    def all_stored(self) -> list[Value]:
        return [self.stored(index) for index in range(len(self.inputs))]

    def real(self, index: int, perm: Sequence[int] = ()) -> Value:
        """An input, dequantised if need be. Weights are transposed by `perm` while still quantised."""
        x = self.build.transpose(self.stored(index), perm)
        return dequantize(self.build, x, self.tensor(index), perm)

    def all_real(self) -> list[Value]:
        return [self.real(index) for index in range(len(self.inputs))]

    def optional(self, index: int) -> Value | None:
        return self.real(index) if self.has(index) else None

    def indices(self, index: int) -> Value:
        return self.build.cast(self.stored(index), np.int64)

    def sizes(self, index: int) -> Value:
        """An integer input as the 1-D int64 that ONNX takes shapes and axes in."""
        x = self.indices(index)
        return x if self.rank(index) == 1 else self.build.reshape(x, [-1])

    def constant(self, index: int) -> list[int]:
        """The elements of an input that decides which nodes are built."""
        const = self.stored(index).const
        if const is None:
            raise self.unsupported(f"an input {index} that is computed at run time")
        return const.ravel().tolist()

    def scalar(self, number: float) -> np.ndarray:
        """A number in the type of the first input's real values."""
        return np.array(number, real_dtype(self.tensor(0)))

    def option(self, name: str, default: Any = 0) -> Any:
        """A builtin option, as the schema's accessor spells it. Files may leave the whole table out."""
        if not hasattr(self.options, name):
            return default
        if hasattr(self.options, name + "AsNumpy"):
            return vector(self.options, name).tolist()
        return getattr(self.options, name)()

    def activate(self, x: Value) -> Value:
        kind, dtype = self.option("FusedActivationFunction"), real_dtype(self.outputs[0])
        if kind in _CLIPS:
            return self.build("Clip", x, *np.array(_CLIPS[kind], dtype))
        if kind in _PLAIN:
            return self.build(_PLAIN[kind], x)
        if kind != _Activation.NONE:
            raise self.unsupported(f"fused activation number {kind}")
        return x

    def unsupported(self, feature: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} with {feature}")


def real_dtype(tensor: Tensor) -> np.dtype:
    return np.dtype(np.float32) if tensor.quantization else tensor.dtype


def _axis(quantization: Quantization, perm: Sequence[int] = ()) -> int | None:
    if quantization.scale.ndim == 0:
        return None
    return perm.index(quantization.axis) if perm else quantization.axis


def dequantize(build: Builder, x: Value, tensor: Tensor, perm: Sequence[int] = ()) -> Value:
    """The real values of `x`, which holds `tensor` transposed by `perm`."""
    quantization = tensor.quantization
    if quantization is None:
        return x
    if tensor.dtype == np.int64:
        # The bias beside 16-bit activations, in a type that DequantizeLinear does not take.
        return build("Mul", build.cast(x, np.float32), quantization.scale)
    axis = _axis(quantization, perm)
    return build("DequantizeLinear", x, quantization.scale, quantization.zero_point, axis=axis)


def quantize(build: Builder, x: Value, tensor: Tensor) -> Value:
    quantization = tensor.quantization
    if quantization is None:
        return x
    if tensor.dtype.itemsize > 2:
        steps = build("Round", build("Div", x, quantization.scale))
        return build("Add", build.cast(steps, tensor.dtype), quantization.zero_point)
    return build("QuantizeLinear", x, quantization.scale, quantization.zero_point, axis=_axis(quantization))
