"""Hopper's wgmma, with which four warps multiply 64 rows at once while they go on with other work.

Each width is an instruction of its own, so the macros are written on demand.
"""

import numpy as np

from onnx_exec.kernels.opencl.gpu.printer import NARROW, GpuPrinter

# The work-items of a warpgroup, and the rows and the depth of its product.
THREADS, ROWS, DEPTH = 128, 64, 16


def _macro(kind: str, width: int, held: bool) -> str:
    count = width // 2
    a = [f'"r"((a).{part})' for part in "xyzw"] if held else ['"l"(a)']
    sums, rest = ([f"%{n}" for n in range(*span)] for span in ((count,), (count, count + len(a))))
    left, transposed = (f"{{{', '.join(rest)}}}", "1") if held else (rest[0], "0, 0")
    return (
        f'__asm__ volatile(HOPPER "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} " \\\n'
        f'        "{{{", ".join(sums)}}}, {left}, %{count + len(a)}, " #adds ", 1, 1, {transposed};" \\\n'
        f"""        : {", ".join(f'"+f"((sums)[{n}])' for n in range(count))} \\\n"""
        f'        : {", ".join(a)}, "l"(b) : "memory")'
    )


def multiply(
    code: GpuPrinter,
    dtype: np.dtype,
    width: int,
    sums: str,
    a: str,
    b: str,
    held: bool = False,
    adds: bool = True,
) -> None:
    """Start a product of two operands that LINES_AT or BLOCKS_AT describe.

    If `a` is `held`, it is a fragment in registers, and `b` has its columns side by side, not its depths.
    """
    kind, family = NARROW[dtype], "WGMMA_HELD" if held else "WGMMA"
    name, emulated = f"{family}_{kind}_{width}", "emulated" in code.target.features
    body = f"{family}({kind}, {width}, sums, a, b, adds)" if emulated else _macro(kind, width, held)
    code.helpers[name] = f"#define {name}(sums, a, b, adds) \\\n    {body}"
    code.line(f"{name}({sums}, {a}, {b}, {int(adds)});")
