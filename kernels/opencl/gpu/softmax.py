"""Attention's softmax, kept up in registers as blocks of keys go by."""

import numpy as np

from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.kernels.opencl.expr import Call, Const, Expr
from onnx_exec.kernels.opencl.gpu.fragments import Fragments, Warps
from onnx_exec.kernels.opencl.gpu.matrices import output_spots
from onnx_exec.kernels.opencl.gpu.printer import BARRIER, lane, vector
from onnx_exec.kernels.opencl.printer import Printed
from onnx_exec.kernels.opencl.steps import Attention


def local_bytes(warps: Warps) -> int:
    """What warps need to merge their results, if they divide the keys among them."""
    return warps.partial_bytes + 8 * warps.depth * warps.height if warps.depth > 1 else 0


def _held(array: str, fragments: int, row: int) -> list[str]:
    """The elements of an array of fragments that lie in one of a lane's two rows."""
    return [f"{array}[{4 * n + 2 * row + e}]" for n in range(fragments) for e in (0, 1)]


def _without_zero_mask(score: Expr) -> Expr:
    """Exporters leave masks that hide nothing."""
    if isinstance(score, Call) and score.function == "add":
        scores, mask = score.args
        return scores if isinstance(mask, Const) and mask.value == 0 else score
    return score


class Softmax:
    """`rows` are the indices of this lane's two queries. The template fills the array `scores`."""

    def __init__(self, step: Attention, sums: Fragments, rows: list[dict[Symbol, Size]]) -> None:
        self.step, self.sums, self.rows, self.code = step, sums, rows, sums.code
        self.score = _without_zero_mask(step.score)
        self.code.line("float top[2] = {-INFINITY, -INFINITY}, total[2] = {0}, peak[2], other[2];")

    def take(self, first: Size, keys: int) -> None:
        """Turn a block's products into powers, and rescale what was summed under an earlier maximum."""
        code, scores = self.code, [_held("scores", keys // 8, row) for row in range(2)]
        for n in range(keys // 8):
            for row, held in zip(self.rows, scores):
                self._score(row, first + 8 * n + self.sums.quad * 2, held[2 * n : 2 * n + 2])
        for r, held in enumerate(scores):
            code.line(f"peak[{r}] = top[{r}];")
            for even, odd in zip(held[::2], held[1::2]):
                code.line(f"peak[{r}] = fmax(peak[{r}], fmax({even}, {odd}));")
        self._across_quad("peak", "fmax({}, {})")
        for r, held in enumerate(scores):
            base = code.let("float", f"fmax(peak[{r}], -FLT_MAX)", reuse=False)
            fade = code.let("float", f"quick_exp(top[{r}] - {base})")
            code.line(f"top[{r}] = peak[{r}];")
            for score in held:
                code.line(f"{score} = quick_exp({score} - {base});")
            code.line(
                f"total[{r}] = total[{r}] * {fade} + ({' + '.join(held[::2])}) + ({' + '.join(held[1::2])});"
            )
            # Unless a weight needs the total, the compiler puts the additions off and keeps all the powers.
            code.line(f"{held[-1]} += 0 * total[{r}];")
            if not isinstance(first, int) or first:
                code.line(" ".join(f"{x} *= {fade};" for x in _held("sums", self.sums.warps.n, r)))

    def weights(self, n: int, dtype: np.dtype) -> Printed:
        """The powers of the block's keys from 16 n on, as a fragment."""
        return self.code.pack([f"scores[{8 * n + e}]" for e in range(8)], dtype)

    def _score(self, row: dict[Symbol, Size], key: Size, pair: list[str]) -> None:
        code, step, scores = self.code, self.step, iter(pair)
        for spot in output_spots(code, row, [], step.key, key, 2):
            held = [next(scores) for _ in range(spot.width)]
            code.preload(self.score, [spot], weights=False)
            with code.visit(spot), code.block():
                product = code.let(f"float{spot.width}".rstrip("1"), vector("float", held))
                code.define(step.product, Printed(product, spot.width))
                value = code.value(self.score)
                for e, name in enumerate(held):
                    outside = f"!({' && '.join(spot.tests)}) ? -INFINITY : " if spot.tests else ""
                    code.line(f"{name} = {outside}{lane(value, e)};")

    def _across_quad(self, array: str, combine: str) -> None:
        for mask in (1, 2):
            self.code.line(f"SHUFFLE(other, {array}, 2, {mask});")
            for r in range(2):
                self.code.line(f"{array}[{r}] = {combine.format(f'{array}[{r}]', f'other[{r}]')};")

    def normalise(self) -> None:
        """Divide by the whole row's total, so that the warps' sums only have to be added."""
        code, warps = self.code, self.sums.warps
        self._across_quad("total", "{} + {}")
        if warps.depth > 1:
            code.line(f"local float2 *notes = (local float2 *)(shared + {warps.partial_bytes});")
            with code.block(f"if ({code.text(self.sums.quad)} == 0)"):
                for r, row in enumerate(self.sums.rows()):
                    at = code.text(row * warps.depth + self.sums.share)
                    code.line(f"notes[{at}] = (float2)(top[{r}], total[{r}]);")
            code.line(BARRIER)
        for r, row in enumerate(self.sums.rows()):
            own, whole = "1", f"total[{r}]"
            if warps.depth > 1:
                notes = [
                    code.let("float2", f"notes[{code.text(row * warps.depth + n)}]")
                    for n in range(warps.depth)
                ]
                base = "-FLT_MAX"
                for note in notes:
                    base = code.let("float", f"fmax({base}, {note}.x)")
                own = f"quick_exp(top[{r}] - {base})"
                whole = code.let(
                    "float", " + ".join(f"{note}.y * quick_exp({note}.x - {base})" for note in notes)
                )
            scale = code.let("float", f"{own} * quick_inverse({whole})")
            keep = f"!({whole} > 0) ? 0 : " if self.step.zero_masked else ""
            code.line(" ".join(f"{held} = {keep}{held} * {scale};" for held in _held("sums", warps.n, r)))
