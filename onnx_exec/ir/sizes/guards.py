"""Questions about symbolic sizes: settled from bounds, or answered for the present call and recorded."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from onnx_exec.ir.sizes.polynomials import Polynomial, bounds, hint, symbols

if TYPE_CHECKING:
    from onnx_exec.ir.sizes.arithmetic import Size, Sym

RELATIONS = {"==": operator.eq, "<": operator.lt}


class Untraceable(Exception):
    """The work needs real arrays, so it has to run on the host."""


class Guards:
    """What tracing assumed of its symbols: (size, relation to zero) and whether that held."""

    def __init__(self) -> None:
        self.assumed: dict[tuple[Sym, str], bool] = {}


def present_value(size: Size) -> int:
    present = hint(size)
    if present is None:
        raise Untraceable(f"the size {size} is not known")
    return present


def decide(gap: Size, relation: str) -> bool:
    """Whether `gap` stands in this relation to zero."""
    low, high = bounds(gap)
    if high < 0 or low > 0 or low == high or (low == 0 and relation == "<"):
        return RELATIONS[relation](low if low >= 0 else high, 0)
    assert isinstance(gap, Polynomial)
    holds = RELATIONS[relation](present_value(gap), 0)
    guards = next(iter(symbols(gap))).guards
    assert guards is not None
    guards.assumed[gap, relation] = holds
    return holds
