"""Lets a CPU's kernels use the instruction sets of their target by name."""

from importlib.resources import files

from onnx_exec.kernels.opencl.code import Code
from onnx_exec.kernels.opencl.target import Target

# Linux's name of each instruction set that goes beyond what a driver compiles for, and clang's.
EXTENSIONS = {
    "avx_vnni": "avxvnni",
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "amx_bf16": "amx-bf16",
    "amx_int8": "amx-int8",
}


def attributes(target: Target) -> str:
    """For each function, and for the entry point too, into which some drivers inline them all."""
    # Unless told, LLVM splits AVX-512 vectors in two, and the sums no longer fit in the registers.
    found = ["min_vector_width(512)"] if target.width == 16 else []
    names = [name for flag, name in EXTENSIONS.items() if flag in target.features]
    if names and "emulated" not in target.features:
        found.append(f'target("{",".join(names)}")')
    return f"__attribute__(({', '.join(found)})) " if found else ""


def include_macros(code: Code) -> None:
    if "WIDTH" not in code.helpers:
        macros = files(__package__) / ("emulated.cl" if "emulated" in code.target.features else "x86.cl")
        code.helpers["WIDTH"] = f"#define WIDTH {code.target.width}\n{macros.read_text().rstrip()}"
