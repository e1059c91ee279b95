"""Operators that users add."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from onnx_exec.converters.onnx_schemas import NEWEST_OPSETS, canonical
from onnx_exec.errors import InputError
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.ops.registry import Function, op


def register_operator(
    name: str, *, domain: str, since: int = 1, widen: bool = False, host_only: bool = False
) -> Callable[[Function], Function]:
    """A decorator that makes a function of arrays the meaning of an operator, in every later session.

    Inputs are positional and attributes are keywords. The function is compiled for OpenCL if all that
    it does can be traced, and runs on the host otherwise. With `host_only`, it only ever sees real arrays.
    With `widen`, float16 and bfloat16 inputs arrive as float32, and the results are narrowed again.
    """
    if canonical(domain) in NEWEST_OPSETS:
        raise InputError(
            f"The domain {domain!r} belongs to the ONNX standard. Register {name!r} in a domain of your own, "
            "such as 'com.example'."
        )
    if since < 1:
        raise InputError(f"`since` is the first opset of {domain!r} that has {name!r}, so it is at least 1.")

    def register(function: Function) -> Function:
        @wraps(function)
        def on_host(*inputs: Any, **attributes: Any) -> Any:
            if xp.is_traced(inputs):
                raise xp.Untraceable("it was registered as host_only")
            return function(*inputs, **attributes)

        op(name, since, domain=domain, widen=widen)(on_host if host_only else function)
        return function

    return register
