"""Layers that work on each element, and along axes."""

import numpy as np
from onnx import TensorProto

from random_graphs.builder import need, number
from random_graphs.draws import ONE, axis_of, extent, layer, like, operand, partner, reshape

UNARY = ("Relu", "Sigmoid", "Tanh", "Erf", "Neg", "Abs", "HardSwish", "LeakyRelu", "Softplus", "Gelu")


@layer(5)
def unary(b, x):
    if b.chance(0.15):
        return b.node("Clip", x, np.float32(-0.5), np.float32(1), exact=True)
    return b.node(b.random.choice(UNARY), x)


@layer(8)
def binary(b, x):
    operands = b.random.sample([x, partner(b, x)], 2)
    return b.node(b.random.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"]), *operands)


@layer(1)
def where(b, x):
    test = x if x.exact else b.input([ONE if b.chance(0.3) else size for size in x.shape])
    return b.node("Where", b.node("Greater", test, np.float32(0.25)), x, partner(b, x))


@layer(1)
def positions(b, x):
    axis = axis_of(b, x)
    ramp = b.node("Range", b.random.randint(-3, 1), b.node("Squeeze", extent(b, x, axis)), 1)
    ramp = b.node("Slice", ramp, [0], extent(b, x, axis))
    for op in b.random.sample(["Mod", "Div", "Sub", "Mul"], 2):
        ramp = b.node(op, ramp, b.random.choice([-3, 2, 5]))
    ramp = reshape(b, ramp, [-1, *[1] * (x.rank - axis - 1)])
    return b.node("Add", x, b.node("Sin", b.node("Cast", b.node("Mod", ramp, 7), to=TensorProto.FLOAT)))


@layer(1)
def batch_norm(b, x):
    need(x.rank >= 2)
    scale, bias, mean, variance = (b.weight(number(x.shape[1])) for _ in range(4))
    return b.node("BatchNormalization", x, scale, bias, mean, abs(variance.arrays[0]) + np.float32(0.5))


@layer(5)
def reduce(b, x):
    # The standard gives no mean of nothing.
    need(all(array.size for array in x.arrays))
    axes = sorted({axis_of(b, x) for _ in range(b.random.randint(1, 3))})
    op = b.random.choice(["ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
    if b.chance(0.3):
        return b.node("Sub", x, b.node(op, x, axes))
    return b.node(op, x, axes, keepdims=b.chance(0.6))


@layer(1)
def arg_max(b, x):
    op, last = b.random.choice(["ArgMax", "ArgMin"]), b.chance(0.3)
    picks = b.node(op, like(b, x), axis=axis_of(b, x), select_last_index=last)
    return b.node("Cast", picks, to=TensorProto.FLOAT)


@layer(3)
def normalise(b, x):
    axis = axis_of(b, x)
    if b.chance(0.5):
        return b.node(b.random.choice(["Softmax", "LogSoftmax"]), x, axis=axis)
    return b.node("LayerNormalization", x, operand(b, x.shape[axis:]), axis=axis, epsilon=0.25)


@layer(1)
def cumulate(b, x):
    return b.node("CumSum", x, axis_of(b, x), reverse=b.chance(0.5), exclusive=b.chance(0.5))


@layer(1)
def instance_norm(b, x):
    need(x.rank >= 3 and all(array.size for array in x.arrays))
    scale, bias = (b.weight(number(x.shape[1])) for _ in range(2))
    return b.node("InstanceNormalization", x, scale, bias, epsilon=0.25)


@layer(1)
def root_mean_square_norm(b, x):
    need(x.rank and all(array.size for array in x.arrays))
    power = b.node("ReduceMean", b.node("Pow", x, np.float32(2)), [-1])
    return b.node("Div", x, b.node("Sqrt", b.node("Add", power, np.float32(0.25))))


@layer(1)
def squeeze_and_excite(b, x):
    need(x.rank >= 3 and all(array.size for array in x.arrays))
    channels = number(x.shape[1])
    w = b.weight(channels, channels, *[1] * (x.rank - 2), terms=channels)
    return b.node("Mul", x, b.node("HardSigmoid", b.node("Conv", b.node("GlobalAveragePool", x), w)))
