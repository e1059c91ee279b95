"""NCHW or NHWC for a model's images. This adds Transposes at its ends, for simplification to cancel."""

from collections import defaultdict
from dataclasses import replace

from onnx_exec.interpreter.infer import infer
from onnx_exec.ir import families
from onnx_exec.ir.graph import Graph, Model, Node, Value
from onnx_exec.passes.transposes import inverse, permutation

CHANNEL_AXES = {"nchw": 1, "nhwc": 3}
# The transposition that leads to each layout from the other.
TOWARDS = {"nchw": [0, 3, 1, 2], "nhwc": [0, 2, 3, 1]}

_KEEPS_AXES = families.UNARY | families.BROADCASTING | families.REDUCTIONS
_KEEPS_AXES |= families.names(
    """Clip PRelu Concat Split Slice Pad Tile Resize Upsample QuantizeLinear DequantizeLinear Softmax
    LogSoftmax"""
)


def set_layout(model: Model, layout: str) -> list[str]:
    """Put the 4-D inputs and outputs in `layout`, and return the names of those that changed."""
    graph, perm, opset = model.graph, TOWARDS[layout], model.opsets.setdefault("", 13)
    infer(graph)
    axes = _channel_axes(graph)
    # Where no convolution tells, a value is like the other inputs, or else as its file format has it.
    usual = next((axes[value] for value in graph.inputs if value in axes), 3 if model.channels_last else 1)
    weights = {value for node in graph.nodes if node.op in families.SPATIAL for value in node.inputs[1:]}
    wrong_axis = CHANNEL_AXES["nhwc" if layout == "nchw" else "nchw"]

    def needs_turning(value: Value, declared: Value) -> bool:
        is_image = _is_4d(declared) and value not in graph.defaults and value not in weights
        return is_image and axes.get(value, usual) == wrong_axis

    def turned(declared: Value) -> Value:
        return Value(declared.name, declared.dtype, declared.shape and tuple(declared.shape[n] for n in perm))

    changed = []
    for position, (value, public) in enumerate(zip(graph.outputs, model.outputs)):
        if needs_turning(value, declared := value if public.shape is None else public):
            graph.outputs[position] = result = turned(declared)
            model.outputs[position] = replace(result, name=public.name)
            graph.nodes.append(Node("Transpose", [value], [result], {"perm": perm}, opset=opset))
            changed.append(public.name)
    for position, value in enumerate(graph.inputs):
        if needs_turning(value, value):
            graph.inputs[position] = entry = turned(value)
            graph.nodes.insert(0, Node("Transpose", [entry], [value], {"perm": inverse(perm)}, opset=opset))
            changed.append(value.name)
    return changed


def _is_4d(value: Value | None) -> bool:
    return value is not None and not value.containers and len(value.shape or ()) == 4


def _channel_axes(graph: Graph) -> dict[Value, int]:
    """Which axis holds the channels, for the values that simple steps connect to a convolution or a pool."""
    links: defaultdict[Value, list[tuple[Value, list[int]]]] = defaultdict(list)
    pending = []
    for node in graph.nodes:
        images = [v for v in (*node.inputs, *node.outputs) if v and v.const is None and _is_4d(v)]
        if node.op in families.SPATIAL:
            pending += [(value, 1) for value in images if value in (node.inputs[0], node.outputs[0])]
        elif node.op == "Transpose" or node.op in _KEEPS_AXES:
            perm = (permutation(node) or []) if node.op == "Transpose" else [0, 1, 2, 3]
            for source in images[:-1] if len(perm) == 4 else ():
                links[images[-1]].append((source, perm))
                links[source].append((images[-1], inverse(perm)))
    axes: dict[Value, int] = {}
    for value, axis in pending:  # The list grows, so the nearest convolution decides.
        if value not in axes:
            axes[value] = axis
            pending += [(other, moves[axis]) for other, moves in links[value]]
    return axes
