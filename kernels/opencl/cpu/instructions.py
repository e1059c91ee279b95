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


def _is_native(target: Target) -> str:
    """A preprocessor test. A driver that does not know the CPU may compile for an older one."""
    if "emulated" in target.features:
        return "0"
    return "defined(__AVX512F__)" if target.width == 16 else "defined(__AVX2__)"


def attributes(target: Target) -> str:
    """Defines TARGETED, for each function below the entry point.

    PoCL 4 to 6 inline its built-in functions into one with more instruction sets only if told to flatten it.
    """
    # Unless told, LLVM splits AVX-512 vectors in two, and the sums no longer fit in the registers.
    plain = "#define TARGETED" + " __attribute__((min_vector_width(512)))" * (target.width == 16)
    names = ",".join(name for flag, name in EXTENSIONS.items() if flag in target.features)
    if not names:
        return plain
    extended = f'{plain} __attribute__((flatten, target("{names}")))'
    return f"#if {_is_native(target)}\n{extended}\n#else\n{plain}\n#endif"


def include_macros(code: Code) -> None:
    if "WIDTH" not in code.helpers:
        native, emulated = ((files(__package__) / name).read_text() for name in ("x86.cl", "emulated.cl"))
        choice = f"#if {_is_native(code.target)}\n{native}#else\n{emulated}#endif"
        code.helpers["WIDTH"] = f"#define WIDTH {code.target.width}\n{choice}"
