"""Random graphs. Each layer takes the builder and a float tensor, and returns another."""

import math

import numpy as np
from graph_builder import CALLS, Builder, Unfit, fixed, need, number
from onnx import TensorProto, parser

# Round the vector widths, the register blocks and the panels.
SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 65, 100)
UNARY = ("Relu", "Sigmoid", "Tanh", "Erf", "Neg", "Abs", "HardSwish", "LeakyRelu", "Softplus", "Gelu")
ONE = fixed(1)
LAYERS = []


def layer(weight):
    def register(function):
        LAYERS.extend([function] * weight)
        return function

    return register


def size(b, most=100):
    return b.random.choice([n for n in SIZES if n <= most])


def axis_of(b, x):
    need(x.rank)
    return b.random.randrange(x.rank)


def extent(b, x, axis):
    return b.node("Shape", x, start=axis, end=axis + 1)


def reshape(b, x, parts):
    """`parts` are numbers, or tensors of one size."""
    if all(isinstance(part, int) for part in parts):
        return b.node("Reshape", x, parts, exact=True)
    shape = b.node("Concat", *([part] if isinstance(part, int) else part for part in parts), axis=0)
    return b.node("Reshape", x, shape)


def operand(b, shape, terms=1):
    """Weights where the sizes allow that, and now and then an input."""
    if all(len(set(size)) == 1 for size in shape) and b.chance(0.75):
        return b.weight(*map(number, shape), terms=terms)
    x = b.input(shape)
    return x if terms < 4 else b.node("Mul", x, np.float32(terms**-0.5))


def broadcasts(left, right):
    return all(1 in pair or pair[0] == pair[1] for pair in zip(left, right))


def partner(b, x):
    """Something that broadcasts against `x`: an earlier value, or a new one."""
    earlier = [y for y in b.pool if all(map(broadcasts, x.shape[::-1], y.shape[::-1]))]
    if b.chance(0.55):
        return b.random.choice(earlier or [x])
    shape = x.shape[b.random.randint(0, x.rank) if b.chance(0.5) else 0 :]
    shape = [tuple(3 if n == 1 else n for n in size) if b.chance(0.3) else size for size in shape]
    return operand(b, [ONE if b.chance(0.4) else size for size in shape])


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


def window(b, x, dilate=True):
    need(3 <= x.rank <= 5)
    axes, choice = range(x.rank - 2), b.random.choice
    kernel = [choice([1, 3, 3, 2, 5, 7, 12][: 7 if x.rank < 5 else 4]) for _ in axes]
    if b.chance(0.5):
        kernel = [choice([1, 3, 3])] * len(axes)
    plain = b.chance(0.5)
    strides = [1 if plain else choice([1, 2, 2, 3]) for _ in axes]
    dilations = [1 if plain or not dilate else choice([1, 1, 2]) for _ in axes]
    pads = [k // 2 if b.chance(0.6) else b.random.randrange(k) for k in kernel * 2]
    for n, k, gap in zip(axes, kernel, dilations):
        need(min(x.shape[2 + n]) + pads[n] + pads[n + len(axes)] > (k - 1) * gap)
    if max(dilations) == 1 and all(map(int.__le__, strides, kernel)) and b.chance(0.2):
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": choice(["SAME_UPPER", "SAME_LOWER"])}
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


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


@layer(2)
def bottleneck(b, x):
    """A convolution that widens, and a depthwise one or a pool after it."""
    need(x.rank == 4)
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
def three_by_three(b, x):
    """With enough channels for Winograd's transforms to pay."""
    need(x.rank == 4)
    for filters in b.random.choices([24, 33, 48, 65], k=2):
        channels, pads = (
            number(x.shape[1]),
            b.random.choice([[1] * 4, [1] * 4, b.random.choices([0, 1, 2], k=4)]),
        )
        need(all(min(size) + pads[n] + pads[n + 2] > 2 for n, size in enumerate(x.shape[2:])))
        x = b.node("Conv", x, b.weight(filters, channels, 3, 3, terms=9 * channels), pads=pads)
    return x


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


@layer(1)
def conv_transpose(b, x):
    attributes, channels = window(b, x), number(x.shape[1])
    group = b.random.choice([1, 1, channels])
    w = b.weight(channels, size(b, 17 if group == 1 else 2), *attributes["kernel_shape"], terms=4 * channels)
    return b.node("ConvTranspose", x, w, group=group, **attributes)


@layer(3)
def pool(b, x):
    attributes = window(b, x, dilate=False)
    if b.chance(0.5):
        return b.node("MaxPool", x, exact=True, ceil_mode=b.chance(0.3), **attributes)
    return b.node("AveragePool", x, count_include_pad=b.chance(0.5), **attributes)


@layer(1)
def resize(b, x):
    need(x.rank == 4)
    scales = np.float32([1, 1, *b.random.choices([1, 2, 0.5], k=2)])
    return b.node("Resize", x, None, scales, mode=b.random.choice(["nearest", "linear"]))


@layer(1)
def batch_norm(b, x):
    need(x.rank >= 2)
    scale, bias, mean, variance = (b.weight(number(x.shape[1])) for _ in range(4))
    return b.node("BatchNormalization", x, scale, bias, mean, abs(variance.arrays[0]) + np.float32(0.5))


def swapped(b, x):
    return b.node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2], exact=True)


@layer(6)
def matmul(b, x):
    need(x.rank)
    batch = [ONE if b.chance(0.3) else size for size in x.shape[:-2]] if b.chance(0.3) else []
    if x.rank > 1 and b.chance(0.2):
        return b.node("MatMul", operand(b, [*batch, fixed(size(b)), x.shape[-2]], max(x.shape[-2])), x)
    if x.rank > 1 and b.chance(0.2):
        return b.node("MatMul", b.node("Mul", x, np.float32(0.125)), swapped(b, partner(b, x)))
    columns = [fixed(size(b))] if batch or b.chance(0.9) else []
    return b.node("MatMul", x, operand(b, [*batch, x.shape[-1], *columns], max(x.shape[-1])))


@layer(2)
def flatten_gemm(b, x):
    x, columns = b.node("Flatten", x, axis=axis_of(b, x)), fixed(size(b, 33))
    shape = [columns, x.shape[1]] if (transposed := b.chance(0.5)) else [x.shape[1], columns]
    return b.node("Gemm", x, operand(b, shape, max(x.shape[1])), operand(b, [columns]), transB=transposed)


@layer(1)
def integer_product(b, x):
    need(x.exact and x.rank >= 2)
    q = b.node("QuantizeLinear", x, np.float32(1 / 32), np.uint8(100))
    if b.chance(0.5):
        op, shape, attributes = "MatMulInteger", [number(x.shape[-1]), size(b)], {}
    else:
        op, attributes = "ConvInteger", window(b, x)
        shape = [size(b, 33), number(x.shape[1]), *attributes["kernel_shape"]]
    y = b.node(op, q, b.numbers.integers(0, 60, shape, np.uint8), np.uint8(100), np.uint8(30), **attributes)
    return b.node("DequantizeLinear", y, np.float32(2**-12))


@layer(3)
def attention(b, x):
    need(x.rank >= 2)
    source = x if b.chance(0.6) else b.input([*x.shape[:-2], changing(b, 40), x.shape[-1]])
    heads, depth, split = b.random.randint(1, 3), size(b, 33), x.rank == 3 and b.chance(0.7)

    def project(y, width):
        y = b.node("MatMul", y, b.weight(number(x.shape[-1]), heads * width, terms=number(x.shape[-1])))
        return b.node("Transpose", reshape(b, y, [0, 0, heads, width]), perm=[0, 2, 1, 3]) if split else y

    q, k, v = project(x, depth), project(source, depth), project(source, size(b, 33))
    scores = b.node("MatMul", b.node("Mul", q, np.float32(1 / depth)), swapped(b, k))
    for change in b.random.sample([binary, where, unary], b.random.randint(0, 2)):
        scores = change(b, scores)
    mixed = b.node("MatMul", b.node("Softmax", scores), v)
    return reshape(b, b.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1]) if split else mixed


@layer(5)
def transpose(b, x):
    need(x.rank > 1)
    return b.node("Transpose", x, perm=b.random.sample(range(x.rank), x.rank), exact=True)


@layer(5)
def regroup(b, x):
    """Merge some neighbouring axes, and split them in another way."""
    first = axis_of(b, x)
    end = min(first + b.random.randint(1, 3), x.rank)
    common = math.gcd(*np.prod(x.shape[first:end], axis=0).tolist())
    need(common)
    factor = b.random.choice([n for n in range(1, common + 1) if common % n == 0])
    middle = b.random.choice([[-1], [factor, -1], [-1, factor]])
    after = [x.shape[n][0] if len(set(x.shape[n])) == 1 else extent(b, x, n) for n in range(end, x.rank)]
    need(first + len(middle) + len(after) <= 5)
    return reshape(b, x, [*[0] * first, *middle, *after])


@layer(4)
def slice_(b, x):
    axis, step = axis_of(b, x), b.random.choice([1, 1, 1, 2, 3, -1, -2])
    start, end = b.random.choice([0, 0, 1, 2, 5, -3]), b.random.choice([2**63 - 1, 2**63 - 1, -1, -2, 4, 16])
    start, end = (start, end) if step > 0 else (-1 - start, -1 - end)
    return b.node("Slice", x, [start], [end], [axis], [step], exact=True)


@layer(1)
def split(b, x):
    parts = b.node("Split", x, axis=axis_of(b, x), num_outputs=2, outputs=2, exact=True)
    b.pool.append(parts[0])
    return parts[1]


@layer(3)
def pad(b, x):
    need(x.rank)
    mode = b.random.choice(["constant", "constant", "edge", "reflect"])
    pads = b.random.choices([0, 0, 0, 1, 2, 3, -1 if mode == "constant" else 0], k=2 * x.rank)
    need(mode != "reflect" or all(pad < min(size) for pad, size in zip(pads, x.shape * 2)))
    need(all(min(size) > 2 for pad, size in zip(pads, x.shape * 2) if pad < 0))
    return b.node("Pad", x, pads, np.float32(b.random.choice([0, 0, 1.5])), mode=mode, exact=True)


@layer(4)
def concat(b, x):
    axis = axis_of(b, x)

    def others(y):
        return y.rank, y.shape[:axis], y.shape[axis + 1 :]

    parts = [x]
    for _ in range(b.random.choice([1, 1, 2, 5])):
        if b.chance(0.7):
            parts.append(b.random.choice([y for y in [x, *b.pool] if others(y) == others(x)]))
        else:
            parts.append(operand(b, [*x.shape[:axis], fixed(size(b, 17)), *x.shape[axis + 1 :]]))
    return b.node("Concat", *b.random.sample(parts, len(parts)), axis=axis, exact=True)


def indices(b, limit, shape):
    need(min(limit))
    if b.chance(0.5) and all(len(set(size)) == 1 for size in shape):
        return b.numbers.integers(-min(limit), min(limit), [*map(number, shape)])
    return b.feed([b.numbers.integers(-n, n, [size[call] for size in shape]) for call, n in enumerate(limit)])


@layer(3)
def gather(b, x):
    axis = axis_of(b, x)
    if b.chance(0.25):
        shape = [*x.shape[:axis], fixed(size(b, 9)), *x.shape[axis + 1 :]]
        return b.node("GatherElements", x, indices(b, x.shape[axis], shape), axis=axis, exact=True)
    shape = [changing(b, 9) for _ in range(b.random.choice([0, 1, 1, 2 if x.rank < 4 else 1]))]
    picks = indices(b, x.shape[axis], shape)
    if b.chance(0.2):
        picks = np.arange(min(x.shape[axis]))[:: b.random.choice([1, 2, -1])]
    return b.node("Gather", x, picks, axis=axis, exact=True)


@layer(1)
def scatter(b, x):
    axis, reduction = axis_of(b, x), b.random.choice(["add", "max"])
    shape = [*x.shape[:axis], fixed(size(b, 5)), *x.shape[axis + 1 :]]
    picks = indices(b, x.shape[axis], shape)
    return b.node("ScatterElements", x, picks, operand(b, shape), axis=axis, reduction=reduction)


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
    need(x.exact)
    return b.node("Cast", b.node("ArgMax", x, axis=axis_of(b, x)), to=TensorProto.FLOAT)


@layer(3)
def normalise(b, x):
    axis = axis_of(b, x)
    if b.chance(0.5):
        return b.node(b.random.choice(["Softmax", "LogSoftmax"]), x, axis=axis)
    return b.node("LayerNormalization", x, operand(b, x.shape[axis:]), axis=axis, epsilon=0.25)


@layer(1)
def cumulate(b, x):
    return b.node("CumSum", x, axis_of(b, x), reverse=b.chance(0.5), exclusive=b.chance(0.5))


@layer(2)
def repeat(b, x):
    if x.rank and b.chance(0.5):
        return b.node("Tile", x, b.random.choices([1, 1, 2, 3], k=x.rank), exact=True)
    need(x.rank < 5)
    x = b.node("Unsqueeze", x, [b.random.randint(0, x.rank)], exact=True)
    return b.node("Expand", x, [size(b, 5) if n == ONE else 1 for n in x.shape], exact=True)


@layer(1)
def triangle(b, x):
    return b.node("Trilu", x, b.random.randint(-2, 2), upper=b.chance(0.5), exact=True)


@layer(1)
def top_k(b, x):
    """It runs on the host, and so cuts the graph in two."""
    return b.node("TopK", x, [b.random.randint(1, 3)], axis=axis_of(b, x), outputs=2)[0]


@layer(1)
def loop(b, x):
    """A few turns are unrolled, and the host drives more."""
    body = parser.parse_graph("""body (int64 turn, bool go, float[] last) => (bool on, float[] next) {
        on = Identity(go)  bent = Tanh(last)  next = Sub(last, bent)
    }""")
    return b.node("Loop", b.feed(b.random.choices([0, 1, 2, 2, 33], k=CALLS)), np.True_, x, body=body)


def changing(b, most):
    """A size that may differ from call to call."""
    if not b.chance(b.changes):
        return fixed(size(b, most))
    return tuple(
        b.random.randint(2, min(most, 5)) if b.chance(0.3) else b.random.randint(1, most)
        for _ in range(CALLS)
    )


def first_shape(b):
    return b.random.choice(
        [
            lambda: [changing(b, 3), fixed(size(b, 48)), changing(b, 17), changing(b, 24)],
            lambda: [ONE, fixed(size(b, 33)), changing(b, 33), changing(b, 33)],
            lambda: [changing(b, 3), changing(b, 70), fixed(size(b))],
            lambda: [changing(b, 2), fixed(size(b, 33)), changing(b, 100)],
            lambda: [changing(b, 100), changing(b, 500)],
            lambda: [changing(b, 9) for _ in range(b.random.randint(1, 5))],
        ]
    )()


def random_graph(random, most_layers=9):
    """A builder that holds a finished graph. Every layer's result is read or is an output."""
    b = Builder(random)
    b.changes, b.allows_empty = random.choice([0, 0.5, 0.8]), b.chance(0.2)
    b.pool = [b.input(first_shape(b))]
    layers = random.randint(2, most_layers)
    for _ in range(4 * most_layers):
        if len(b.pool) > layers:
            break
        kept = len(b.nodes), len(b.pool)
        try:
            b.pool.append(random.choice(LAYERS)(b, b.pool[-1] if b.chance(0.75) else random.choice(b.pool)))
        except Unfit:
            del b.nodes[kept[0] :], b.pool[kept[1] :]
    b.pool += [b.node("Neg", b.pool[0])] * (len(b.pool) == 1)
    read = {name for node in b.nodes for name in node.input}
    b.outputs = [x for x in b.pool[1:] if x.name not in read or b.chance(0.1)]
    return b
