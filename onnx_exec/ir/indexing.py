"""Arithmetic on loop indices: flattening, strides and how an address moves along an axis."""

from collections.abc import Sequence

from onnx_exec.ir import sizes
from onnx_exec.ir.sizes import Size, Sym, Symbol, Term, same

Index = tuple[Size, ...]


class Axis(Symbol):
    """A loop index that runs from 0 to below `extent`."""

    __slots__ = ("extent",)

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(name, 0, extent)
        self.extent = extent

    @property
    def index(self) -> Size:
        return 0 if same(self.extent, 1) else self.size


def axes_of(shape: Sequence[Size], prefix: str = "i") -> list[Axis]:
    return [Axis(f"{prefix}{n}", extent) for n, extent in enumerate(shape)]


def index_of(axes: Sequence[Axis]) -> Index:
    return tuple(axis.index for axis in axes)


def count(axes: Sequence[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)


def estimate(size: Size) -> int:
    """The size in the call being compiled. It may steer speed, but never a result."""
    present = sizes.hint(size)
    assert present is not None
    return present


def likely(size: Size) -> int:
    """A size to tune for. One that varies is taken to be large, however small it is in this call."""
    return size if isinstance(size, int) else max(estimate(size), 128)


def position(axes: Sequence[Axis]) -> Size:
    """The row-major position among these axes."""
    return flatten(index_of(axes), [axis.extent for axis in axes])


def magnitude(size: Size) -> Size:
    """A bound, free of loop indices, on the size and on every number met while working it out."""

    def of_atom(atom: sizes.Atom) -> Size:
        if isinstance(atom, Term):
            return magnitude(atom.left) + magnitude(atom.right)
        return Sym({(atom,): 1}) if atom.limit is None else magnitude(atom.limit)

    return sum(abs(f) * sizes.product(map(of_atom, monomial)) for monomial, f in sizes.terms(size).items())


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat: Size = 0
    for position, extent in zip(index, shape, strict=True):
        flat = flat * extent + position
    return recombine(flat)


def unflatten(flat: Size, shape: Sequence[Size]) -> Index:
    index = []
    for axis in reversed(range(len(shape))):
        if same(shape[axis], 0):
            return (0,) * len(shape)
        outermost = all(same(extent, 1) for extent in shape[:axis])
        index.append(flat if outermost and not same(shape[axis], 1) else flat % shape[axis])
        flat = 0 if outermost else flat // shape[axis]
    return tuple(reversed(index))


def reshape_index(index: Index, shape: Sequence[Size], target: Sequence[Size]) -> Index:
    """The same element's index in another shape. Runs of axes with equal products map separately."""
    result: list[Size] = []
    start = 0
    for end in range(1, len(shape)):
        elements = sizes.product(shape[start:end])
        for stop in range(len(result) + 1, len(target)):
            if same(elements, sizes.product(target[len(result) : stop])):
                result += unflatten(flatten(index[start:end], shape[start:end]), target[len(result) : stop])
                start = end
                break
    return (*result, *unflatten(flatten(index[start:], shape[start:]), target[len(result) :]))


def divisions(size: Size) -> set[Term]:
    """The quotients and remainders of loop indices in an index."""
    atoms = (atom for monomial in sizes.terms(size) for atom in monomial)
    return {
        atom for atom in atoms if isinstance(atom, Term) and atom.hint is None and not atom.kind.isalpha()
    }


def recombine(size: Size) -> Size:
    """Turn `x // n * n + x % n` back into `x`."""
    while len(found := divisions(size)) > 1:
        for term in sorted((term for term in found if term.kind == "%"), key=lambda term: term.name):
            factor = _factor(size, term)
            quotient = term.left // term.right
            whole = size + factor * (term.left - term.right * quotient - Sym({(term,): 1}))
            if len(divisions(whole)) < len(found) - 1 + len(divisions(term.left)):
                size = whole
                break
        else:
            break
    return size


def _factor(size: Size, atom: sizes.Atom) -> Size:
    having = {monomial: factor for monomial, factor in sizes.terms(size).items() if monomial.count(atom) == 1}
    return sizes.polynomial({tuple(a for a in monomial if a != atom): f for monomial, f in having.items()})


def stride(size: Size, symbol: Symbol) -> Size | None:
    """How far `size` moves when the symbol goes up by one; None if that is not steady."""
    if symbol not in sizes.symbols(size):
        return 0
    for monomial in sizes.terms(size):
        holders = [atom for atom in monomial if symbol in atom.symbols]
        if holders and holders != [symbol]:
            return None
    step = _factor(size, symbol)
    return step if sizes.hint(step) is not None else None


def dense_strides(shape: Sequence[Size], order: Sequence[int]) -> Index:
    """The strides of a tensor whose axes lie in memory in `order`, slowest first."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def dot(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(sum((position * step for position, step in zip(index, strides, strict=True)), 0))
