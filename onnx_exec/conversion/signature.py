"""Changes to what a model takes and returns: cutting it, and fixing its sizes."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnx_exec.errors import InputError
from onnx_exec.interpreter.infer import infer
from onnx_exec.ir.cleanup import remove_dead
from onnx_exec.ir.graph import Model, Value
from onnx_exec.samples import resolve_shapes, with_sizes


def cut(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Keep what lies between the named values. An old input stays for as long as something needs it."""
    graph = model.graph
    infer(graph)
    values = {value.name: value for value in (*graph.inputs, *graph.producers())}
    values.update({public.name: value for public, value in zip(model.outputs, graph.outputs)})
    if outputs:
        declared = {public.name: public for public in model.outputs}
        chosen = {name: _find(name, values) for name in outputs}
        graph.outputs = list(chosen.values())
        model.outputs = [declared.get(name) or _declare(value, name) for name, value in chosen.items()]
    starts = {name: _find(name, values) for name in inputs}
    entries = {value: _declare(value, name) for name, value in starts.items() if value not in graph.inputs}
    graph.substitute(entries)
    remove_dead(graph)
    needed = {*graph.outputs, *graph.consumers()}
    listed = [entries.get(value, value) for value in starts.values()]
    for value in listed:
        if value not in needed:
            raise InputError(f"No output depends on {value.name!r}, so it cannot be an input. Leave it out.")
    graph.inputs = [value for value in dict.fromkeys([*listed, *graph.inputs]) if value in needed]
    graph.defaults = {value: array for value, array in graph.defaults.items() if value in needed}


def _find(name: str, values: Mapping[str, Value]) -> Value:
    if name not in values:
        similar = ", ".join(map(repr, difflib.get_close_matches(name, values)))
        mend = f"Similar names are {similar}." if similar else "`onnx-exec inspect` shows the graph."
        raise InputError(f"The model's main graph computes no value named {name!r}. {mend}")
    return values[name]


def _declare(value: Value, name: str) -> Value:
    if value.dtype is None:
        raise InputError(f"The type of {name!r} cannot be inferred, so the model cannot be cut there.")
    return replace(value, name=name, const=None)


def fix_shapes(model: Model, shapes: Mapping[str, Sequence[int] | int]) -> None:
    """Give inputs their shapes, and named sizes their values wherever they appear."""
    for name, shape in shapes.items():
        if (np.size(shape) and np.asarray(shape).dtype.kind not in "iu") or np.any(np.less(shape, 0)):
            raise InputError(f"The shape of {name!r} is {shape!r}, but sizes are whole numbers from 0 up.")
    known, sizes = resolve_shapes(model.graph, shapes, {})
    for value in (*model.graph.inputs, *model.outputs):
        value.shape = known.get(value, with_sizes(value, sizes))


def complete_outputs(model: Model, settle_sizes: bool) -> None:
    """Declare what inference found of the outputs: their ranks, and if asked, the sizes that are fixed."""
    for public, value in zip(model.outputs, model.graph.outputs):
        if public.containers:
            continue
        public.dtype = value.dtype if public.dtype is None else public.dtype
        if public.shape is None:
            public.shape = value.shape
        elif settle_sizes and value.shape is not None and len(value.shape) == len(public.shape):
            public.shape = tuple(
                new if isinstance(new, int) else old for old, new in zip(public.shape, value.shape)
            )
