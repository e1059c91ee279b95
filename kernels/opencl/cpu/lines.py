"""Vectors along a line of pixels, for images with too few channels to fill one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from onnx_exec.ir.indexing import Axis, position
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Expr, Load
from onnx_exec.kernels.opencl.printer import Printer

# Channels that fill no vector worth having.
FEW_CHANNELS = 8


def has_few(channel: Axis) -> bool:
    return isinstance(channel.extent, int) and 0 < channel.extent < FEW_CHANNELS


class Line:
    """One axis over the pixels `x`, and over each pixel's channels too if those are `interleaved`."""

    def __init__(self, x: Axis, interleaved: Axis | None, width: int) -> None:
        self.interleaved = interleaved
        self.channels = int(interleaved.extent) if interleaved else 1
        self.axis = Axis("at", x.extent * self.channels)
        # After this many elements, a vector starts with the first channel again.
        self.period = math.lcm(self.channels, width)
        # The place within that period.
        self._phase = Axis("phase", self.period)
        self._values: dict[Symbol, Size] = {x: self.axis.size // self.channels}
        if interleaved:
            self._values[interleaved] = self.axis.size % self.channels

    def along(self, x: Expr, replacements: dict[Expr, Expr] | None = None) -> Expr:
        """The expression in terms of this axis."""
        return expr.rewriter(self._values, replacements)(x)

    def weights(self, weight: Expr, taps: Sequence[Axis]) -> Expr:
        """Like `along`, but constants that vary with the channel are repeated to fill whole vectors."""
        view = expr.constant_view(weight, [*taps, self.interleaved]) if self.interleaved else None
        if view is None:
            return self.along(weight)
        if (view == view[..., :1]).all():
            return Load(Buffer.constant(view[..., 0]), position(taps))
        repeated = np.tile(view, self.period // self.channels)
        return Load(Buffer.constant(repeated), position(taps) * self.period + self._phase.size)

    @contextmanager
    def vector(self, code: Printer, start: Size, offset: int, width: int) -> Iterator[None]:
        """Bind the lanes `offset` elements after `start`, which is a pixel's first channel."""
        with (
            code.vector(self.axis, start + offset, width),
            code.vector(self._phase, offset % self.period, width),
        ):
            yield
