"""The steps for products, convolutions, pools and attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnx_exec.compiler.attention import AttentionMatch
from onnx_exec.compiler.elements import Elements, by_reciprocal
from onnx_exec.compiler.fusion import FEW_CHANNELS, copies_input, is_depthwise, is_widening
from onnx_exec.compiler.layout import (
    broadcast_index,
    channels_last,
    dtype_of,
    memory_order,
    operands,
    shape_of,
    source_index,
)
from onnx_exec.ir import dtypes, sizes
from onnx_exec.ir.graph import Node, Value
from onnx_exec.ir.indexing import Axis, Index, axes_of, estimate, index_of, position
from onnx_exec.ir.primitives import VIEWS
from onnx_exec.ir.shapes import Window
from onnx_exec.kernels.opencl import expr
from onnx_exec.kernels.opencl.cpu.dots import float_dot
from onnx_exec.kernels.opencl.expr import Call, Const, Expr, Guarded, Load, Slot, Store
from onnx_exec.kernels.opencl.gpu import windows
from onnx_exec.kernels.opencl.loops import materialise
from onnx_exec.kernels.opencl.steps import Attention, Image, Product, Stencil, Step
from onnx_exec.kernels.opencl.target import Target


@dataclass
class Anchor:
    """A step that still lacks its store."""

    # The index of the anchor's result, and the order that its axes would best lie in.
    index: Index
    order: list[int]
    total: Slot
    finish: Callable[[Store], list[Step]]


def lower_anchor(node: Node, match: AttentionMatch | None, elements: Elements, target: Target) -> Anchor:
    elements.nodes[node] = None
    if match:
        return _attention(node, match, elements)
    if node.op == "matmul":
        return _matmul(node, elements)
    if node.op == "pool" or is_depthwise(node):
        return _stencil(node, elements)
    return _conv(node, elements, target)


def _total(node: Node, axes: list[Axis]) -> Slot:
    return Slot(dtypes.widened(dtype_of(node.output)), axes)


def _narrow(elements: Elements, *values: Value) -> np.dtype | None:
    """The type that all these operands may be rounded to."""
    kinds, weights, by_policy = set(), [], False
    for value in values:
        node = elements.producers.get(value)
        while value.storage is None and node and (node.op in VIEWS or is_widening(node)):
            value = operands(node)[0]
            node = elements.producers.get(value)
        by_policy |= value.storage is not None
        if dtype_of(value) in dtypes.PRECISIONS.values():
            kinds.add(value.dtype)
        elif value.const is not None:
            weights.append(value.const)
        else:
            kinds.add(value.storage)
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind is None or not all(dtypes.fits(array, kind) for array in weights):
        return None
    # An operand that is merely declared narrow gives no leave to round the other.
    return kind if by_policy or all(np.array_equal(array.astype(kind), array) for array in weights) else None


def _depth_axes(a: Value, elements: Elements) -> list[Axis]:
    """The summed axis, as the several that it was flattened from. Weights can then follow their order."""
    depth, node = shape_of(a)[-1], elements.producers.get(a)
    if node and node.op == "reshape" and elements.home(a) is None:
        before = shape_of(operands(node)[0])
        for first in range(len(before)):
            if sizes.same(sizes.product(before[first:]), depth):
                return axes_of(before[first:], "k")
    return [Axis("k", depth)]


def _matmul(node: Node, elements: Elements) -> Anchor:
    left, right = operands(node)
    *outer, row, column = axes = [
        *axes_of(shape_of(node.output)[:-2], "b"),
        *axes_of(shape_of(node.output)[-2:], "m"),
    ]
    column.name = "n"
    depth = _depth_axes(left, elements)
    k = position(depth)
    a = elements.at(left, (*broadcast_index(index_of(outer), shape_of(left)[:-2]), row.index, k))
    b = elements.at(right, (*broadcast_index(index_of(outer), shape_of(right)[:-2]), k, column.index))
    order = list(range(len(axes)))
    if left.const is not None and right.const is None:
        a, b, row, column, order = b, a, column, row, [*order[:-2], order[-1], order[-2]]
    batch = [axis for axis in outer if axis in b.axes]
    rows = [axis for axis in outer if axis not in batch] + [row]
    total, narrow = _total(node, axes), _narrow(elements, left, right)
    return Anchor(
        index_of(axes),
        order,
        total,
        lambda store: [Product(batch, rows, column, depth, a, b, total, store, narrow)],
    )


def _window_index(window: Window, spatial: list[Axis], taps: list[Axis]) -> Index:
    parts = zip(spatial, taps, window.strides, window.dilations, window.pads, strict=True)
    return tuple(at.index * stride + tap.index * gap - pads[0] for at, tap, stride, gap, pads in parts)


def _padded_copy(
    node: Node, elements: Elements, outer: tuple[Axis, Axis], at: Index, operand: np.dtype
) -> tuple[list[Step], Expr]:
    """The step that copies an image with its border, if one is needed, and the element `at` a tap.

    With so few channels, testing for the border at each tap would cost more than the products.
    """
    x, pads = operands(node)[0], node.attrs["window"].pads
    extents = shape_of(x)[2:]
    padded = axes_of([extent + sum(pad) for extent, pad in zip(extents, pads, strict=True)], "y")
    inner = tuple(axis.index - before for axis, (before, _) in zip(padded, pads, strict=True))
    element = elements.at(x, (*index_of(outer), *inner))
    a = expr.guarded(list(zip(inner, extents, strict=True)), element, Const(0, element.dtype))
    axes, steps = [*outer, *padded], list[Step]()
    # Narrow operands are multiplied in pairs, which must be neighbours.
    paired = operand != dtypes.FLOAT32
    if paired or not isinstance(a, Load):
        load = expr.heaviest_load(element)
        order = memory_order(load.address, axes) if load and not paired else channels_last(len(axes))
        copy, a = materialise(a, [axes[n] for n in order], operand if paired else None)
        copy.store.buffer.inexact = paired
        steps.append(copy)
    moved = {axis: index + before for axis, index, (before, _) in zip(padded, at, pads, strict=True)}
    return steps, expr.rewriter(moved)(a)


def _with_channels_last(x: Value, elements: Elements) -> tuple[list[Step], Callable[[Index], Expr]]:
    """An image that lies in planes is copied, so that not each of its taps has to gather the channels."""
    axes = axes_of(shape_of(x))
    element = elements.at(x, index_of(axes))
    if not isinstance(element, Load) or expr.spread(element.address, axes[1]) <= 1:
        return [], partial(elements.at, x)
    copy, load = materialise(element, [axes[n] for n in channels_last(len(axes))], element.buffer.dtype)
    return [copy], lambda index: expr.rewriter(dict(zip(axes, index, strict=True)))(load)


def _conv(node: Node, elements: Elements, target: Target) -> Anchor:
    x, w = operands(node)
    window, shape, groups = node.attrs["window"], shape_of(node.output), node.attrs["group"]
    image, group, column = Axis("image", shape[0]), Axis("group", groups), Axis("n", shape[1] // groups)
    spatial, taps, channel = axes_of(shape[2:], "x"), axes_of(window.kernel, "t"), Axis("c", shape_of(w)[1])
    source, filter_ = group.index * channel.extent + channel.index, group.index * column.extent + column.index
    at = _window_index(window, spatial, taps)
    b = elements.at(w, (filter_, channel.index, *index_of(taps)))
    before: list[Step] = []
    total, narrow = _total(node, [image, group, column, *spatial]), _narrow(elements, x, w)
    read: Callable[[Index], Expr] = partial(elements.at, x)
    if copies_input(node):
        before, a = _padded_copy(node, elements, (image, channel), at, float_dot(narrow, target).operand)
    else:
        if target.is_cpu and sizes.product(window.kernel) >= 2 * sizes.product(window.strides):
            before, read = _with_channels_last(x, elements)
        element = read((image.index, source, *at))
        axes = zip(at, shape_of(x)[2:], window.pads, strict=True)
        edges = [(i, extent) for i, extent, pads in axes if not all(sizes.same(pad, 0) for pad in pads)]
        a = expr.guarded(edges, element, Const(0, element.dtype))
    whole, inputs = None, [image, channel, *axes_of(shape_of(x)[2:], "y")]
    unrolls = copies_input(node) and not target.is_cpu
    if (groups == 1 or target.is_cpu) and (unrolls or not copies_input(node)):
        element = read((image.index, source, *index_of(inputs[2:])))
        whole = Image(inputs, element, window, [*taps, channel])

    def finish(store: Store) -> list[Step]:
        step = Product(
            [group], [image, *spatial], column, [*taps, channel], a, b, total, store, narrow, whole
        )
        return (windows.with_vectors(step) if unrolls else None) or [*before, step]

    return Anchor((image.index, filter_, *index_of(spatial)), channels_last(len(shape)), total, finish)


def _stencil(node: Node, elements: Elements) -> Anchor:
    x, shape, window = operands(node)[0], shape_of(node.output), node.attrs["window"]
    image, channel, spatial = Axis("image", shape[0]), Axis("c", shape[1]), axes_of(shape[2:], "x")
    taps, function = axes_of(window.kernel, "t"), node.attrs.get("function", "add")
    total, at = _total(node, [image, channel, *spatial]), _window_index(window, spatial, taps)
    source = channel.index // (shape[1] // node.attrs["group"]) if node.op == "conv" else channel.index
    element = elements.at(x, (image.index, source, *at))
    inputs = axes_of(shape_of(x)[2:], "y")
    whole = elements.at(x, (image.index, source, *index_of(inputs)))
    term = expr.cast(element, total.dtype)
    if node.op == "conv":
        weight = elements.at(operands(node)[1], (channel.index, 0, *index_of(taps)))
        weight = expr.repacked(weight, [*taps, channel])
        term = Call("multiply", [term, expr.cast(weight, total.dtype)])
    guarded = Guarded(list(zip(at, shape_of(x)[2:], strict=True)), term, expr.identity(function, total.dtype))
    # Too few channels to fill a vector stay in planes, if that is how they come.
    planar = (
        estimate(shape[1]) < FEW_CHANNELS
        and isinstance(element, Load)
        and expr.spread(element.address, channel) != 1
    )
    order = list(range(len(shape))) if planar else channels_last(len(shape))
    axes = [image, channel, *spatial]

    def finish(store: Store) -> list[Step]:
        return [
            Stencil(
                [axes[n] for n in order],
                channel,
                spatial,
                taps,
                window,
                function,
                guarded,
                total,
                store,
                element,
                whole,
                inputs,
            )
        ]

    return Anchor(index_of(axes), order, total, finish)


def _attention(node: Node, match: AttentionMatch, elements: Elements) -> Anchor:
    (weights, values), (queries, keys), shape = operands(node), operands(match.product), shape_of(node.output)
    batch, query, column = axes_of(shape[:-2], "b"), Axis("query", shape[-2]), Axis("n", shape[-1])
    key, depth = Axis("key", shape_of(weights)[-1]), Axis("d", shape_of(queries)[-1])
    product, outer = Slot(dtypes.FLOAT32, [*batch, query, key]), []

    def supply(index: Index) -> Expr:
        outer.append(index[:-2])
        return product

    index = broadcast_index((*index_of(batch), query.index, key.index), shape_of(weights))
    for view in match.views:
        index = source_index(view, index)
    elements.supplied[match.product.output] = supply
    score = by_reciprocal(elements.at(match.score, index))
    elements.nodes.update(dict.fromkeys(match.inner))
    q = elements.at(queries, (*broadcast_index(outer[0], shape_of(queries)[:-2]), query.index, depth.index))
    k = elements.at(keys, (*broadcast_index(outer[0], shape_of(keys)[:-2]), depth.index, key.index))
    v = elements.at(
        values, (*broadcast_index(index_of(batch), shape_of(values)[:-2]), key.index, column.index)
    )
    # Heads go back where the queries had them, so that merging them again is a view.
    order = memory_order(q.address, [*batch, query]) if isinstance(q, Load) else list(range(len(batch) + 1))
    total, narrow = _total(node, [*batch, query, column]), _narrow(elements, queries, keys, values)

    def finish(store: Store) -> list[Step]:
        return [
            Attention(
                batch,
                query,
                key,
                depth,
                column,
                q,
                k,
                v,
                product,
                score,
                match.zero_masked,
                total,
                store,
                narrow,
            )
        ]

    return Anchor(index_of([*batch, query, column]), [*order, len(batch) + 1], total, finish)
