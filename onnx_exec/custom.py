"""Operators that users add."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, Signature
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnx_exec.converters.onnx_schemas import NEWEST_OPSETS, canonical
from onnx_exec.errors import InputError, UnsupportedError
from onnx_exec.ir import dtypes, primitives
from onnx_exec.ir.source import Source
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.opencl.functions import is_supported
from onnx_exec.kernels.ops.registry import op


def register_operator[Function: Callable[..., Any]](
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


def register_opencl_operator(
    name: str,
    *,
    domain: str,
    source: str,
    function: str,
    dtype: DTypeLike | None = None,
    attributes: Mapping[str, float] | None = None,
    shape: Callable[..., Sequence[Any]] | None = None,
    numpy: Callable[..., Any] | None = None,
    since: int = 1,
) -> None:
    """Make `function`, which the OpenCL C `source` defines, compute each element of an operator's output.

    It takes one element of each input, after broadcasting. With a `shape` rule, from the inputs' shapes to
    the output's, it takes the output's flat index and then a pointer and a shape for each input instead.
    The `attributes`, given with their defaults, come last. The output has `dtype`, or the first input's type.
    `numpy` is the same operator as array code, for when the node has to run on the host.
    """
    try:
        code = Source.isolated(function, source)
        declared = None if dtype is None else np.dtype(dtype)
        defaults = {key: _scalar_type(value).type(value) for key, value in (attributes or {}).items()}
        keywords = [Parameter(key, Parameter.KEYWORD_ONLY, default=value) for key, value in defaults.items()]
    except (TypeError, ValueError) as error:
        raise InputError(f"{name!r} cannot be registered: {error}.") from error
    if declared is not None and not is_supported(declared, doubles=True):
        raise InputError(f"OpenCL cannot compute {name!r} in {declared}. Use a float, an integer or bool.")

    def operator(*inputs: Any, **given: Any) -> Any:
        if any(x is None for x in inputs):
            raise ValueError("an operator in OpenCL C cannot have an input left out")
        scalars = {
            key: _attribute(key, given.get(key, value), value.dtype) for key, value in defaults.items()
        }
        values = {key: x.item() for key, x in scalars.items()}
        result = inputs[0].dtype if declared is None else declared
        inputs = tuple(x.astype(dtypes.widened(x.dtype), copy=False) for x in inputs)
        if xp.is_traced(inputs):
            whole = tuple(shape(*(x.shape for x in inputs), **values)) if shape else None
            args = [primitives.lift(x.astype(_c_type(x.dtype))) for x in inputs]
            numbers = [primitives.lift(x) for x in scalars.values()]
            return primitives.custom(code, args, numbers, _c_type(result), whole).astype(result)
        if numpy is None:
            raise UnsupportedError(
                f"{domain}.{name} has only OpenCL source, but has to run on the host: the device is NumPy, "
                "the device lacks one of its types, or its inputs are all constants. Give it a `numpy=` form."
            )
        return np.asarray(numpy(*inputs, **values)).astype(result, copy=False)

    # Nodes are checked against the signature at load.
    operator.__signature__ = Signature([Parameter("inputs", Parameter.VAR_POSITIONAL), *keywords])  # type: ignore[attr-defined]
    register_operator(name, domain=domain, since=since)(operator)


def _c_type(dtype: np.dtype) -> np.dtype:
    """The type in which the user's function sees values of `dtype`."""
    return dtypes.INT32 if dtype == dtypes.BOOL else dtypes.widened(dtype)


def _scalar_type(default: Any) -> np.dtype:
    if not isinstance(default, int | float):
        raise TypeError(f"an attribute's default is an int or a float, not {default!r}")
    return dtypes.FLOAT32 if isinstance(default, float) else dtypes.INT64


def _attribute(key: str, value: Any, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(value)
    if array.ndim or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ValueError(f"its attribute {key!r} must be one {dtype}, not {value!r}")
    return array.astype(dtype)
