"""Layers that slide a window or resample."""

import math

import numpy as np

from random_graphs.builder import fixed, need, number
from random_graphs.draws import (
    ONE,
    changing,
    layer,
    operand,
    size,
    window,
)
from random_graphs.elementwise import unary


@layer(9)
def conv(b, x):
    attributes, channels = window(b, x), number(x.shape[1])
    need(channels)
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    group = b.random.choice([1, 1, channels, b.random.choice(divisors)])
    filters = group * (size(b, 65) if group == 1 else b.random.choice([1, 1, 2, 5]))
    shape = [filters, channels // group, *attributes["kernel_shape"]]
    w = operand(b, [*map(fixed, shape)], math.prod(shape[1:]))
    return b.node("Conv", x, w, b.weight(filters) if b.chance(0.6) else None, group=group, **attributes)


def image(b, x, channels=(3, 8, 16, 24), side=17):
    """`x` if it is one, and otherwise a new one."""
    if x.rank == 4:
        return x
    return b.input([changing(b, 2), fixed(b.random.choice(channels)), changing(b, side), changing(b, side)])


@layer(2)
def bottleneck(b, x):
    """A convolution that widens, and a depthwise one or a pool after it."""
    x = image(b, x)
    channels, wide, side = (
        number(x.shape[1]),
        b.random.choice([16, 32, 33, 40, 72]),
        b.random.choice([1, 1, 3]),
    )
    w = b.weight(wide, channels, side, side, terms=channels * side**2)
    x = unary(b, b.node("Conv", x, w, b.weight(wide), pads=[side // 2] * 4))
    if b.chance(0.3):
        return pool(b, x)
    attributes = window(b, x)
    return b.node(
        "Conv", x, b.weight(wide, 1, *attributes["kernel_shape"], terms=9), group=wide, **attributes
    )


@layer(1)
def wide_depthwise(b, x):
    """With enough taps that a CPU copies bands of the image."""
    x, kernel = image(b, x, channels=(16, 33, 40)), b.random.choices([4, 5, 7], k=2)
    channels = number(x.shape[1])
    w = b.weight(channels, 1, *kernel, terms=math.prod(kernel))
    return b.node("Conv", x, w, group=channels, pads=[k // 2 for k in kernel * 2])


@layer(2)
def three_by_three(b, x):
    """With enough channels for Winograd's transforms to pay."""
    x = image(b, x, channels=(33, 64), side=b.random.choice([5, 17]))
    for filters in b.random.choices([24, 33, 48, 65], k=2):
        channels, pads = (
            number(x.shape[1]),
            b.random.choice([[1] * 4, [1] * 4, b.random.choices([0, 1, 2], k=4)]),
        )
        need(all(min(size) + pads[n] + pads[n + 2] > 2 for n, size in enumerate(x.shape[2:])))
        x = b.node("Conv", x, b.weight(filters, channels, 3, 3, terms=9 * channels), pads=pads)
    return x


@layer(2)
def deep_conv(b, _):
    """Any window and grouping, with enough channels for Winograd's transforms to pay."""
    group, sides = b.random.choice([1, 1, 2]), b.random.choice([[100], [24, 24], [17, 24], [5, 7, 9]])
    channels, filters = b.random.choices([32, 33, 48], k=2)
    x = b.input([ONE, fixed(group * channels), *(changing(b, side) for side in sides)])
    attributes = window(b, x)
    shape = [group * filters, channels, *attributes["kernel_shape"]]
    return b.node("Conv", x, b.weight(*shape, terms=math.prod(shape[1:])), group=group, **attributes)


@layer(2)
def picture(b, _):
    """Filters and colour transforms on a new image, with long lines and few channels."""
    channels, width = b.random.randint(1, 7), tuple(130 + n for n in changing(b, 100))
    if b.chance(0.5):
        x = b.input([changing(b, 2), fixed(channels), changing(b, 24), width])
    else:
        x = b.node("Transpose", b.input([ONE, changing(b, 24), width, fixed(channels)]), perm=[0, 3, 1, 2])
    tall, wide = b.random.choices([2, 3, 5, 9], k=2)
    for kernel in b.random.choice([[(tall, 1), (1, wide)], [(tall, wide)], [(1, 1)]]):
        group, pads = 1 if kernel == (1, 1) else channels, [k // 2 for k in kernel * 2]
        if b.chance(0.2):
            x = b.node("MaxPool", x, kernel_shape=kernel, pads=pads)
        else:
            w = b.weight(channels, channels // group, *kernel, terms=math.prod(kernel))
            x = b.node("Conv", x, w, group=group, pads=pads, strides=[b.random.choice([1, 1, 2]), 1])
    return x


@layer(3)
def conv_transpose(b, x):
    attributes, channels = window(b, x), number(x.shape[1])
    group = b.random.choice([1, 1, channels])
    w = b.weight(channels, size(b, 17 if group == 1 else 2), *attributes["kernel_shape"], terms=4 * channels)
    if "pads" in attributes and b.chance(0.4):
        attributes["output_padding"] = [b.random.randrange(stride) for stride in attributes["strides"]]
    bias = b.weight(group * number(w.shape[1])) if b.chance(0.5) else None
    return b.node("ConvTranspose", x, w, bias, group=group, **attributes)


@layer(3)
def pool(b, x):
    attributes = window(b, x, dilate=False)
    if b.chance(0.5):
        return b.node("MaxPool", x, exact=True, ceil_mode=b.chance(0.3), **attributes)
    return b.node("AveragePool", x, count_include_pad=b.chance(0.5), **attributes)


@layer(2)
def resize(b, x):
    """Scales are powers of two, or else the output is linear in the position: no rounding picks a pixel."""
    x, mode = image(b, x), b.random.choice(["nearest", "linear", "cubic"])
    mapping = b.random.choice(["half_pixel", "asymmetric", "align_corners"][: 2 + (mode != "nearest")])
    attributes = {"mode": mode, "coordinate_transformation_mode": mapping}
    if mode != "nearest" and (mapping == "align_corners" or b.chance(0.4)):
        sizes = b.node("Concat", b.node("Shape", x, end=2), [size(b, 33), size(b, 33)], axis=0)
        return b.node("Resize", x, None, None, sizes, **attributes)
    scales = np.float32([1, 1, *b.random.choices([1, 2, 4, 0.5], k=2)])
    return b.node("Resize", x, None, scales, **attributes)
