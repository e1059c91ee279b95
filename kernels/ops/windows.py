"""From the attributes that convolutions and pools share to a `Window`."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_exec.ir import sizes
from onnx_exec.kernels.arrays import Array, Size, Window

Ints = Sequence[int] | None
SAME_MODES = ("SAME_UPPER", "SAME_LOWER")


def per_channel(values: Array, rank: int) -> Array:
    """One value per channel, shaped to broadcast against [N, C, ...] of this rank."""
    return values.reshape(-1, *[1] * (rank - 2))


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along `axis` of a tensor of this rank."""
    return values.reshape([values.size if n == axis else 1 for n in range(rank)])


def split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """The odd element goes at the end for SAME_UPPER, and otherwise at the start."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def stated_window(
    kernel: Sequence[Size],
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Window:
    """The window with defaults filled in, and without the padding that a SAME mode asks for."""
    if auto_pad not in ("", "NOTSET", "VALID", *SAME_MODES):
        raise ValueError(f"auto_pad is {auto_pad!r}, not NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    rank = len(kernel)
    if not pads or auto_pad not in ("", "NOTSET"):
        pads = [0] * (2 * rank)
    if len(pads) != 2 * rank:
        raise ValueError(f"{rank} spatial axes need {2 * rank} pads, not {list(pads)}")
    ones = (1,) * rank
    pairs = tuple(zip(pads[:rank], pads[rank:]))
    return Window(tuple(map(int, kernel)), tuple(strides or ones), tuple(dilations or ones), pairs)


def sliding_window(
    spatial: Sequence[Size], kernel: Sequence[Size], auto_pad: str = "NOTSET", **geometry: Ints
) -> Window:
    """The window that slides over axes of these sizes."""
    window = stated_window(kernel, auto_pad, **geometry)
    if len(spatial) != len(kernel):
        raise ValueError(f"a {len(kernel)}-D window cannot slide over {len(spatial)} spatial axes")
    if auto_pad not in SAME_MODES:
        return window
    totals = [
        sizes.maximum(span - 1 - (size - 1) % stride, 0)
        for size, span, stride in zip(spatial, window.spans, window.strides)
    ]
    return replace(window, pads=tuple(split_padding(total, auto_pad) for total in totals))
