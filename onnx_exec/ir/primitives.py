"""The primitives that every operator is traced into, each with its shape rule.

Sizes are arithmetic too: where every operand of a primitive is a small tensor of known integers, some
of them symbolic, the result is worked out at once, so shape computations leave no trace.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.shapes import Shape, Window, agree, broadcast_shapes, conv_shape, reshaped
from onnx_exec.ir.sizes import Size, Sym, Symbol, Untraceable, same, same_shape
from onnx_exec.ir.source import Source
from onnx_exec.ir.tensor import Tensor

# The most elements that a tensor of sizes holds.
MAX_SIZES = 64
VIEWS = ("reshape", "transpose", "slice", "broadcast")

# The elementwise functions. Most bear the name of their NumPy ufunc.
FUNCTIONS = frozenset(
    """add subtract multiply divide floor_divide truncating_divide remainder fmod power negative absolute sign
    maximum minimum sqrt exp expm1 log log1p tanh erf sigmoid sin cos tan arcsin arccos arctan sinh cosh
    arcsinh arccosh arctanh floor ceil trunc rint isnan isinf equal not_equal less less_equal greater
    greater_equal bitwise_and bitwise_or bitwise_xor invert left_shift right_shift where cast""".split()  # noqa: SIM905
)

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": abs,
    "floor_divide": lambda a, b: a // b if b else 0,
    "truncating_divide": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "where": lambda condition, a, b: a if condition else b,
    **dict.fromkeys(["floor", "ceil", "trunc", "rint", "cast"], lambda a: a),
}


def from_sizes(elements: Any, dtype: np.dtype = dtypes.INT64) -> Any:
    """An array of these integers, or a traced tensor if any is symbolic."""
    array = np.array(elements, dtype=object)
    if not any(isinstance(element, Sym) for element in array.flat):
        return array.astype(dtypes.INT64).astype(dtype)
    return Tensor("sizes", [], dtype, array.shape, array=array)


def lift(x: Any) -> Tensor:
    """A tensor, an array or a size, as a tensor."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Sym):
        return from_sizes(x)
    array = np.asarray(x)
    if array.dtype.kind in "OUS":
        raise Untraceable("it works on strings")
    # A broadcast array is kept as the elements that it really has.
    compact = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    tensor = Tensor("const", [], array.dtype, compact.shape, array=compact)
    return broadcast(tensor, array.shape)


def _as_sizes(tensor: Tensor) -> np.ndarray | None:
    if tensor.op == "sizes":
        return tensor.attrs["array"]
    if (
        tensor.op == "broadcast"
        and _is_small(tensor.shape)
        and (inner := _as_sizes(tensor.args[0])) is not None
    ):
        return np.broadcast_to(inner, [*map(int, tensor.shape)])
    if tensor.op == "const" and _is_small(tensor.shape):
        array = tensor.attrs["array"]
        if not dtypes.is_float(array.dtype):
            return array.astype(object)
        if np.all((array == np.trunc(array)) & (abs(array.astype(np.float64)) < 2**24)):
            return array.astype(np.int64).astype(object)
    return None


def _is_small(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape) and sizes.product(shape) <= MAX_SIZES


def _record(
    op: str, args: Sequence[Tensor], dtype: np.dtype, shape: Shape, on_sizes: Any = None, **attrs: Any
) -> Any:
    if on_sizes and any(arg.op == "sizes" for arg in args) and _is_small(shape):
        known = [_as_sizes(arg) for arg in args]
        if all(array is not None for array in known):
            return from_sizes(on_sizes(*known), dtype)
    return Tensor(op, args, dtype, shape, **attrs)


def elementwise(function: str, args: Sequence[Any], dtype: np.dtype) -> Any:
    """`function` of operands that already have the types it works on. Only a cast converts."""
    if function not in FUNCTIONS:
        raise Untraceable(f"np.{function} has no device form")
    tensors = [lift(arg) for arg in args]
    scalar = _ON_SIZES.get(function)
    if function == "cast" and (dtype.itemsize < 4 or dtype.kind == "u"):  # These wrap round, unlike sizes.
        scalar = bool if dtype == dtypes.BOOL else None
    on_sizes = scalar and np.frompyfunc(scalar, len(args), 1)
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return _record("elementwise", tensors, dtype, shape, on_sizes, function=function)


def custom(
    function: Source, args: Sequence[Tensor], scalars: Sequence[Tensor], dtype: np.dtype, shape: Shape | None
) -> Tensor:
    """A user's function of each operand's element or, with a `shape`, of a flat index and whole operands."""
    if shape is None:
        shape = broadcast_shapes(*(tensor.shape for tensor in args))
        return Tensor("elementwise", [*args, *scalars], dtype, shape, function=function)
    position = reshape(cast(iota(sizes.product(shape)), dtypes.INT32), shape)
    return Tensor("custom", [position, *args, *scalars], dtype, shape, function=function, whole=len(args))


def cast(x: Tensor, dtype: np.dtype) -> Any:
    if x.dtype == dtype:
        return x
    if dtype.kind in "OUS":
        raise Untraceable("it works on strings")
    if x.op == "const":
        return lift(x.attrs["array"].astype(dtype))
    return elementwise("cast", [x], dtype)


def reshape(x: Tensor, shape: Shape) -> Any:
    shape = reshaped(x.shape, shape)
    x = x.args[0] if x.op == "reshape" else x
    if same_shape(shape, x.shape):
        return x
    return _record("reshape", [x], x.dtype, shape, lambda array: array.reshape(shape))


def transpose(x: Tensor, axes: tuple[int, ...]) -> Any:
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"{axes} is not a permutation of {x.ndim} axes")
    if x.op == "transpose":
        x, axes = x.args[0], tuple(x.attrs["axes"][axis] for axis in axes)
    if axes == tuple(range(x.ndim)):
        return x
    shape = tuple(x.shape[axis] for axis in axes)
    return _record("transpose", [x], x.dtype, shape, lambda array: array.transpose(axes), axes=axes)


def strided_slice(x: Tensor, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Any:
    if same_shape(shape, x.shape) and all(step == 1 for step in steps):
        return x

    def on_sizes(array: np.ndarray) -> np.ndarray:
        axes = zip(starts, steps, shape, strict=True)
        return array[np.ix_(*(int(start) + step * np.arange(int(count)) for start, step, count in axes))]

    return _record("slice", [x], x.dtype, shape, on_sizes, starts=starts, steps=steps)


def broadcast(x: Tensor, shape: Shape) -> Any:
    if same_shape(shape, x.shape):
        return x
    if x.ndim > len(shape) or any(hint is not None and hint < 0 for hint in map(sizes.hint, shape)):
        raise ValueError(f"shape {x.shape} cannot be broadcast to {shape}")
    for size, target in zip(reversed(x.shape), reversed(shape), strict=False):
        if sizes.hint(size) is not None and size != 1:
            agree(size, target, f"the sizes of {x.shape} and of its broadcast {shape}")
    return _record("broadcast", [x], x.dtype, shape, lambda array: np.broadcast_to(array, [*map(int, shape)]))


def iota(count: Size) -> Tensor:
    return Tensor("iota", [], dtypes.INT64, [count])


def pad(x: Tensor, pads: Sequence[tuple[Size, Size]], fill: Tensor) -> Any:
    """`x` inside a border of the scalar `fill`. No pad is negative."""
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, pads, strict=True))
    if same_shape(shape, x.shape):
        return x
    return Tensor("pad", [x, fill], x.dtype, shape, starts=tuple(before for before, _ in pads))


def concat(parts: Sequence[Tensor], axis: int) -> Any:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        if part.ndim != len(shape):
            raise ValueError(f"shapes {parts[0].shape} and {part.shape} differ in rank")
        for n, size in enumerate(part.shape):
            shape[n] = shape[n] + size if n == axis else agree(shape[n], size, f"the sizes on axis {n}")
    parts = [part for part in parts if not same(part.shape[axis], 0)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return _record(
        "concat", parts, parts[0].dtype, tuple(shape), lambda *a: np.concatenate(a, axis), axis=axis
    )


def gather(x: Tensor, indices: Sequence[Tensor], axis: int) -> Any:
    """`x[:, ..., i, j]`: the indices broadcast together, and pick from consecutive axes."""
    if any(same(size, 0) for size in x.shape[axis : axis + len(indices)]):
        raise Untraceable("it indexes an empty axis")
    picked = broadcast_shapes(*(index.shape for index in indices))
    shape = (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :])

    def on_sizes(array: np.ndarray, *known: np.ndarray) -> np.ndarray:
        key: Any = (*[slice(None)] * axis, *(index.astype(np.int64) for index in known))
        return array[key]

    return _record("gather", [x, *indices], x.dtype, shape, on_sizes, axis=axis)


def scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, function: str | None) -> Tensor:
    """A copy of `x` after `x[i, j] = updates`, or after combining them by `function`."""
    if any(same(size, 0) for size in x.shape):
        raise Untraceable("it indexes an empty tensor")
    shape = (*broadcast_shapes(*(index.shape for index in indices)), *x.shape[len(indices) :])
    return Tensor(
        "scatter", [x, lift(broadcast(updates, shape)), *indices], x.dtype, x.shape, function=function
    )


def reduce(function: str, x: Tensor, axes: tuple[int, ...]) -> Any:
    """Combine by add, multiply, maximum or minimum along `axes`, which stay with size 1."""
    axes = tuple(sorted(axis for axis in axes if not same(x.shape[axis], 1)))
    if not axes:
        return x
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))

    def on_sizes(array: np.ndarray) -> np.ndarray:
        for axis in axes:
            array = np.frompyfunc(_ON_SIZES[function], 2, 1).reduce(array, axis, keepdims=True)
        return array

    return _record("reduce", [x], x.dtype, shape, on_sizes, function=function, axes=axes)


def scan(function: str, x: Tensor, axis: int) -> Tensor:
    """The running sum or product along `axis`."""
    return Tensor("scan", [x], x.dtype, x.shape, function=function, axis=axis)


class Repeat:
    """A loop of `count` turns. Kernels take `turn` as they do a symbolic size."""

    def __init__(self, count: Size) -> None:
        self.count, self.turn = count, Symbol("turn", 0, count, hint=0).size


def element_at_turn(sequence: Tensor, loop: Repeat) -> Any:
    rest = sequence.shape[1:]
    starts, steps = (loop.turn, *[0] * len(rest)), (1,) * sequence.ndim
    element = Tensor("slice", [sequence], sequence.dtype, (1, *rest), starts=starts, steps=steps, loop=loop)
    return reshape(element, rest)


def previous(initial: Tensor, loop: Repeat) -> Tensor:
    """The state that each turn starts from."""
    return Tensor("previous", [initial], initial.dtype, initial.shape, loop=loop)


def recur(state: Tensor, before: Tensor) -> Tensor:
    """The initial state, and then the `state` that each turn makes of the one `before` it."""
    for size, earlier in zip(state.shape, before.shape, strict=True):
        agree(size, earlier, f"the sizes of a state of shape {before.shape} and of the next, {state.shape},")
    return Tensor("recur", [state, before], state.dtype, (before.attrs["loop"].count + 1, *before.shape))


def matmul(a: Tensor, b: Tensor, dtype: np.dtype) -> Tensor:
    """Batched matrices of rank 2 or more. The sums are at least 32 bits wide."""
    agree(a.shape[-1], b.shape[-2], f"the inner sizes of matrices {a.shape} and {b.shape}")
    return Tensor(
        "matmul", [a, b], dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    )


def conv(x: Tensor, w: Tensor, window: Window, group: int, dtype: np.dtype) -> Tensor:
    """Input [N, C, ...] with weights [M, C / group, ...], padded with zeros."""
    return Tensor(
        "conv", [x, w], dtype, conv_shape(x.shape, w.shape, window, group), window=window, group=group
    )


def pool(function: str, x: Tensor, window: Window) -> Tensor:
    """The sum ("add") or the "maximum" of each window of [N, C, ...]. Padding takes no part."""
    shape = (*x.shape[:2], *window.output(x.shape[2:]))
    return Tensor("pool", [x], x.dtype, shape, function=function, window=window)
