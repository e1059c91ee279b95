"""Arithmetic on symbolic sizes, which keeps them in a normal form."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

import numpy as np

from onnx_exec.ir.sizes.guards import Guards, decide, present_value
from onnx_exec.ir.sizes.polynomials import (
    BY_NAME,
    Monomial,
    Polynomial,
    bounds,
    hint,
    render,
    same,
    symbols,
    terms,
)

# What each kind of term computes.
APPLY: dict[str, Callable[..., Any]] = {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max}


class Atom:
    """A factor of a monomial. It lies in [low, high], and below `limit` where that is given."""

    __slots__ = ("high", "hint", "limit", "low", "name", "symbols")
    name: str
    low: float
    high: float
    limit: Size | None
    hint: int | None
    symbols: frozenset[Symbol]

    @property
    def size(self) -> Sym:
        return Sym({(self,): 1})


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
        self.hint = None if undefined else APPLY[kind](*hints)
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


def _term(kind: str, left: Size, right: Size) -> Size:
    term = Term(kind, left, right)
    return int(term.low) if term.low == term.high else term.size


def sole_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is just one."""
    if isinstance(size, Sym) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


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
            monomial = tuple(sorted(first + second, key=BY_NAME)) if first and second else first or second
            total[monomial] = total.get(monomial, 0) + a * b
    return polynomial(total)


def _long_division(left: Size, right: Size) -> tuple[Size, Size]:
    """A quotient and a rest, with left == quotient * right + rest."""
    lead, lead_factor = max(
        terms(right).items(), key=lambda item: (len(item[0]), list(map(BY_NAME, item[0])))
    )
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
            spelled = size + factor * (atom.left - atom.left // divisor * divisor - atom.size)
            if len(terms(spelled)) < len(terms(size)):
                return spelled
    return size


def _divide(left: Size, right: Size, kind: str) -> Size:
    """`left // right` or `left % right`, with whatever divides exactly taken out of the term."""
    if not (isinstance(left, Sym) or isinstance(right, Sym)):
        return APPLY[kind](left, right)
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
    if isinstance(right, int) and right > 0:
        part = _divide_rest(rest, right, kind)
    else:
        part = _term(kind, rest, right)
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


class Sym(Polynomial):
    """An integer that is not known until a call. It is no `int`, so pinning it never goes unnoticed."""

    __slots__ = ()
    # Makes `array * size` come to us, rather than build an array of objects.
    __array_priority__ = 1000

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _add(a, b, -1), operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _divide(a, b, "//"), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: _divide(a, b, "%"), operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __pow__, __rpow__ = _arithmetic(None, operator.pow)
    __lt__ = _arithmetic(lambda a, b: decide(a - b, "<"), operator.lt)[0]
    __gt__ = _arithmetic(lambda a, b: decide(b - a, "<"), operator.gt)[0]
    __le__ = _arithmetic(lambda a, b: not decide(b - a, "<"), operator.le)[0]
    __ge__ = _arithmetic(lambda a, b: not decide(a - b, "<"), operator.ge)[0]

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, Sym | int | np.integer):
            return same(self, other) or decide(self - other, "==")
        return int(self) == other if isinstance(other, float) else NotImplemented

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        present = present_value(self)
        decide(self - present, "==")
        return present

    def __hash__(self) -> int:
        if self._hash is None:
            # Doubled, because Python hashes -1 and -2 alike.
            self._hash = hash(frozenset((monomial, 2 * factor) for monomial, factor in self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        return render(self, BY_NAME)


type Size = int | Sym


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
                part *= atom.size
        total += part
    return total


def below(left: Size, right: Size) -> bool:
    """Whether left < right whatever the symbols are."""
    gap = left - right
    return bounds(gap)[1] < 0 or (isinstance(gap, Sym) and bounds(upper(gap))[1] < 0)


def within(index: Size, extent: Size) -> bool:
    """Whether 0 <= index < extent whatever the symbols are."""
    return below(-1, index) and below(index, extent)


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
