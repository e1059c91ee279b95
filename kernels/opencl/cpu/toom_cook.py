"""How one axis of a convolution is computed with fewer multiplications, by Toom-Cook interpolation.

A patch of `outputs` + `taps` - 1 inputs and a kernel of `taps` are both evaluated at that many points,
multiplied there, and interpolated to `outputs` results. A longer or strided kernel is cut into parts
of `taps`, each with a patch of its own, whose products are summed like those of further channels.
"""

import functools
from dataclasses import dataclass

import numpy as np

from onnx_exec.ir.sizes import Size, ceil_div

# The points are zero, plus and minus each of these, and infinity. With 1 and 2 for six points, the
# rounding error would be twice as large.
PAIRS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


@dataclass(frozen=True)
class Scheme:
    kernel: int
    stride: int
    dilation: int
    # With one point and one tap, the axis is computed directly.
    points: int = 1
    taps: int = 1

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def gap(self) -> int:
        """The distance between a patch's outputs. So many patches are interleaved."""
        return self.dilation if self.points > 1 else 1

    @property
    def parts(self) -> int:
        return sum(self.first_tap(part) < self.kernel for part in range(self.kernel))

    @property
    def error(self) -> int:
        """Roughly the logarithm of how much it magnifies rounding errors."""
        return len(PAIRS.get(self.points, ()))

    def first_tap(self, part: Size) -> Size:
        """A part's other taps follow at the stride."""
        return part % self.stride + part // self.stride * self.stride * self.taps

    def patches(self, extent: Size) -> Size:
        return ceil_div(extent, self.outputs * self.gap) * self.gap

    def first_output(self, patch: Size) -> Size:
        return patch // self.gap * self.gap * self.outputs + patch % self.gap

    def source(self, first_output: Size, part: Size, n: Size) -> Size:
        """Where a patch's input `n` lies in the padded image."""
        return first_output * self.stride + (n * self.stride + self.first_tap(part)) * self.dilation

    @property
    def for_inputs(self) -> np.ndarray:
        return _interpolation(self.points)[0]

    @property
    def for_sums(self) -> np.ndarray:
        return _powers(self.points, self.outputs).T

    @property
    def for_weights(self) -> np.ndarray:
        """The share of each of the kernel's taps in each point and part: [point, part, tap]."""
        values = _powers(self.points, self.taps) * _interpolation(self.points)[1]
        shares = np.zeros((self.points, self.parts, self.kernel))
        for part in range(self.parts):
            taken = shares[:, part, self.first_tap(part) :: self.stride][:, : self.taps]
            taken[...] = values[:, : taken.shape[1]]
        return shares


@functools.cache
def schemes(kernel: int, stride: int, dilation: int) -> list[Scheme]:
    """The direct way, and for each number of points the best that needs fewer multiplications."""

    def multiplications(scheme: Scheme) -> float:
        return scheme.points * scheme.parts / scheme.outputs

    best = (
        min((Scheme(kernel, stride, dilation, points, n) for n in range(2, points)), key=multiplications)
        for points in PAIRS
    )
    return [
        Scheme(kernel, stride, dilation),
        *(scheme for scheme in best if multiplications(scheme) < kernel),
    ]


def _powers(points: int, count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points."""
    finite = [0.0, *(sign * point for point in PAIRS.get(points, ()) for sign in (1, -1))]
    return np.vstack([np.vander(finite, count, increasing=True), np.eye(count)[-1]])[-points:]


@functools.cache
def _interpolation(points: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrix for the inputs, and the scales of its rows, which the weights take over."""
    matrix = np.linalg.inv(_powers(points, points)).T.round(12)
    # With a last coefficient of one in each row, the inputs need fewer multiplications.
    scales = np.array([row[np.flatnonzero(row)[-1]] for row in matrix])[:, None]
    return (matrix / scales).round(9), scales
