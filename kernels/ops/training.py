"""The ai.onnx.preview.training operators: three optimisers, and Gradient for a few operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_exec.errors import UnsupportedError
from onnx_exec.ir.graph import Value
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import Subgraph, op

training_op = partial(op, domain="ai.onnx.preview.training")


def _update_each(update: Callable[..., Any], tensors: Sequence[Array], roles: int) -> tuple[Array, ...]:
    """Inputs and outputs are listed by role: all the weights, then all the gradients, and so on."""
    count, extra = divmod(len(tensors), roles)
    if extra:
        raise ValueError(f"each optimised tensor takes {roles} inputs")
    results = [update(*tensors[n::count]) for n in range(count)]
    return tuple(y.astype(x.dtype) for role in zip(*results) for x, y in zip(tensors, role))


@training_op("Adagrad")
def adagrad(
    rate: Array,
    step: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    rate = rate / (1 + step.astype(rate.dtype) * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, Array]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - rate * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_each(update, tensors, 3)


@training_op("Momentum")
def momentum(
    rate: Array, step: Array, *tensors: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    if mode not in ("standard", "nesterov"):
        raise ValueError(f"mode {mode!r} is not standard or nesterov")

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, Array]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + np.where(step > 0, beta * gradient, gradient)
        return x - rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity

    return _update_each(update, tensors, 3)


@training_op("Adam")
def adam(
    rate: Array,
    step: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    step = step.astype(rate.dtype)
    rate = np.where(step > 0, rate * np.sqrt(1 - beta**step) / (1 - alpha**step), rate)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, Array, Array]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - rate * mean / (np.sqrt(squares) + epsilon)), mean, squares

    return _update_each(update, tensors, 4)


# From the output's gradient, the output and the inputs, to the inputs' gradients.
_DERIVATIVES: dict[str, Callable[..., list[Array]]] = {
    "Add": lambda g, y, a, b: [g, g],
    "Sub": lambda g, y, a, b: [g, -g],
    "Mul": lambda g, y, a, b: [g * b, g * a],
    "Div": lambda g, y, a, b: [g / b, -g * y / b],
    "Identity": lambda g, y, x: [g],
    "Neg": lambda g, y, x: [-g],
    "Exp": lambda g, y, x: [g * y],
    "Log": lambda g, y, x: [g / x],
    "Sqrt": lambda g, y, x: [g / (2 * y)],
    "Relu": lambda g, y, x: [g * (x > 0)],
    "Sigmoid": lambda g, y, x: [g * y * (1 - y)],
    "Tanh": lambda g, y, x: [g * (1 - y * y)],
}


def _summed_to(gradient: Array, x: Array) -> Array:
    """Undo broadcasting."""
    shape = (*[1] * (gradient.ndim - x.ndim), *x.shape)
    return gradient.sum(tuple(n for n, size in enumerate(shape) if size == 1), keepdims=True).reshape(x.shape)


@training_op("Gradient")
def gradient(
    *inputs: Array, xs: Sequence[str], y: str, zs: Sequence[str] = (), forward: Subgraph
) -> tuple[Array, ...]:
    """The gradient of the sum of `y`. A pass adds `forward`, which gives `y` and its sources."""
    graph = forward.graph
    values = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *forward(*inputs)], strict=True))

    def read(value: Value) -> Array:
        return values.get(value, value.const)

    varying = set(graph.inputs[: len(xs)])
    for node in graph.nodes:
        varying.update(node.writes() if varying.intersection(node.reads()) else ())
    gradients = {value: xp.full(x.shape, value is graph.outputs[0], x.dtype) for value, x in values.items()}
    for node in (node for node in reversed(graph.nodes) if node.output in varying):
        if node.domain or node.op not in _DERIVATIVES:
            raise UnsupportedError(
                f"Gradient cannot pass through {node}. It knows {', '.join(_DERIVATIVES)}."
            )
        parts = _DERIVATIVES[node.op](gradients[node.output], read(node.output), *map(read, node.reads()))
        for value, part in zip(node.reads(), parts):
            if value in varying:
                gradients[value] = gradients[value] + _summed_to(part, read(value))
    return tuple(gradients[value] for value in graph.inputs[: len(xs)])
