"""A scale and a shift per channel, BatchNorm among them, fold into the weights before them."""

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.ir.families import GEMM_OF_ANY_RANK
from onnx_exec.ir.graph import Node, Value
from onnx_exec.passes.constants import SPARE_BYTES
from onnx_exec.passes.rewriting import Editor, Replacement, constant, operand, required, rule, split_constant


def _layer(x: Value, editor: Editor) -> tuple[Node, np.ndarray, int] | None:
    """The layer with constant weights that only `x` comes from, those weights, and its channel count."""
    layer = editor.private(x, "Conv", "ConvTranspose", "Gemm")
    weights = constant(layer, 1)
    if layer is None or weights is None or weights.ndim < 2 or not dtypes.is_float(weights.dtype):
        return None
    if operand(layer, 2) and constant(layer, 2) is None:
        return None
    if layer.op == "Gemm":
        is_matrix = layer.opset < GEMM_OF_ANY_RANK or len(required(layer).shape or ()) == 2
        channels = weights.shape[0 if layer.attrs.get("transB") else 1]
        return (layer, weights, channels) if is_matrix and layer.opset >= 7 else None
    group, bias = layer.attrs.get("group", 1), constant(layer, 2)
    channels = weights.shape[0] if layer.op == "Conv" else weights.shape[1] * group
    well_formed = group > 0 and weights.shape[0] % group == 0 and (bias is None or bias.shape == (channels,))
    return (layer, weights, channels) if well_formed and weights.size else None


def _scaled_weights(layer: Node, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
    scale = scale.astype(dtypes.widened(weights.dtype))
    if layer.op == "ConvTranspose":
        group = layer.attrs.get("group", 1)
        grouped = weights.reshape(group, weights.shape[0] // group, weights.shape[1], -1)
        return (grouped * scale.reshape(group, 1, -1, 1)).reshape(weights.shape)
    if layer.op == "Gemm" and not layer.attrs.get("transB"):
        return weights * scale
    return weights * scale.reshape(-1, *[1] * (weights.ndim - 1))


def _fold(
    layer: Node, weights: np.ndarray, scale: np.ndarray, shift: np.ndarray, editor: Editor
) -> Replacement:
    dtype, kernel, old_bias = weights.dtype, required(layer, 1), constant(layer, 2)
    bias = shift
    if old_bias is not None:
        bias = shift + old_bias.astype(np.float64) * layer.attrs.get("beta", 1) * scale
    if not (np.isfinite(scale.astype(dtypes.widened(dtype))).all() and np.isfinite(bias.astype(dtype)).all()):
        return None
    if (scale != 1).any():
        if editor.uses[kernel] > 1 and weights.nbytes > SPARE_BYTES:
            return None
        if not editor.allowance.take(weights.nbytes):
            return None
        scaled = _scaled_weights(layer, weights, scale)
        if dtype.itemsize < 4 and not dtypes.fits(scaled, dtype):
            return None
        kernel = Value.constant(scaled.astype(dtype, copy=False), kernel.name)
    bias_name = required(layer, 2).name if old_bias is not None else f"{kernel.name}_bias"
    new_bias = Value.constant(bias.astype(dtype), bias_name)
    return editor.copy(layer, layer.inputs[0], kernel, new_bias, beta=None)


@rule("BatchNormalization")
def fold_batch_norm(node: Node, editor: Editor) -> Replacement:
    training = node.attrs.get("training_mode") or (node.opset < 7 and not node.attrs.get("is_test"))
    if training or len(node.writes()) > 1 or not (found := _layer(required(node), editor)):
        return None
    layer, weights, channels = found
    statistics = [constant(node, position) for position in range(1, 5)]
    known = [
        array.astype(np.float64) for array in statistics if array is not None and array.shape == (channels,)
    ]
    if len(known) < 4:
        return None
    gamma, beta, mean, variance = known
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return _fold(layer, weights, scale, beta - mean * scale, editor)


@rule("Add", "Sub", "Mul", "Div")
def fold_scale_or_shift(node: Node, editor: Editor) -> Replacement:
    if not (parts := split_constant(node)) or not (found := _layer(parts.variable, editor)):
        return None
    (layer, weights, channels), numbers = found, parts.numbers
    shape = (1,) * (weights.ndim - numbers.ndim) + numbers.shape
    if len(shape) > weights.ndim or shape[1] != numbers.size or numbers.size not in (1, channels):
        return None
    numbers = np.broadcast_to(numbers.reshape(-1).astype(np.float64), channels)
    with np.errstate(all="ignore"):
        if node.op in ("Add", "Sub"):
            return _fold(layer, weights, np.ones(channels), numbers if node.op == "Add" else -numbers, editor)
        return _fold(layer, weights, numbers if node.op == "Mul" else 1 / numbers, np.zeros(channels), editor)


RULES = (fold_batch_norm, fold_scale_or_shift)
