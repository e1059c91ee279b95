"""Shape rules that hold for arrays and traced tensors alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_exec.ir.sizes import Size, Sym, Untraceable, ceil_div, hint, maximum, minimum, product, same

Shape = tuple[Size, ...]


def as_size(size: Any) -> Size:
    size = size if isinstance(size, Sym | int) else size.item()
    return size if isinstance(size, Sym) else int(size)


def as_shape(shape: Any) -> Shape:
    """A tuple of sizes from one size, a sequence or a 1-D tensor."""
    shape = shape.tolist() if hasattr(shape, "tolist") else shape
    return tuple(map(as_size, shape if isinstance(shape, list | tuple | range) else [shape]))


def axis_index(axis: Any, rank: int) -> int:
    if not -rank <= int(axis) < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def axis_indices(axes: Any, rank: int) -> tuple[int, ...]:
    """Axes counted from the front; None means all."""
    found = tuple(range(rank)) if axes is None else tuple(axis_index(axis, rank) for axis in as_shape(axes))
    if len(set(found)) != len(found):
        raise ValueError(f"axes {axes} repeat an axis")
    return found


def agree(left: Size, right: Size, what: str) -> Size:
    """The simpler of two sizes that must be equal. With no call to ask, they are taken to be."""
    if not same(left, right) and hint(left - right) is not None and left != right:
        raise ValueError(f"{what} differ: {hint(left)} against {hint(right)}")
    return min(left, right, key=lambda size: len(repr(size)) if isinstance(size, Sym) else 0)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if same(size, 1) or same(size, known):
                continue
            if same(known, 1):
                result[axis] = size
            elif hint(size) is None and hint(known) is None:
                raise Untraceable(f"either of the sizes {size} and {known} may be 1")
            elif 1 in (hint(size), hint(known)):
                result[axis] = known if size == 1 else size if known == 1 else agree(size, known, "sizes")
            else:
                result[axis] = agree(known, size, f"the sizes on axis {axis} of shapes {shapes}")
    return tuple(result)


def reshaped(old: Shape, new: Shape) -> Shape:
    """`new` with its -1 filled in, checked against `old`."""
    unknown = [axis for axis, size in enumerate(new) if same(size, -1)]
    if len(unknown) > 1 or any(isinstance(size, int) and size < -1 for size in new):
        raise ValueError(f"{new} is not a shape")
    if unknown:
        (axis,) = unknown
        rest = product(new[:axis] + new[axis + 1 :])
        if same(rest, 0):
            raise ValueError(f"the -1 in shape {new} is ambiguous")
        new = (*new[:axis], product(old) // rest, *new[axis + 1 :])
    agree(product(old), product(new), f"the element counts of shapes {old} and {new}")
    return new


def slice_range(key: slice, extent: Size) -> tuple[Size, int, Size]:
    """The start, step and count that Python's slicing takes from an axis."""
    step = 1 if key.step is None else int(key.step)
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def place(position: Any, default: Size) -> Size:
        if position is None:
            return default
        position = as_size(position)
        # Exporters spell "to the end" as a huge number, which no size reaches.
        if isinstance(extent, Sym) and isinstance(position, int) and abs(position) >= 2**31 - 1:
            return last if position > 0 else first
        return maximum(position + extent, first) if position < 0 else minimum(position, last)

    start, stop = place(key.start, first if step > 0 else last), place(key.stop, last if step > 0 else first)
    return start, step, maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides over the spatial axes. Pads are (before, after) and may crop."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]

    def __post_init__(self) -> None:
        if not len(self.kernel) == len(self.strides) == len(self.dilations) == len(self.pads):
            raise ValueError(f"kernel, strides, dilations and pads differ in length: {self}")
        if min(self.kernel + self.strides + self.dilations, default=1) < 1:
            raise ValueError(f"kernel, strides and dilations must be positive: {self}")

    @property
    def spans(self) -> tuple[int, ...]:
        """The dilated kernel's size."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True))

    def output(self, spatial: Sequence[Size]) -> Shape:
        if len(spatial) != len(self.kernel):
            raise ValueError(f"a {len(self.kernel)}-D window cannot slide over {len(spatial)} spatial axes")
        axes = zip(spatial, self.spans, self.strides, self.pads, strict=True)
        result = tuple((size + sum(pads) - span) // stride + 1 for size, span, stride, pads in axes)
        if any(hint(size) is not None and size < 0 for size in result):
            raise ValueError(f"the window {self.spans} is larger than the padded input {tuple(spatial)}")
        return result

    def taps(self) -> list[tuple[int, ...]]:
        return list(np.ndindex(*self.kernel))


def conv_shape(x: Shape, w: Shape, window: Window, group: int) -> Shape:
    if len(x) != len(w) or len(x) < 3 or tuple(w[2:]) != window.kernel:
        raise ValueError(f"weights of shape {w} do not fit input {x} and kernel {window.kernel}")
    if group < 1 or w[0] % group:
        raise ValueError(f"{w[0]} output channels do not divide into {group} groups")
    agree(x[1], w[1] * group, "the channels of the input and of the weights")
    return (x[0], w[0], *window.output(x[2:]))
