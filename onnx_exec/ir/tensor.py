"""A tensor that looks like an array, and records the primitives applied to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from onnx_exec.ir.graph import Graph, Node, Value
from onnx_exec.ir.sizes import Size, Untraceable, hint, product

# NumPy function, or the name of a protocol, to its traced form. `numpy_api` fills it.
TRACED: dict[Any, Callable[..., Any]] = {}
_METHODS = {"sum", "mean", "max", "min", "prod", "any", "all", "argmax", "argmin", "cumsum", "cumprod", "var"}
_METHODS |= {"squeeze", "swapaxes", "ravel", "clip", "take", "repeat", "copy"}


class NeedsValue(Untraceable):
    """Array code read the elements of a tensor, as it does for a shape or a condition."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("it depends on values that are computed at run time")
        self.tensor = tensor


class Tensor(NDArrayOperatorsMixin):
    """The result of primitive `op` on `args`. The ops "input", "const" and "sizes" have no args."""

    traced = True
    __hash__ = object.__hash__

    def __init__(
        self, op: str, args: Sequence[Tensor], dtype: np.dtype, shape: Sequence[Size], **attrs: Any
    ) -> None:
        self.op, self.args, self.attrs = op, tuple(args), attrs
        # A size that is zero in this call is pinned, so that a symbolic axis is never empty.
        self.dtype, self.shape = dtype, tuple(n if hint(n) is None or n != 0 else 0 for n in shape)
        self.storage: np.dtype | None = None
        # The ONNX node that the tensor was traced from.
        self.origin: Node | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return TRACED["astype"](self, np.dtype(dtype))

    def reshape(self, *shape: Any) -> Any:
        return TRACED[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return TRACED[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return self.reshape(-1)

    def _elements(self) -> np.ndarray:
        if self.op not in ("const", "sizes"):
            raise NeedsValue(self)
        return self.attrs["array"]

    def tolist(self) -> Any:
        """The elements, which may be symbolic sizes. The plan is then guarded by what they came from."""
        return self._elements().tolist()

    def item(self) -> Any:
        return self._elements().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    __index__ = __int__

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return TRACED["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise Untraceable("it writes into an array")

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise Untraceable(f"ndarray.{name} has no device form")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if self.op not in ("const", "sizes"):
            raise Untraceable("it needs its input as an array")
        return self._elements().astype(self.dtype).astype(dtype or self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # `x += y` rebinds the name, which is all that array code may rely on.
        if kwargs.get("out", (None,))[0] is inputs[0]:
            del kwargs["out"]
        if method != "__call__" or kwargs:
            raise Untraceable(f"this use of np.{ufunc.__name__} has no device form")
        return TRACED[ufunc](*inputs) if ufunc in TRACED else TRACED["ufunc"](ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in TRACED:
            raise Untraceable(f"np.{function.__name__} has no device form")
        return TRACED[function](*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tensor({self.op}, {self.dtype}, {self.shape})"


def ancestry(tensors: Sequence[Tensor], stop: Callable[[Tensor], bool] = lambda _: False) -> list[Tensor]:
    """The tensors and all that they come from, sources first, leaving out those where `stop` holds."""
    order, seen = [], set()
    stack = [(tensor, False) for tensor in reversed(tensors)]
    while stack:
        tensor, finished = stack.pop()
        if finished:
            order.append(tensor)
        elif id(tensor) not in seen and not stop(tensor):
            seen.add(id(tensor))
            stack.append((tensor, True))
            stack.extend((arg, False) for arg in reversed(tensor.args))
    return order


def to_graph(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
    """The graph of primitives that computes `outputs`."""
    values = {
        id(tensor): Value(f"input{n}", tensor.dtype, tensor.shape, storage=tensor.storage)
        for n, tensor in enumerate(inputs)
    }
    graph = Graph(list(values.values()))
    for tensor in ancestry(outputs):
        if tensor.op == "const":
            values[id(tensor)] = Value("", tensor.dtype, tensor.shape, tensor.attrs["array"])
        elif tensor.op != "input":
            value = values[id(tensor)] = Value("", tensor.dtype, tensor.shape, storage=tensor.storage)
            args: list[Value | None] = [values[id(arg)] for arg in tensor.args]
            graph.nodes.append(Node(tensor.op, args, [value], dict(tensor.attrs), origin=tensor.origin))
    graph.outputs = [values[id(tensor)] for tensor in outputs]
    return graph
