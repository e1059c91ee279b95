"""Squares of floats, a vector wide, which are transposed in registers."""

from onnx_exec.ir.indexing import Axis
from onnx_exec.ir.sizes import Size
from onnx_exec.kernels.opencl.expr import Expr
from onnx_exec.kernels.opencl.printer import Printer

# An axis, and the first of the indices along it.
Side = tuple[Axis, Size]

# Each round moves one bit of a row's number into the lane's, and one of the lane's into the row's.
_TRANSPOSE = """INLINE void transpose(float{width} *rows) {{
    #pragma unroll
    for (int bit = 1; bit < {width}; bit *= 2) {{
        float{width} next[{width}];
        #pragma unroll
        for (int n = 0; n < {width} / 2; n++) {{
            next[n] = (float{width})(rows[2 * n].even, rows[2 * n + 1].even);
            next[n + {width} / 2] = (float{width})(rows[2 * n].odd, rows[2 * n + 1].odd);
        }}
        #pragma unroll
        for (int n = 0; n < {width}; n++) rows[n] = next[n];
    }}
}}"""


def square(code: Printer, x: Expr, rows: Side, lanes: Side, turned: bool) -> str:
    """A private array of vectors of `x`. If `turned`, `x` is evaluated with vectors along the rows."""
    width, array = code.target.width, code.name("square")
    (axis, first), along = (lanes, rows) if turned else (rows, lanes)
    code.line(f"float{width} {array}[{width}];")
    with code.loop("i", width) as i, code.bind({axis: first + i}), code.vector(*along, width):
        code.line(f"{array}[{code.text(i)}] = {code.spread(x)};")
    if turned:
        code.helpers["transpose"] = _TRANSPOSE.format(width=width)
        code.line(f"transpose({array});")
    return array
