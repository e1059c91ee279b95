"""Layers on bytes, four-bit weights and halves."""

import math

import numpy as np
from onnx import TensorProto

from random_graphs import elementwise, movement, products, windows
from random_graphs.builder import need, number
from random_graphs.draws import layer, like, size, window

# Scales are powers of two, so that every engine rounds to the same byte.
SCALE, ZERO = np.float32(1 / 32), np.uint8(100)
ON_HALVES = (
    *(elementwise.unary, elementwise.binary, elementwise.reduce, elementwise.normalise),
    *(movement.transpose, movement.slice_, movement.concat, movement.gather),
    *(products.matmul, windows.conv, windows.pool),
)


def product_of(b, x):
    """A convolution or a matrix product that suits `x`: its name, its weights' shape and its attributes."""
    need(x.rank >= 2 and all(array.size for array in x.arrays))
    if x.rank == 2 or b.chance(0.5):
        return "MatMul", [number(x.shape[-1]), size(b)], {}
    attributes, channels = window(b, x), number(x.shape[1])
    group = b.random.choice([1, 1, channels])
    shape = [size(b, 33) if group == 1 else channels, channels // group, *attributes["kernel_shape"]]
    return "Conv", shape, {**attributes, "group": group}


def byte_weights(b, shape):
    """With their zero point. They are small, since onnxruntime saturates pairs of large products on AVX2."""
    if b.chance(0.5):
        return b.numbers.integers(0, 60, shape, np.uint8), np.uint8(30)
    return b.numbers.integers(-30, 31, shape, np.int8), np.int8(0)


@layer(2)
def integer_product(b, x):
    op, shape, attributes = product_of(b, x)
    q, (w, zero) = b.node("QuantizeLinear", like(b, x), SCALE, ZERO), byte_weights(b, shape)
    y = b.node(f"{op}Integer", q, w, ZERO, zero, **attributes)
    return b.node("DequantizeLinear", y, np.float32(2**-12))


@layer(2)
def requantised_product(b, x):
    """As one QLinear operator, or as a float one between DequantizeLinear and QuantizeLinear."""
    op, shape, attributes = product_of(b, x)
    q, (w, zero) = b.node("QuantizeLinear", like(b, x), SCALE, ZERO), byte_weights(b, shape)
    axis = 0 if op == "Conv" else 1
    scale = np.float32(2.0 ** -b.numbers.integers(6, 9, shape[axis] if b.chance(0.5) else ()))
    zero = np.full(scale.shape, zero)
    if b.chance(0.5):
        q = b.node(f"QLinear{op}", q, SCALE, ZERO, w, scale, zero, SCALE, ZERO, **attributes)
    else:
        x, w = (
            b.node("DequantizeLinear", q, SCALE, ZERO),
            b.node("DequantizeLinear", w, scale, zero, axis=axis),
        )
        # Winograd's transforms round, so a bias moves each sum off the point halfway between two bytes.
        bias = [np.full(shape[0], 2**-14, np.float32)] * (op == "Conv")
        q = b.node("QuantizeLinear", b.node(op, x, w, *bias, **attributes), SCALE, ZERO)
        # Mixed precision may round a sum to the next byte, which is little only against their whole range.
        q.largest = max(q.largest, 256 * float(SCALE))
    return b.node("DequantizeLinear", q, SCALE, ZERO)


@layer(1)
def dynamically_quantised_product(b, x):
    op, shape, attributes = product_of(b, x)
    x = b.input(x.shape)
    for array in x.arrays:
        need(array.size > 1)
        # This range makes the scale a power of two.
        np.clip(array, -2, 127 / 64, out=array).flat[[0, -1]] = -2, 127 / 64
    (q, scale, point), (w, zero) = b.node("DynamicQuantizeLinear", x, outputs=3), byte_weights(b, shape)
    sums = b.node(f"{op}Integer", q, w, point, zero, **attributes)
    sums = b.node("Cast", sums, to=TensorProto.FLOAT, scaled_next=True)
    return b.node("Mul", sums, b.node("Mul", scale, np.float32(2**-7)))


@layer(1)
def four_bit_product(b, x):
    need(x.rank >= 2 and all(array.size for array in x.arrays))
    depth, columns, block = number(x.shape[-1]), size(b, 48), b.random.choice([16, 32])
    blocks = math.ceil(depth / block)
    w = b.numbers.integers(0, 256, (columns, blocks, block // 2), np.uint8)
    scales = b.weight(columns * blocks, terms=32 * depth)
    zeros = b.numbers.integers(0, 256, columns * math.ceil(blocks / 2), np.uint8) if b.chance(0.5) else None
    attributes = {"K": depth, "N": columns, "bits": 4, "block_size": block}
    return b.node("MatMulNBits", x, w, scales, zeros, domain="com.microsoft", **attributes)


@layer(3)
def in_halves(b, x):
    b.float = np.float16
    try:
        x = b.node("Cast", x, to=TensorProto.FLOAT16)
        for change in b.random.choices(ON_HALVES, k=b.random.randint(1, 2)):
            x = change(b, x)
    finally:
        b.float = np.float32
    return b.node("Cast", x, to=TensorProto.FLOAT)
