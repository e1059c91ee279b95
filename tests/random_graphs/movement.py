"""Layers that move elements, and those that cut a graph into segments."""

import math

import numpy as np
from onnx import parser

from random_graphs.builder import CALLS, fixed, need
from random_graphs.draws import (
    ONE,
    axis_of,
    changing,
    extent,
    indices,
    layer,
    operand,
    reshape,
    size,
)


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


@layer(1)
def rows_by_index(b, x):
    """GatherND, and now and then a ScatterND that adds the rows back."""
    need(x.rank)
    count = changing(b, 9)
    leading = x.shape[: b.random.randint(1, min(x.rank, 2))]
    columns = [b.node("Unsqueeze", indices(b, limit, [count]), [1]) for limit in leading]
    picks = b.node("Concat", *columns, axis=1)
    rows = b.node("GatherND", x, picks)
    return b.node("ScatterND", x, picks, rows, reduction="add") if b.chance(0.5) else rows


@layer(1)
def histogram(b, _):
    """Enough updates to few bins that they are counted in parts."""
    bins, count = size(b), tuple(4096 + 37 * n for n in changing(b, 100))
    picks = indices(b, fixed(bins), [count])
    if b.chance(0.5):
        updates = b.node("Mul", b.input([count]), np.float32(1 / 64))
    else:
        updates = b.node("Expand", np.float32(1 / 64), b.node("Shape", picks))
    return b.node("ScatterElements", b.weight(bins), picks, updates, reduction="add")


@layer(1)
def shuffle_pixels(b, x):
    if b.chance(0.5):
        return b.node("SpaceToDepth", x, blocksize=2, exact=True)
    return b.node("DepthToSpace", x, blocksize=2, mode=b.random.choice(["DCR", "CRD"]), exact=True)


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
