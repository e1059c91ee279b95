"""What a plan assumes of its inputs, and which of their sizes it leaves open.

A size is fixed when first seen. Once it has changed it becomes a symbol, and sizes that have always
changed together share one. The elements of small integer inputs that tracing reads are treated alike.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes, primitives, sizes
from onnx_exec.ir.graph import Value
from onnx_exec.ir.sizes import RELATIONS, Guards, Size, Symbol
from onnx_exec.ir.tensor import Tensor

# Sizes of 0 and 1 broadcast and vanish, so a symbol never stands for them.
LEAST_SYMBOL = 2
# An input, and the position of a number in its description: an axis, or below zero an element.
Slot = tuple[Value, int]


def describe(x: Any, read: bool) -> tuple[Hashable, tuple[int, ...]]:
    """The part of an input that a plan always depends on, and the numbers that it may leave open."""
    if not hasattr(x, "dtype"):
        return type(x).__name__, ()
    if not read:
        return (x.dtype, len(x.shape)), x.shape
    array = np.asarray(x)
    if array.size <= primitives.MAX_SIZES and array.dtype.kind in "iuf":
        elements = array.ravel().tolist()
        if all(abs(element) < 2**24 and element == int(element) for element in elements):
            return (array.dtype, array.shape, None), tuple(map(int, elements))
    return (array.dtype, array.shape, array.tobytes()), ()


class Signature:
    """Built up while a segment is traced; afterwards it says whether other inputs fit the plan."""

    def __init__(self, history: list[dict[Slot, int]]) -> None:
        self.history = history
        self.guards = Guards()
        self.symbols: list[Symbol] = []
        self.numbers: dict[Slot, int] = {}
        # Each input that was used: whether its elements were read, its fixed part, and its open numbers.
        self.inputs: dict[Value, tuple[bool, Hashable, list[int | Symbol]]] = {}
        self._shared: dict[tuple[int, ...], Symbol] = {}
        self._check: Callable[..., list[int]] | None = None

    def admit(self, value: Value, x: Any, read: bool) -> Any:
        """What stands for an input while tracing. If it is `read`, that has its elements."""
        kind, numbers = describe(x, read)
        found = [self._number((value, -1 - n if read else n), number) for n, number in enumerate(numbers)]
        self.inputs[value] = read, kind, found
        traced: list[Size] = [number.size if isinstance(number, Symbol) else number for number in found]
        if not hasattr(x, "dtype") or x.dtype == dtypes.STRING:
            return None
        if not read:
            return Tensor("input", [], x.dtype, traced)
        if any(isinstance(number, Symbol) for number in found):
            return primitives.from_sizes(np.array(traced, dtype=object).reshape(x.shape), x.dtype)
        return np.array(x)

    def _number(self, slot: Slot, number: int) -> int | Symbol:
        self.numbers[slot] = number
        past = (*(call.get(slot, number) for call in self.history), number)
        if number < LEAST_SYMBOL or len(set(past)) == 1:
            return number
        if past not in self._shared:
            self._shared[past] = Symbol(
                f"s{len(self.symbols)}", LEAST_SYMBOL, hint=number, guards=self.guards
            )
            self.symbols.append(self._shared[past])
        return self._shared[past]

    def match(self, env: Mapping[Value, Any]) -> list[int] | None:
        """The symbols' values for these inputs, or None if the plan does not hold for them."""
        values: dict[Symbol, int] = {}
        for value, (read, kind, expected) in self.inputs.items():
            found, numbers = describe(env[value], read)
            if found != kind:
                return None
            for number, wanted in zip(numbers, expected, strict=True):
                if isinstance(wanted, Symbol):
                    wanted = max(values.setdefault(wanted, number), LEAST_SYMBOL)
                if number != wanted:
                    return None
        arguments = [values[symbol] for symbol in self.symbols]
        assumed = self.guards.assumed
        self._check = self._check or sizes.evaluator([size for size, _ in assumed], self.symbols)
        try:
            results = zip(self._check(*arguments), assumed.items(), strict=True)
        except ZeroDivisionError:
            return None
        return (
            arguments if all(RELATIONS[test](gap, 0) == held for gap, ((_, test), held) in results) else None
        )
