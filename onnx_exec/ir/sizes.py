"""Symbolic integers: tensor sizes, and the index arithmetic of kernels.

A `Sym` is a polynomial over atoms: symbols, and floor-division, modulo, min and max terms.
Arithmetic keeps it in a normal form and never searches. A comparison is settled from bounds where
it can be; otherwise it is answered for the sizes of the present call, and recorded as a guard.
`int()` pins a size to its present value in the same way.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, overload

import numpy as np

Monomial: TypeAlias = "tuple[Atom, ...]"
RELATIONS = {"==": operator.eq, "<": operator.lt}


class Untraceable(Exception):
    """The work needs real arrays, so it has to run on the host."""


class Guards:
    """What tracing assumed of its symbols: (size, relation to zero) and whether that held."""

    def __init__(self) -> None:
        self.assumed: dict[tuple[Sym, str], bool] = {}


class Atom:
    """A factor of a monomial. It lies in [low, high], and below `limit` where that is given."""

    __slots__ = ("high", "hint", "limit", "low", "name", "symbols")
    name: str
    low: float
    high: float
    limit: Size | None
    hint: int | None
    symbols: frozenset[Symbol]


class Symbol(Atom):
    """A named size, which has a `hint` and `guards` while tracing a call, or a loop index."""

    __slots__ = ("guards",)

    def __init__(
        self,
        name: str,
        low: float = 0,
        limit: Size | None = None,
        hint: int | None = None,
        guards: Guards | None = None,
    ) -> None:
        self.name, self.low, self.limit, self.hint, self.guards = name, low, limit, hint, guards
        self.high = math.inf if limit is None else bounds(limit)[1] - 1
        self.symbols = frozenset([self])

    @property
    def size(self) -> Sym:
        return Sym({(self,): 1})


class Term(Atom):
    """`left // right`, `left % right`, `min(left, right)` or `max(left, right)`."""

    __slots__ = ("_hash", "kind", "left", "right")

    def __init__(self, kind: str, left: Size, right: Size) -> None:
        self.kind, self.left, self.right = kind, left, right
        self._hash = hash((kind, left, right))
        self.name = f"{kind}({left}, {right})" if kind.isalpha() else f"(({left}) {kind} ({right}))"
        self.symbols = symbols(left) | symbols(right)
        hints = hint(left), hint(right)
        undefined = None in hints or (hints[1] == 0 and not kind.isalpha())
        self.hint = None if undefined else _APPLY[kind](*hints)
        self.low, self.high, self.limit = -math.inf, math.inf, None
        (low, high), (right_low, right_high) = bounds(left), bounds(right)
        if kind == "min":
            self.low, self.high = min(low, right_low), min(high, right_high)
            self.limit = upper(right) + 1
        elif kind == "max":
            self.low, self.high = max(low, right_low), max(high, right_high)
        elif kind == "%" and right_low >= 0:
            self.low, self.high, self.limit = 0, right_high - 1, right
        elif right_low >= 0:
            least = max(right_low, 1)
            self.low = _floor(low, least) if low < 0 else _floor(low, right_high)
            self.high = _floor(high, least) if high >= 0 else -1
            if low >= 0 and not same(top := upper(left), left) and same(upper(right), right):
                self.limit = top // right + 1

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Term)
            and self.kind == other.kind
            and same(self.left, other.left)
            and same(self.right, other.right)
        )


def _floor(left: float, right: float) -> float:
    if math.isinf(left):
        return left
    return 0 if math.isinf(right) else left // right


def _arithmetic(
    exact: Callable[[Any, Any], Size] | None, pinned: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    """An operator and its reflection: exact on integers, and pinning the size for anything else."""

    def forward(self: Sym, other: Any) -> Any:
        if exact and isinstance(other, (Sym, int, np.integer)):
            return exact(self, other if isinstance(other, Sym) else int(other))
        if getattr(other, "traced", False):
            return NotImplemented
        return pinned(int(self), other)

    def reflected(self: Sym, other: Any) -> Any:
        if exact and isinstance(other, (int, np.integer)):
            return exact(int(other), self)
        return pinned(other, int(self))

    return forward, reflected


def terms(size: Size) -> dict[Monomial, int]:
    """The coefficient of each monomial; the constant is that of the empty one."""
    return size.terms if isinstance(size, Sym) else {(): size} if size else {}


def polynomial(coefficients: Mapping[Monomial, int]) -> Size:
    kept = {monomial: factor for monomial, factor in coefficients.items() if factor}
    return Sym(kept) if any(kept) else kept.get((), 0)


def _add(left: Size, right: Size, sign: int = 1) -> Size:
    total = terms(left).copy()
    for monomial, factor in terms(right).items():
        if factor := total.pop(monomial, 0) + sign * factor:
            total[monomial] = factor
    return Sym(total) if any(total) else total.get((), 0)


def _multiply(left: Size, right: Size) -> Size:
    sym, number = (right, left) if isinstance(left, int) else (left, right)
    if isinstance(sym, Sym) and isinstance(number, int) and number:
        return sym if number == 1 else Sym({monomial: f * number for monomial, f in sym.terms.items()})
    total: dict[Monomial, int] = {}
    for first, a in terms(left).items():
        for second, b in terms(right).items():
            monomial = tuple(sorted(first + second, key=_NAME)) if first and second else first or second
            total[monomial] = total.get(monomial, 0) + a * b
    return polynomial(total)


_NAME = operator.attrgetter("name")


def _term(kind: str, left: Size, right: Size) -> Size:
    term = Term(kind, left, right)
    return int(term.low) if term.low == term.high else Sym({(term,): 1})


def sole_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is just one."""
    if isinstance(size, Sym) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _long_division(left: Size, right: Size) -> tuple[Size, Size]:
    """A quotient and a rest, with left == quotient * right + rest."""
    lead, lead_factor = max(terms(right).items(), key=lambda item: (len(item[0]), list(map(_NAME, item[0]))))
    quotient: Size = 0
    for _ in range(len(terms(left))):
        for monomial, factor in terms(left).items():
            others = list(monomial)
            if factor % lead_factor == 0 and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
                for atom in lead:
                    others.remove(atom)
                part = polynomial({tuple(others): factor // lead_factor})
                quotient, left = quotient + part, left - part * right
                break
        else:
            break
    return quotient, left


def _without_remainders(size: Size, divisor: Size) -> Size:
    """`x - x % n` as `x // n * n`. Otherwise each layer of SAME padding doubles a size's text."""
    for monomial, factor in terms(size).items():
        atom = monomial[0] if len(monomial) == 1 else None
        if isinstance(atom, Term) and atom.kind == "%" and same(atom.right, divisor):
            spelled = size + factor * (atom.left - atom.left // divisor * divisor - Sym({monomial: 1}))
            if len(terms(spelled)) < len(terms(size)):
                return spelled
    return size


def _divide(left: Size, right: Size, kind: str) -> Size:
    """`left // right` or `left % right`, with whatever divides exactly taken out of the term."""
    if not (isinstance(left, Sym) or isinstance(right, Sym)):
        return _APPLY[kind](left, right)
    if same(right, 0):
        raise ZeroDivisionError("a size is divided by zero")
    quotient, rest = _long_division(_without_remainders(left, right), right)
    if isinstance(right, int) and right > 0:
        whole = terms(rest).get((), 0) // right
        if whole > 0 or bounds(rest)[0] < 0:
            quotient, rest = quotient + whole, rest - whole * right
    if same(rest, 0) or within(rest, right):
        return quotient if kind == "//" else rest
    if bounds(rest)[0] < 0 or len(terms(right)) > 1:
        quotient, rest = 0, left
    part = (
        _divide_rest(rest, right, kind) if isinstance(right, int) and right > 0 else _term(kind, rest, right)
    )
    return quotient + part if kind == "//" else part


def _divide_rest(left: Size, right: int, kind: str) -> Size:
    inner = sole_atom(left)
    if isinstance(inner, Term) and inner.kind == kind and isinstance(inner.right, int) and inner.right > 0:
        if kind == "//":
            return inner.left // (inner.right * right)
        if inner.right % right == 0:
            return inner.left % right
    # With 0 <= fine < unit, (unit * coarse + fine) // (unit * n) is coarse // n.
    units = {math.gcd(factor, right) for monomial, factor in terms(left).items() if monomial}
    for unit in sorted(units - {1, right}, reverse=True):
        coarse = polynomial({m: f // unit for m, f in terms(left).items() if f % unit == 0 or not m})
        if within(fine := left - coarse * unit, unit):
            return coarse // (right // unit) if kind == "//" else coarse % (right // unit) * unit + fine
    return _term(kind, left, right)


class Sym:
    """An integer that is not known until a call. It is no `int`, so pinning it never goes unnoticed."""

    __slots__ = ("_bounds", "_hash", "_symbols", "terms")
    # Makes `array * size` come to us, rather than build an array of objects.
    __array_priority__ = 1000

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[float, float] | None = None
        self._symbols: frozenset[Symbol] | None = None

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _add(a, b, -1), operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _divide(a, b, "//"), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: _divide(a, b, "%"), operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __pow__, __rpow__ = _arithmetic(None, operator.pow)
    __lt__ = _arithmetic(lambda a, b: _decide(a - b, "<"), operator.lt)[0]
    __gt__ = _arithmetic(lambda a, b: _decide(b - a, "<"), operator.gt)[0]
    __le__ = _arithmetic(lambda a, b: not _decide(b - a, "<"), operator.le)[0]
    __ge__ = _arithmetic(lambda a, b: not _decide(a - b, "<"), operator.ge)[0]

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, Sym | int | np.integer):
            return same(self, other) or _decide(self - other, "==")
        return int(self) == other if isinstance(other, float) else NotImplemented

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        present = _present(self)
        _decide(self - present, "==")
        return present

    def __hash__(self) -> int:
        if self._hash is None:
            # Doubled, because Python hashes -1 and -2 alike.
            self._hash = hash(frozenset((monomial, 2 * factor) for monomial, factor in self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        return render(self, _NAME)


Size: TypeAlias = int | Sym
_APPLY: dict[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


def render(size: Size, spell: Callable[[Atom], str]) -> str:
    """The polynomial as text that both Python and C read, in an order that does not vary."""
    parts = sorted(
        (not monomial, [spell(atom) for atom in monomial], f) for monomial, f in terms(size).items()
    )
    text = ""
    for _, atoms, factor in parts:
        product = " * ".join(atoms if abs(factor) == 1 and atoms else [*atoms, str(abs(factor))])
        text += (
            f" {'-' if factor < 0 else '+'} {product}" if text else f"-{product}" if factor < 0 else product
        )
    return text or "0"


def same(left: Any, right: Any) -> bool:
    """Whether two sizes are the same expression. Unlike ==, this assumes nothing."""
    if isinstance(left, Sym):
        return isinstance(right, Sym) and left.terms == right.terms
    return not isinstance(right, Sym) and left == right


def same_shape(left: tuple[Any, ...], right: tuple[Any, ...]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def symbols(size: Size) -> frozenset[Symbol]:
    if not isinstance(size, Sym):
        return frozenset()
    if size._symbols is None:
        size._symbols = frozenset().union(*(atom.symbols for monomial in size.terms for atom in monomial))
    return size._symbols


def hint(size: Size) -> int | None:
    """The value in the call being traced, without assuming it of later calls."""
    total = 0
    for monomial, factor in terms(size).items():
        for atom in monomial:
            if atom.hint is None:
                return None
            factor *= atom.hint
        total += factor
    return total


def _present(size: Size) -> int:
    present = hint(size)
    if present is None:
        raise Untraceable(f"the size {size} is not known")
    return present


def bounds(size: Size) -> tuple[float, float]:
    """The least and the greatest value that the size may take."""
    if not isinstance(size, Sym):
        return size, size
    if size._bounds is None:
        least: float = 0
        greatest: float = 0
        for monomial, factor in size.terms.items():
            low: float = factor
            high: float = factor
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
                low, high = min(corners), max(corners)
            least, greatest = least + low, greatest + high
        size._bounds = least, greatest
    return size._bounds


def upper(size: Size) -> Size:
    """An upper bound in which loop indices are replaced by their ends, so that sizes can cancel."""
    total: Size = 0
    for monomial, factor in terms(size).items():
        part: Size = factor
        monotonic = all(atom.low >= 0 for atom in monomial)
        for atom in monomial:
            if monotonic and atom.limit is not None and atom.hint is None:
                part *= atom.limit - 1 if factor > 0 else int(atom.low)
            else:
                part *= Sym({(atom,): 1})
        total += part
    return total


def below(left: Size, right: Size) -> bool:
    """Whether left < right whatever the symbols are."""
    gap = left - right
    return bounds(gap)[1] < 0 or (isinstance(gap, Sym) and bounds(upper(gap))[1] < 0)


def within(index: Size, extent: Size) -> bool:
    """Whether 0 <= index < extent whatever the symbols are."""
    return below(-1, index) and below(index, extent)


def _decide(gap: Size, relation: str) -> bool:
    low, high = bounds(gap)
    if high < 0 or low > 0 or low == high or (low == 0 and relation == "<"):
        return RELATIONS[relation](low if low >= 0 else high, 0)
    assert isinstance(gap, Sym)
    holds = RELATIONS[relation](_present(gap), 0)
    guards = next(iter(symbols(gap))).guards
    assert guards is not None
    guards.assumed[gap, relation] = holds
    return holds


def minimum(left: Size, right: Size) -> Size:
    """The smaller one: by a guard where the present values are known, and as a term otherwise."""
    if hint(left - right) is not None:
        return left if left < right else right
    return left if below(left, right + 1) else right if below(right, left + 1) else _term("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    """The larger one; see `minimum`."""
    if hint(left - right) is not None:
        return right if left < right else left
    return right if below(left, right + 1) else left if below(right, left + 1) else _term("max", left, right)


@overload
def ceil_div(left: int, right: int) -> int: ...
@overload
def ceil_div(left: Size, right: Size) -> Size: ...
def ceil_div(left: Size, right: Size) -> Size:
    return (left + right - 1) // right


def product(sizes: Iterable[Any]) -> Size:
    return math.prod(sizes)


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    """The size with some symbols replaced, and simplified again."""
    if values.keys().isdisjoint(symbols(size)):
        return size
    total: dict[Monomial, int] = {}
    for monomial, factor in terms(size).items():
        part: Size = 1
        for atom in monomial:
            replaced = values.get(atom) if isinstance(atom, Symbol) else _substitute_term(atom, values)
            replaced = Sym({(atom,): 1}) if replaced is None else replaced
            part = replaced if len(monomial) == 1 else part * replaced
        for new, scale in terms(part).items():
            total[new] = total.get(new, 0) + factor * scale
    return polynomial(total)


def _substitute_term(term: Atom, values: Mapping[Symbol, Size]) -> Size | None:
    if not isinstance(term, Term) or term.symbols.isdisjoint(values):
        return None
    apply = {"min": minimum, "max": maximum}.get(term.kind, _APPLY[term.kind])
    return apply(substitute(term.left, values), substitute(term.right, values))


def evaluator(sizes: Iterable[Size], names: Iterable[Symbol]) -> Callable[..., list[int]]:
    """A quick function from the values of `names` to those of `sizes`."""
    parameters = ", ".join(symbol.name for symbol in names)
    # Only our own symbol names and integers enter this text.
    return eval(f"lambda {parameters}: [{', '.join(map(repr, sizes))}]")
