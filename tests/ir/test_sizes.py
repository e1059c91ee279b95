"""Symbolic sizes and indices against plain integers."""

import math
import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnx_exec.ir import indexing, sizes
from onnx_exec.ir.indexing import Axis, axes_of, index_of
from onnx_exec.ir.shapes import slice_range
from onnx_exec.ir.sizes import RELATIONS, Guards, Symbol
from onnx_exec.kernels.ops.windows import sliding_window

quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)
PLAIN = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
SYMBOLIC = {**PLAIN, "min": sizes.minimum, "max": sizes.maximum}
PLAIN |= {"min": min, "max": max}
# The sizes n and m, and the indices i < n and j < 6.
FORMULAS = st.recursive(
    st.sampled_from("nmij") | st.integers(-4, 12),
    lambda parts: st.tuples(st.sampled_from(list(PLAIN)), parts, parts),
    max_leaves=8,
)
POINTS = st.builds(
    lambda n, m, i, j: {"n": n, "m": m, "i": i % n, "j": j},
    *(st.integers(low, high) for low, high in [(2, 20), (2, 20), (0, 19), (0, 5)]),
)


def evaluate(formula, names, operations):
    if not isinstance(formula, tuple):
        return names.get(formula, formula)
    sign, *parts = formula
    left, right = (evaluate(part, names, operations) for part in parts)
    assume(sign not in ("//", "%") or not sizes.same(right, 0))
    return operations[sign](left, right)


def value(size, point):
    return sizes.evaluator([size], map(Symbol, point))(*point.values())[0]


def hold(guards, point):
    return all(RELATIONS[test](value(gap, point), 0) == held for (gap, test), held in guards.assumed.items())


def symbols_at(point, guards):
    n, m = (Symbol(name, 2, hint=point[name], guards=guards).size for name in "nm")
    return {"n": n, "m": m, "i": Axis("i", n).size, "j": Axis("j", 6).size}


@quick
@given(FORMULAS, POINTS, POINTS)
def test_a_size_keeps_its_value_and_its_bounds_wherever_the_guards_hold(formula, traced, later):
    wanted = [evaluate(formula, point, PLAIN) for point in (traced, later)]
    names = symbols_at(traced, guards := Guards())
    size = evaluate(formula, names, SYMBOLIC)
    assert hold(guards, traced)
    for point, want in zip((traced, later), wanted):
        if hold(guards, point):
            assert value(size, point) == value(indexing.recombine(size), point) == want
            assert (
                sizes.bounds(size)[0] <= want <= min(sizes.bounds(size)[1], value(sizes.upper(size), point))
            )
            indices = {sizes.sole_atom(names[name]): point[name] for name in "ij"}
            assert value(sizes.substitute(size, indices), point) == want


@quick
@given(*[st.none() | st.integers(-22, 22)] * 2, st.sampled_from([1, 2, 3, -1, -2]), POINTS, POINTS)
def test_slices_are_pythons(start, stop, step, traced, later):
    first, _, count = slice_range(slice(start, stop, step), symbols_at(traced, guards := Guards())["n"])
    for point in traced, later:
        if hold(guards, point):
            found = [value(first, point) + n * step for n in range(value(count, point))]
            assert found == list(range(point["n"]))[start:stop:step]


@quick
@given(st.lists(st.sampled_from([1, 2, 3, 4, "n", "m"]), min_size=1, max_size=6), POINTS, st.randoms())
def test_a_reshape_keeps_the_row_major_position(factors, point, random):
    names = symbols_at(point, Guards())

    def grouped():
        order = [names.get(factor, factor) for factor in random.sample(factors, len(factors))]
        cuts = [0, *sorted(random.choices(range(len(order) + 1), k=random.randint(0, 3))), len(order)]
        return [math.prod(order[start:end]) for start, end in zip(cuts, cuts[1:])]

    shape, target = grouped(), grouped()
    before, after = ([value(size, point) for size in each] for each in (shape, target))
    axes, at = axes_of(shape), [random.randrange(size) for size in before]
    where = {**point, **{axis.name: n for axis, n in zip(axes, at)}}
    index = indexing.reshape_index(index_of(axes), shape, target)
    flat = np.ravel_multi_index(at, before)
    assert tuple(value(size, where) for size in index) == np.unravel_index(flat, after)
    assert value(indexing.flatten(index, target), where) == flat


def test_flattening_undoes_unflattening():
    n = Symbol("n", 2, hint=5, guards=Guards()).size
    flat = Axis("flat", 3 * n * 4)
    again = indexing.flatten(indexing.unflatten(flat.size, [3, n, 4]), [3, n, 4])
    assert indexing.stride(again, flat) == 1
    assert indexing.stride(flat.size // 4, flat) is None


def test_sizes_stay_short_through_layers_of_same_padding():
    n = Symbol("n", 2, hint=3001, guards=Guards()).size
    for _ in range(10):
        (n,) = sliding_window([n], [3], "SAME_UPPER", strides=[2]).output([n])
    assert len(repr(n)) < 150
    assert value(n, {"n": 5000}) == 5


def test_only_what_the_bounds_leave_open_becomes_a_guard():
    n = Symbol("n", 2, hint=5, guards=(guards := Guards())).size
    assert n > 1 and n * 6 % 3 == 0 and not guards.assumed
    assert n < 9
    assert hold(guards, {"n": 8}) and not hold(guards, {"n": 9})
    assert int(n) == 5
    assert not hold(guards, {"n": 8})


def test_a_size_without_a_call_cannot_be_pinned():
    with pytest.raises(sizes.Untraceable):
        int(Symbol("n").size)
