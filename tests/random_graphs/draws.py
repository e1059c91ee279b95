"""What the layers share: their register, and random sizes, operands and windows."""

from random_graphs.builder import CALLS, fixed, need, number

# Round the vector widths, the register blocks and the panels.
SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 65, 100)
ONE = fixed(1)
LAYERS = []


def layer(weight):
    def register(function):
        LAYERS.extend([function] * weight)
        return function

    return register


def size(b, most=100):
    return b.random.choice([n for n in SIZES if n <= most])


def changing(b, most):
    """A size that may differ from call to call."""
    if not b.chance(b.changes):
        return fixed(size(b, most))
    return tuple(
        b.random.randint(2, min(most, 5)) if b.chance(0.3) else b.random.randint(1, most)
        for _ in range(CALLS)
    )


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
    return x if terms < 4 else b.node("Mul", x, b.float(terms**-0.5))


def like(b, x):
    """`x` if all engines get the same bits for it, and otherwise an input of its shape."""
    return x if x.exact else b.input(x.shape)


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


def indices(b, limit, shape):
    need(min(limit))
    if b.chance(0.5) and all(len(set(size)) == 1 for size in shape):
        return b.numbers.integers(-min(limit), min(limit), [*map(number, shape)])
    return b.feed([b.numbers.integers(-n, n, [size[call] for size in shape]) for call, n in enumerate(limit)])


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
