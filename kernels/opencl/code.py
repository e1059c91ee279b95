"""Indented statements of one device function, with its integers and its pointers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from onnx_exec.ir import indexing, sizes
from onnx_exec.ir.indexing import Axis
from onnx_exec.ir.sizes import Atom, Size, Symbol, Term
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import Condition
from onnx_exec.kernels.opencl.functions import memory_type
from onnx_exec.kernels.opencl.steps import Kernel, Operand
from onnx_exec.kernels.opencl.target import Target

# Every pointer that a kernel takes is a multiple of this many elements into its buffer.
ALIGNMENT = 16
_FLOOR_DIV = "INLINE int floor_div(int a, int b) {\n    return a / b - (a % b != 0 && (a < 0) != (b < 0));\n}"


class Code:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.helpers: dict[str, str] = {}
        self._lines: list[str] = []
        # What each open block has already computed.
        self._scopes: list[dict[Any, Any]] = [{}]
        self._names: Counter[str] = Counter()
        self._offsets: dict[Buffer, tuple[str, int]] = {}
        self._cursors: dict[Buffer, str] = {}
        self._scratch_bytes: Size = 0
        self._written: set[Buffer] = set()
        self._symbols: set[Symbol] = set()

    def line(self, text: str) -> None:
        self._lines.append("    " * len(self._scopes) + text)

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def name(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}_{self._names[stem]}"

    def recall(self, key: Any) -> Any:
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        return None

    def remember(self, key: Any, value: Any) -> None:
        self._scopes[-1][key] = value

    def let(self, c_type: str, text: str, stem: str = "v", reuse: bool = True) -> str:
        """A constant with this value; the same text gives the same constant while it is in scope."""
        name = self.recall((c_type, text)) if reuse else None
        if name is None:
            name = self.name(stem)
            self.line(f"const {c_type} {name} = {text};")
            self.remember((c_type, text), name)
        return name

    def text(self, size: Size) -> str:
        """An integer polynomial in C."""
        return sizes.render(size, self._spell)

    def _spell(self, atom: Atom) -> str:
        if not isinstance(atom, Term):
            if isinstance(atom, Symbol) and atom.hint is not None:
                self._symbols.add(atom)
            return atom.name
        left, right = self.text(atom.left), self.text(atom.right)
        if atom.kind.isalpha():
            return f"{atom.kind}({left}, {right})"
        left, right = (
            part if part.isidentifier() or part.isdigit() else f"({part})" for part in (left, right)
        )
        if sizes.bounds(atom.left)[0] >= 0 and sizes.bounds(atom.right)[0] >= 0:
            return f"(int)((uint){left} {atom.kind[0]} {right})"
        self.helpers["floor_div"] = _FLOOR_DIV
        quotient = f"floor_div({left}, {right})"
        return quotient if atom.kind == "//" else f"({left} - {quotient} * {right})"

    def integer(self, stem: str, value: Size | str, limit: Size | None = None) -> Size:
        """A named index in [0, limit), so that a division is written, and done, once."""
        if isinstance(value, int) or (
            not isinstance(value, str) and isinstance(sizes.sole_atom(value), Symbol)
        ):
            return value
        if limit is not None and sizes.same(limit, 1):
            return 0
        name = self.name(stem)
        self.line(f"const int {name} = {value if isinstance(value, str) else self.text(value)};")
        return Symbol(name, 0, limit).size

    def moved_inside(self, stem: str, start: Size, length: Size, extent: Size) -> Size:
        """The start of a piece of `length`. One that would pass the end overlaps the piece before instead."""
        last = extent - length
        return self.integer(
            stem, start if sizes.same(extent % length, 0) else sizes.minimum(start, last), last + 1
        )

    def decode(self, flat: Size, axes: Sequence[Axis]) -> dict[Symbol, Size]:
        """The index along each axis of a row-major position among them."""
        index = indexing.unflatten(flat, [axis.extent for axis in axes])
        return {axis: self.integer(axis.name, at, axis.extent) for axis, at in zip(axes, index, strict=True)}

    def decode_tile(self, grid: Sequence[Axis]) -> dict[Symbol, Size]:
        return self.decode(Symbol("tile", 0, indexing.count(grid)).size, grid)

    @contextmanager
    def loop(
        self,
        stem: str,
        stop: Size,
        start: Size = 0,
        step: int = 1,
        limit: Size | None = None,
        unroll: int = 0,
        hot: bool = False,
    ) -> Iterator[Size]:
        """A for loop, whose index stays below `limit`, or else `stop`. `unroll` is a factor to ask for.

        The compiler keeps the variables of a `hot` loop in registers before those of any other.
        """
        if isinstance(span := stop - start, int) and 0 < span <= step:
            with self.block():
                yield start
            return
        name = self.name(stem)
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        advance = f"{name}++" if step == 1 else f"{name} += {step}"
        test = f"{name} < {self.text(stop)}"
        test = f"__builtin_expect({test}, 1)" if hot else test
        with self.block(f"for (int {name} = {self.text(start)}; {test}; {advance})"):
            yield Symbol(name, 0, stop if limit is None else limit).size

    def tests(self, conditions: Sequence[Condition]) -> list[str] | None:
        """The C tests that the conditions still need, or None if they cannot all hold."""
        found = []
        for index, extent in conditions:
            if sizes.below(index, 0) or sizes.below(extent - 1, index):
                return None
            if not sizes.below(-1, index):
                found.append(f"{self.text(index)} >= 0")
            if not sizes.below(index, extent):
                found.append(f"{self.text(index)} < {self.text(extent)}")
        return list(dict.fromkeys(found))

    def when(self, conditions: Sequence[Condition]) -> AbstractContextManager[None]:
        """A block that runs only where the conditions hold."""
        tests = self.tests(conditions)
        return self.block("" if tests == [] else f"if ({' && '.join(tests or ['0'])})")

    def on_new_run(self, length: Size) -> AbstractContextManager[None]:
        """A block for what `length` consecutive tiles share: it is skipped if the previous tile did it."""
        run = self.text(length)
        return self.block("" if run == "1" else f"if (previous < 0 || previous / ({run}) != tile / ({run}))")

    def pointer(self, buffer: Buffer, address: Size, written: bool = False) -> tuple[str, Size]:
        """The parameter that points into a buffer, and the address counted from there."""
        if buffer in self._cursors:
            return self._cursors[buffer], address
        if buffer not in self._offsets:
            offset = max(sizes.terms(address).get((), 0), 0) // ALIGNMENT * ALIGNMENT
            self._offsets[buffer] = f"p{len(self._offsets)}", offset
        if written:
            self._written.add(buffer)
        name, offset = self._offsets[buffer]
        return name, address - offset

    def at(self, buffer: Buffer, address: Size, written: bool = False) -> str:
        """A pointer to one element, in C."""
        name, address = self.pointer(buffer, address, written)
        # Added last and by itself, the constant becomes part of the instruction.
        constant = sizes.terms(address).get((), 0)
        pointer = name if sizes.same(address, constant) else f"{name} + ({self.text(address - constant)})"
        return f"{pointer} {'-' if constant < 0 else '+'} {abs(constant)}" if constant else pointer

    def cursor(self, stem: str, dtype: np.dtype, start: str, written: bool = False) -> Buffer:
        """A pointer variable, which loads and stores take as they do a buffer."""
        buffer = Buffer(dtype, 0, inexact=True)
        self._cursors[buffer] = self.name(stem)
        self.line(
            f"global {'' if written else 'const '}{memory_type(dtype)} *{self._cursors[buffer]} = {start};"
        )
        return buffer

    def is_cursor(self, buffer: Buffer) -> bool:
        return buffer in self._cursors

    def advance(self, cursor: Buffer, elements: Size) -> None:
        self.line(f"{self._cursors[cursor]} += {self.text(elements)};")

    def scratch(self, stem: str, dtype: np.dtype, elements: Size) -> Buffer:
        """Memory of this work-group's own, which keeps its contents from one tile to the next."""
        start = self._scratch_bytes
        self._scratch_bytes += sizes.ceil_div(elements * dtype.itemsize, 64) * 64
        return self.cursor(
            stem, dtype, f"(global {memory_type(dtype)} *)(scratch + {self.text(start)})", True
        )

    def kernel(self, label: str, tiles: Size, local_bytes: int = 0) -> Kernel:
        operands = [Operand(buffer, at, buffer in self._written) for buffer, (_, at) in self._offsets.items()]
        body, symbols = "\n".join(self._lines), frozenset(self._symbols)
        return Kernel(label, body, operands, tiles, self.helpers, symbols, self._scratch_bytes, local_bytes)
