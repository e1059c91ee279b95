"""Einsum, as diagonals, sums and batched matrix products."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.shapes import agree
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array, Size
from onnx_exec.kernels.ops.registry import op

TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass
class Operand:
    """A tensor with a label for each axis: a letter, or for an ellipsis its distance from the last axis."""

    values: Array
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.values.shape[self.labels.index(label)]

    def arranged(self, labels: Sequence[str]) -> Array:
        return self.values.transpose([self.labels.index(label) for label in labels])

    def summed_to(self, kept: Sequence[str]) -> "Operand":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        values = self.values.sum(axes, dtype=self.values.dtype) if axes else self.values
        return Operand(values, [label for label in self.labels if label in kept])


def _labels(term: str, ellipsis_rank: int) -> list[str]:
    match = TERM.fullmatch(term)
    if not match:
        raise ValueError(f"{term!r} is not a term of letters with at most one ellipsis")
    before, ellipsis, after = match.groups()
    return [*before, *(str(n) for n in range(ellipsis_rank if ellipsis else 0, 0, -1)), *after]


def _operand(term: str, x: Array) -> Operand:
    """The labelled tensor, with the diagonal taken wherever a label repeats."""
    labels = _labels(term, x.ndim - len(term.replace("...", "")))
    if len(labels) != x.ndim:
        raise ValueError(f"the term {term!r} does not fit shape {x.shape}")
    for label in dict.fromkeys(labels):
        axes = [axis for axis, other in enumerate(labels) if other == label]
        if len(axes) > 1:
            for axis in axes:
                agree(x.shape[axes[0]], x.shape[axis], f"the sizes labelled {label}")
            diagonal = (xp.arange(x.shape[axes[0]]),) * len(axes)
            x = xp.index(np.moveaxis(x, axes, range(len(axes))), diagonal)
            labels = [label, *(other for other in labels if other != label)]
    return Operand(x, labels)


def _contract(a: Operand, b: Operand, kept: Sequence[str]) -> Operand:
    a, b = a.summed_to([*kept, *b.labels]), b.summed_to([*kept, *a.labels])
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    inner_shape = xp.broadcast_shapes(*([side.size(label) for label in inner] for side in (a, b)))

    def matrices(side: Operand, other: Operand) -> tuple[Array, list[str]]:
        own = [label for label in side.labels if label not in other.labels]
        leading, rows = [side.size(label) for label in batch], [side.size(label) for label in own]
        values = xp.broadcast_to(side.arranged([*batch, *own, *inner]), [*leading, *rows, *inner_shape])
        return values.reshape([*leading, sizes.product(rows), sizes.product(inner_shape)]), own

    (left, rows), (right, columns) = matrices(a, b), matrices(b, a)
    right = np.swapaxes(right, -1, -2)
    product = xp.matmul(left, right) if inner else left * right
    shape = [*product.shape[:-2], *map(a.size, rows), *map(b.size, columns)]
    return Operand(product.reshape(shape), [*batch, *rows, *columns])


@op("Einsum", 12, widen=True)
def einsum(*inputs: Array, equation: str) -> Array:
    """Operands are contracted from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise ValueError(f"{equation!r} has {len(terms)} terms for {len(inputs)} inputs")
    operands = [_operand(term, x) for term, x in zip(terms, inputs)]
    known = {label for operand in operands for label in operand.labels}
    if not arrow:
        once = (letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())
        right = "..." + "".join(sorted(once))
    output = _labels(right, sum(label.isdigit() for label in known))
    if len(known.intersection(output)) != len(output):
        raise ValueError(f"the output of {equation!r} repeats a label, or has one that no input has")

    result, *rest = operands
    for n, operand in enumerate(rest, 1):
        needed_later = [label for later in rest[n:] for label in later.labels]
        result = _contract(result, operand, [*output, *needed_later])
    return result.summed_to(output).arranged(output)
