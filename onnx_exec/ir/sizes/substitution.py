"""Sizes with values put in for their symbols."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from onnx_exec.ir.sizes.arithmetic import APPLY, Atom, Size, Symbol, Term, maximum, minimum, polynomial
from onnx_exec.ir.sizes.polynomials import Monomial, symbols, terms


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    """The size with some symbols replaced, and simplified again."""
    if values.keys().isdisjoint(symbols(size)):
        return size
    total: dict[Monomial, int] = {}
    for monomial, factor in terms(size).items():
        part: Size = 1
        for atom in monomial:
            replaced = values.get(atom) if isinstance(atom, Symbol) else _substitute_term(atom, values)
            replaced = atom.size if replaced is None else replaced
            part = replaced if len(monomial) == 1 else part * replaced
        for new, scale in terms(part).items():
            total[new] = total.get(new, 0) + factor * scale
    return polynomial(total)


def _substitute_term(term: Atom, values: Mapping[Symbol, Size]) -> Size | None:
    if not isinstance(term, Term) or term.symbols.isdisjoint(values):
        return None
    apply = {"min": minimum, "max": maximum}.get(term.kind, APPLY[term.kind])
    return apply(substitute(term.left, values), substitute(term.right, values))


def evaluator(sizes: Iterable[Size], names: Iterable[Symbol]) -> Callable[..., list[int]]:
    """A quick function from the values of `names` to those of `sizes`."""
    parameters = ", ".join(symbol.name for symbol in names)
    # Only our own symbol names and integers enter this text.
    return eval(f"lambda {parameters}: [{', '.join(map(repr, sizes))}]")
