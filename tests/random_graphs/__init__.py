"""Random graphs. Each layer takes the builder and a float tensor, and returns another."""

from random_graphs import elementwise, movement, narrow, products, windows  # noqa: F401
from random_graphs.builder import Builder, Unfit, fixed
from random_graphs.draws import LAYERS, ONE, changing, size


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
