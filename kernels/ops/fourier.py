"""Fourier transforms and the mel filter bank, on the host. A last axis of two holds complex numbers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnx_exec.ir import dtypes
from onnx_exec.ir.shapes import axis_index
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.casts import wide
from onnx_exec.kernels.ops.registry import op


def _numbers(x: Array) -> np.ndarray:
    parts = wide(np.asarray(x))
    if parts.shape[-1] not in (1, 2):
        raise ValueError("the last axis must have size 1 for a real signal, or 2 for a complex one")
    return parts[..., 0] if parts.shape[-1] == 1 else parts[..., 0] + 1j * parts[..., 1]


def _parts(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.stack([numbers.real, numbers.imag] if np.iscomplexobj(numbers) else [numbers], -1).astype(dtype)


def _spectrum(signal: np.ndarray, length: int, axis: int, onesided: int) -> np.ndarray:
    if onesided and not np.iscomplexobj(signal):
        return np.fft.rfft(signal, length, axis)
    spectrum = np.fft.fft(signal, length, axis)
    return spectrum.take(range(length // 2 + 1), axis) if onesided else spectrum


@op("DFT", 20)
def dft(x: Array, length: Array = None, axis: Array = None, *, inverse: int = 0, onesided: int = 0) -> Array:
    signal, along = _numbers(x), axis_index(-2 if axis is None else axis.item(), x.ndim)
    if along == signal.ndim:
        raise ValueError("the last axis holds the real and imaginary parts, and cannot be transformed")
    points = None if length is None else length.item()
    if inverse:
        return _parts((np.fft.irfft if onesided else np.fft.ifft)(signal, points, along), x.dtype)
    return _parts(_spectrum(signal, x.shape[along] if points is None else points, along, onesided), x.dtype)


@op("DFT", 17)
def dft_with_axis_attribute(x: Array, length: Array = None, *, axis: int = 1, **attributes: int) -> Array:
    return dft(x, length, np.asarray(axis), **attributes)


@op("STFT", 17)
def stft(x: Array, step: Array, window: Array = None, length: Array = None, *, onesided: int = 1) -> Array:
    signal = _numbers(x[..., None] if x.ndim == 2 else x)
    if window is None:
        window = np.ones(signal.shape[1] if length is None else length.item())
    if length is not None and length.item() != len(window):
        raise ValueError(f"the window has {len(window)} points, but frame_length is {length.item()}")
    if step.item() < 1:
        raise ValueError(f"frame_step must be positive, not {step.item()}")
    frames = sliding_window_view(signal, len(window), 1)[:, :: step.item()]
    return _parts(_spectrum(frames * np.asarray(window, np.float64), len(window), 2, onesided), x.dtype)


@op("MelWeightMatrix", 17)
def mel_weight_matrix(
    bands: Array,
    length: Array,
    sample_rate: Array,
    lowest: Array,
    highest: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    """Triangles whose corners are rounded down to whole bins."""
    low, high = (2595 * np.log10(1 + float(edge.item()) / 700) for edge in (lowest, highest))
    hertz = 700 * (10 ** (np.linspace(low, high, bands.item() + 2, endpoint=False) / 2595) - 1)
    corners = (length.item() + 1) * hertz // sample_rate.item()
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length.item() // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = np.where(bins == peak, 1, np.maximum(slopes, 0))
    return weights.astype(dtypes.from_onnx(output_datatype))
