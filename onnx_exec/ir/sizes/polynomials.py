"""The form of a symbolic size, and what can be read off it without assuming anything."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_exec.ir.sizes.arithmetic import Atom, Size, Symbol

type Monomial = tuple[Atom, ...]
BY_NAME = operator.attrgetter("name")


class Polynomial:
    """The coefficient of each product of atoms. `Sym` adds the operators."""

    __slots__ = ("_bounds", "_hash", "_symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[float, float] | None = None
        self._symbols: frozenset[Symbol] | None = None


def terms(size: Size) -> dict[Monomial, int]:
    """The coefficient of each monomial; the constant is that of the empty one."""
    return size.terms if isinstance(size, Polynomial) else {(): size} if size else {}


def render(size: Size, spell: Callable[[Atom], str]) -> str:
    """The polynomial as text that both Python and C read, in an order that does not vary."""
    parts = sorted(
        (not monomial, [spell(atom) for atom in monomial], f) for monomial, f in terms(size).items()
    )
    text = ""
    for _, atoms, factor in parts:
        product = " * ".join(atoms if abs(factor) == 1 and atoms else [*atoms, str(abs(factor))])
        plus, minus = (" + ", " - ") if text else ("", "-")
        text += (minus if factor < 0 else plus) + product
    return text or "0"


def same(left: Any, right: Any) -> bool:
    """Whether two sizes are the same expression. Unlike ==, this assumes nothing."""
    if isinstance(left, Polynomial):
        return isinstance(right, Polynomial) and left.terms == right.terms
    return not isinstance(right, Polynomial) and left == right


def same_shape(left: tuple[Any, ...], right: tuple[Any, ...]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def symbols(size: Size) -> frozenset[Symbol]:
    if not isinstance(size, Polynomial):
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


def bounds(size: Size) -> tuple[float, float]:
    """The least and the greatest value that the size may take."""
    if not isinstance(size, Polynomial):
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
