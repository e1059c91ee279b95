"""Layers of matrix products."""

import numpy as np

from random_graphs.builder import fixed, need, number
from random_graphs.draws import ONE, axis_of, changing, layer, operand, partner, reshape, size
from random_graphs.elementwise import binary, unary, where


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


@layer(3)
def attention(b, x):
    need(x.rank >= 2)
    source = x if b.chance(0.6) else b.input([*x.shape[:-2], changing(b, 40), x.shape[-1]])
    heads, split = b.random.randint(1, 3), x.rank == 3 and b.chance(0.7)
    # Tensor cores take heads whose sizes are multiples of 8.
    depth, columns = b.random.choices([8, 16, 24, 40], k=2) if b.chance(0.6) else (size(b, 33), size(b, 33))

    def project(y, width):
        y = b.node("MatMul", y, b.weight(number(x.shape[-1]), heads * width, terms=number(x.shape[-1])))
        return b.node("Transpose", reshape(b, y, [0, 0, heads, width]), perm=[0, 2, 1, 3]) if split else y

    q, k, v = project(x, depth), project(source, depth), project(source, columns)
    scores = b.node("MatMul", b.node("Mul", q, np.float32(1 / depth)), swapped(b, k))
    for change in b.random.sample([binary, where, unary], b.random.randint(0, 2)):
        scores = change(b, scores)
    mixed = b.node("MatMul", b.node("Softmax", scores), v)
    return reshape(b, b.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1]) if split else mixed


@layer(1)
def long_attention(b, _):
    """With more queries and keys than one tile of a GPU holds."""
    return attention(b, b.input([ONE, tuple(64 + n for n in changing(b, 70)), fixed(size(b, 17))]))


@layer(1)
def deep_product(b, _):
    """Few results of many terms, which a GPU sums in parts."""
    depth = b.random.choice([256, 264, 523, 1024])
    return b.node(
        "MatMul", b.input([changing(b, 24), fixed(depth)]), b.weight(depth, size(b, 48), terms=depth)
    )


@layer(1)
def einsum(b, x):
    need(2 <= x.rank <= 4)
    letters, axis = "abcd"[: x.rank], axis_of(b, x)
    result = "".join(b.random.sample(letters.replace(letters[axis], "z"), x.rank))
    w = operand(b, [fixed(size(b, 17)), x.shape[axis]], max(x.shape[axis]))
    return b.node("Einsum", x, w, equation=f"{letters},z{letters[axis]}->{result}")


@layer(2)
def recurrent(b, x):
    if x.rank != 3 or max(x.shape[0]) > 9:
        x = b.input([changing(b, b.random.choice([9, 33])), changing(b, 5), fixed(size(b, 33))])
    need(all(array.size for array in x.arrays))
    op, gates = b.random.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction = b.random.choice(["forward", "forward", "reverse", "bidirectional"])
    ways, hidden, depth = 1 + (direction == "bidirectional"), size(b, 33), number(x.shape[2])
    w, r = (b.weight(ways, gates * hidden, n, terms=4 * n) for n in (depth, hidden))
    bias = b.weight(ways, 2 * gates * hidden, terms=4) if b.chance(0.7) else None
    lengths = [b.numbers.integers(1, steps + 1, batch, np.int32) for steps, batch in zip(*x.shape[:2])]
    state = operand(b, [fixed(ways), x.shape[1], fixed(hidden)]) if b.chance(0.5) else None
    attributes = {"linear_before_reset": b.chance(0.5)} if op == "GRU" else {}
    inputs = x, w, r, bias, b.feed(lengths) if b.chance(0.25) else None, state
    results = b.node(op, *inputs, outputs=2, hidden_size=hidden, direction=direction, **attributes)
    return b.random.choice(results)
