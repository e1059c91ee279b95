"""Prints a call of a user's function. It takes scalars, so a vector is handed over lane by lane."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx_exec.kernels.opencl.expr import Dense, UserCall
from onnx_exec.kernels.opencl.functions import c_type

if TYPE_CHECKING:
    from onnx_exec.kernels.opencl.printer import Printer


def print_user_call(code: Printer, x: UserCall) -> tuple[str, int]:
    """The result's name and width."""
    code.helpers[x.source.text] = x.source.text
    width, lane, arguments = 1, code.name("lane"), []
    for arg in x.args:
        if isinstance(arg, Dense):
            shape = code.name("shape")
            code.line(f"const int {shape}[] = {{{', '.join(map(code.text, arg.shape or [1]))}}};")
            arguments += [code.at(arg.buffer, 0), shape]
        elif (value := code.value(arg)).width == 1:
            arguments.append(value.text)
        else:
            width, lanes = value.width, code.name("lanes")
            code.line(f"{c_type(arg.dtype)} {lanes}[{width}];")
            code.line(f"vstore{width}({value.text}, 0, {lanes});")
            arguments.append(f"{lanes}[{lane}]")
    call = f"{x.source.name}({', '.join(arguments)})"
    if width > 1:
        results = code.name("lanes")
        code.line(f"{c_type(x.dtype)} {results}[{width}];")
        code.line(f"for (int {lane} = 0; {lane} < {width}; {lane}++) {results}[{lane}] = {call};")
        call = f"vload{width}(0, {results})"
    return code.let(c_type(x.dtype, width), call), width
