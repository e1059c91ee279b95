"""The memory that kernels read and write."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from onnx_exec.ir.sizes import Size


@dataclass(frozen=True, eq=False)
class Contents:
    """How to fill a constant buffer. Equal `packing` of the same `source` is uploaded only once."""

    source: np.ndarray
    packing: Hashable = None
    # Writes the flat buffer from the source. By default that is a row-major copy.
    pack: Callable[[np.ndarray, np.ndarray], None] | None = None


@dataclass(eq=False)
class Buffer:
    """`size` elements of `dtype`. The compiler decides where they live; weights have `contents`."""

    dtype: np.dtype
    size: Size
    contents: Contents | None = None
    # Whether its type is our choice and not the model's, so that a store may flush denormals to zero.
    inexact: bool = False

    @staticmethod
    def constant(array: np.ndarray, dtype: np.dtype | None = None) -> Buffer:
        return Buffer(dtype or array.dtype, array.size, Contents(array))

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize
