"""What crosses a session's edge: feeds are checked and cast, and results are made the caller's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_exec.casting import cast_safely
from onnx_exec.converters.onnx_values import key_dtype, type_name
from onnx_exec.errors import InputError, LimitError
from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Graph, Value
from onnx_exec.ir.printer import format_shape, format_type
from onnx_exec.runtime.device import Device, DeviceTensor

MAX_REMEMBERED_SHAPES = 1024


class Feeds:
    """Turns a caller's dict into the values of a graph's inputs."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._device = device
        self._inputs = {value.name: value for value in graph.inputs}
        optional = [value for value in graph.inputs if value.containers[:1] == ("optional",)]
        self._defaults = {**dict.fromkeys(optional), **{v: _read_only(x) for v, x in graph.defaults.items()}}
        # The names and shapes of earlier calls, which need no second check.
        self._accepted: set[tuple[Any, ...]] = set()

    def environment(self, feeds: Mapping[str, Any]) -> dict[Value, Any]:
        """Arrays come out as C-contiguous read-only views, so no result that is writable aliases a feed."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InputError(
                f"Feeds are a dict from names to arrays, not {type(feeds).__name__}. {self._takes()}"
            )
        env: dict[Value, Any] = self._defaults.copy()
        signature = []
        for name, x in feeds.items():
            value = self._inputs.get(name)
            if value is None:
                raise InputError(f"The model has no input {name!r}. {self._takes()}")
            if value.containers:
                x = _contained(x, value, value.containers)
            elif isinstance(x, DeviceTensor):
                self._check_device_tensor(x, value)
            else:
                x = _tensor(x, value.dtype, value)
            env[value] = x
            signature.append(name if value.containers else (name, x.shape))
        if (key := tuple(signature)) not in self._accepted:
            self._check_names_and_shapes(env)
            if len(self._accepted) >= MAX_REMEMBERED_SHAPES:
                self._accepted.clear()
            self._accepted.add(key)
        return env

    def _takes(self) -> str:
        needed = [
            f"{name!r} ({format_type(v)})" for name, v in self._inputs.items() if v not in self._defaults
        ]
        return f"It takes {', '.join(needed) or 'no inputs'}."

    def _check_device_tensor(self, x: DeviceTensor, value: Value) -> None:
        if x.device.id != self._device.id:
            raise InputError(
                f"Input {value.name!r} is a tensor on {x.device.name}, but the session runs on "
                f"{self._device.name}. Make it with session.device.tensor(), or pass its .numpy()."
            )
        if value.dtype is not None and x.dtype != value.dtype:
            raise InputError(
                f"Input {value.name!r} takes {value.dtype}, but was given a device tensor of {x.dtype}. "
                "Cast the array before making the tensor."
            )

    def _check_names_and_shapes(self, env: dict[Value, Any]) -> None:
        if missing := [repr(name) for name, value in self._inputs.items() if value not in env]:
            raise InputError(f"The feeds are missing {', '.join(missing)}. {self._takes()}")
        given = [v for v, x in env.items() if not v.containers and x is not self._defaults.get(v)]
        named_sizes({value: env[value].shape for value in given})


def named_sizes(shapes: Mapping[Value, Sequence[int]]) -> dict[str, int]:
    """What the shapes given for some inputs make each named size. Those that do not fit are refused."""
    found: dict[str, tuple[int, str]] = {}
    for value, shape in shapes.items():
        if not shape_fits(shape, value):
            raise InputError(
                f"Input {value.name!r} takes shape {format_shape(value.shape or ())}, but was given "
                f"{format_shape(shape)}.{_shape_hint(shape, value)}"
            )
        for axis, (declared, size) in enumerate(zip(value.shape or (), shape)):
            if isinstance(declared, str):
                place = f"axis {axis} of {value.name!r}"
                first, first_place = found.setdefault(declared, (size, place))
                if first != size:
                    raise InputError(
                        f"The size {declared!r} is {first} on {first_place}, but {size} on {place}. "
                        "The model declares them equal."
                    )
    return {name: size for name, (size, _) in found.items()}


def shape_fits(shape: Sequence[int], value: Value) -> bool:
    return value.shape is None or (
        len(shape) == len(value.shape)
        and all(size == declared for size, declared in zip(shape, value.shape) if isinstance(declared, int))
    )


def _shape_hint(shape: Sequence[int], value: Value) -> str:
    if shape_fits((1, *shape), value):
        return " Add a batch axis with x[None]."
    if len(shape) == 3 and shape_fits((1, shape[2], *shape[:2]), value):
        return " It looks like one HWC image, and the model takes NCHW: use x.transpose(2, 0, 1)[None]."
    if len(shape) == 4:
        for given, taken, axes in (("NHWC", "NCHW", (0, 3, 1, 2)), ("NCHW", "NHWC", (0, 2, 3, 1))):
            if shape_fits([shape[axis] for axis in axes], value):
                return f" It looks like {given}, and the model takes {taken}: use x.transpose{axes}."
    return ""


def _contained(x: Any, value: Value, containers: tuple[str, ...]) -> Any:
    # Exporters often declare the first element's shape for a whole sequence, so shapes are not checked.
    if not containers:
        return _tensor(x, value.dtype, value)
    container, inner = containers[0], containers[1:]
    if container == "optional":
        return None if x is None else _contained(x, value, inner)
    if container == "seq" and isinstance(x, list | tuple):
        return [_contained(item, value, inner) for item in x]
    if container.startswith("map") and isinstance(x, Mapping):
        keys = _tensor(list(x), key_dtype(container), value).tolist()
        items = [_contained(item, value, inner) for item in x.values()]
        return {key: item if inner or item.ndim else item.item() for key, item in zip(keys, items)}
    raise InputError(
        f"Input {value.name!r} takes {type_name(value)}, but was given {type(x).__name__}. "
        f"Pass a {'list' if container == 'seq' else 'dict'} there."
    )


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


def _tensor(x: Any, dtype: np.dtype | None, value: Value) -> np.ndarray:
    if type(x) is np.ndarray and x.dtype is dtype and x.flags.carray and dtype is not dtypes.STRING:
        return _read_only(x)
    try:
        if x is None or isinstance(x, Mapping):
            raise ValueError("pass an array")
        array = np.asarray(x, object) if dtype == dtypes.STRING else np.asarray(x)
        array = cast_safely(array, array.dtype.newbyteorder("=") if dtype is None else dtype)
        return _read_only(np.require(array, requirements=["C", "A"]))
    except (ValueError, TypeError, RuntimeError) as error:
        given = f"an array of {x.dtype}" if isinstance(x, np.ndarray) else type(x).__name__
        raise InputError(
            f"Input {value.name!r} takes {type_name(value)}, but was given {given}: {error}."
        ) from error
    except MemoryError as error:
        raise LimitError(f"Input {value.name!r} is larger than this machine can hold: {error}.") from error


def detached(results: Sequence[Any], owners: set[int]) -> list[Any]:
    """Results that are writable, C-contiguous, and share no memory. `owners` is the memory handed out.

    Feeds and constants are read-only, and so is every view of them.
    """
    fresh = []
    for x in results:
        if isinstance(x, np.ndarray):
            owner: Any = x
            while (base := getattr(owner, "base", None)) is not None:
                owner = base
            if id(owner) in owners or not x.flags.carray:
                try:
                    x = x.copy()
                except MemoryError as error:
                    raise LimitError(f"An output is larger than this machine can hold: {error}.") from error
            owners.add(id(owner))
        elif isinstance(x, list):
            x = detached(x, owners)
        elif isinstance(x, dict):
            x = dict(zip(x, detached(list(x.values()), owners)))
        fresh.append(x)
    return fresh
