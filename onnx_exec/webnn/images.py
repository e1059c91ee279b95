"""Convolutions, pools and resampling, in every layout. Padding is [top, bottom, left, right]."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_exec.converters.builder import permutation
from onnx_exec.ir.graph import Value
from onnx_exec.webnn import checks
from onnx_exec.webnn.checks import FLOATS
from onnx_exec.webnn.registry import operator
from onnx_exec.webnn.tracing import TracingBuilder

INPUT_LAYOUTS = ("nchw", "nhwc")


def axis_sizes(name: str, x: Value, option: str, layout: str, layouts: Sequence[str]) -> dict[str, int]:
    """The size of each axis of a 4-D operand, by the axis's letter."""
    return dict(zip(checks.choice(option, layout, layouts), checks.ranked(name, x, 4)))


def _window(padding: Any, strides: Any, dilations: Any) -> dict[str, Any]:
    top, bottom, left, right = checks.integers("padding", padding, 4)
    return {
        "pads": [top, left, bottom, right],
        "strides": checks.integers("strides", strides, 2, least=1),
        "dilations": checks.integers("dilations", dilations, 2, least=1),
    }


def _slack(image: dict[str, int], kernel: Sequence[int], window: dict[str, Any]) -> list[int]:
    """How far the window can slide down and across the padded image."""
    padded = [image[axis] + window["pads"][i] + window["pads"][i + 2] for i, axis in enumerate("hw")]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, window["dilations"])]
    if any(span > size for span, size in zip(spans, padded)):
        raise ValueError(f"the window spans {spans}, which is more than the padded image's {padded}")
    return [size - span for size, span in zip(padded, spans)]


@operator(FLOATS)
def conv2d(
    build: TracingBuilder,
    input: Value,
    filter: Value,
    *,
    padding: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    input_layout: str = "nchw",
    filter_layout: str = "oihw",
    bias: Value | None = None,
) -> Value:
    image = axis_sizes("input", input, "input_layout", input_layout, INPUT_LAYOUTS)
    kernel = axis_sizes("filter", filter, "filter_layout", filter_layout, ("oihw", "hwio", "ohwi", "ihwo"))
    groups, window = checks.integer("groups", groups, 1), _window(padding, strides, dilations)
    if image["c"] != kernel["i"] * groups or kernel["o"] % groups:
        raise ValueError(
            f"the {input_layout} input has {image['c']} channels, which does not suit an {filter_layout} "
            f"filter of {kernel['i']} input and {kernel['o']} output channels with groups={groups}"
        )
    checks.shaped("bias", bias, [kernel["o"]])
    _slack(image, [kernel["h"], kernel["w"]], window)
    weights = build.transpose(filter, permutation(filter_layout, "oihw"))
    return build.channels_first("Conv", input, input_layout, weights, bias, group=groups, **window)


@operator(FLOATS)
def conv_transpose2d(
    build: TracingBuilder,
    input: Value,
    filter: Value,
    *,
    padding: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    output_padding: Sequence[int] = (0, 0),
    output_sizes: Sequence[int] | None = None,
    groups: int = 1,
    input_layout: str = "nchw",
    filter_layout: str = "iohw",
    bias: Value | None = None,
) -> Value:
    """`output_sizes` takes the place of `output_padding`."""
    image = axis_sizes("input", input, "input_layout", input_layout, INPUT_LAYOUTS)
    kernel = axis_sizes("filter", filter, "filter_layout", filter_layout, ("iohw", "hwoi", "ohwi"))
    groups, window = checks.integer("groups", groups, 1), _window(padding, strides, dilations)
    if image["c"] != kernel["i"] or image["c"] % groups:
        raise ValueError(
            f"the {input_layout} input has {image['c']} channels, which does not suit an {filter_layout} "
            f"filter of {kernel['i']} input channels with groups={groups}"
        )
    checks.shaped("bias", bias, [kernel["o"] * groups])
    strides, pads = window["strides"], window["pads"]
    extra = checks.integers("output_padding", output_padding, 2)
    for i, axis in enumerate("hw"):
        if output_sizes is None:
            checks.integer(f"output_padding[{i}]", extra[i], 0, strides[i] - 1)
            continue
        span = (kernel[axis] - 1) * window["dilations"][i] + 1
        least = (image[axis] - 1) * strides[i] + span - pads[i] - pads[i + 2]
        size = checks.integers("output_sizes", output_sizes, 2)[i]
        extra[i] = checks.integer(f"output_sizes[{i}]", size, least, least + strides[i] - 1) - least
    weights = build.transpose(filter, permutation(filter_layout, "iohw"))
    return build.channels_first(
        "ConvTranspose", input, input_layout, weights, bias, group=groups, output_padding=extra, **window
    )


def _pool(name: str, op: str) -> None:
    @operator(FLOATS, name)
    def pool(
        build: TracingBuilder,
        input: Value,
        *,
        window_dimensions: Sequence[int] | None = None,
        padding: Sequence[int] = (0, 0, 0, 0),
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        layout: str = "nchw",
        output_shape_rounding: str = "floor",
        output_sizes: Sequence[int] | None = None,
    ) -> Value:
        """The window is the whole image by default. `output_sizes` takes the place of the rounding."""
        image = axis_sizes("input", input, "layout", layout, INPUT_LAYOUTS)
        whole = [image["h"], image["w"]]
        kernel = checks.integers(
            "window_dimensions", whole if window_dimensions is None else window_dimensions, 2, 1
        )
        window = _window(padding, strides, dilations)
        rounding = checks.choice("output_shape_rounding", output_shape_rounding, ("floor", "ceil"))
        for i, (slack, stride) in enumerate(zip(_slack(image, kernel, window), window["strides"])):
            least, most = slack // stride + 1, -(-slack // stride) + 1
            size = most if rounding == "ceil" else least
            if output_sizes is not None:
                size = checks.integers("output_sizes", output_sizes, 2)[i]
                checks.integer(f"output_sizes[{i}]", size, least, most)
            # Padding counts in no pool, so more of it makes room for the last window.
            window["pads"][i + 2] += max((size - 1) * stride - slack, 0)
        return build.channels_first(op, input, layout, kernel_shape=kernel, **window)


_pool("average_pool2d", "AveragePool")
_pool("l2_pool2d", "LpPool")
_pool("max_pool2d", "MaxPool")


@operator((*FLOATS, "int8", "uint8"))
def resample2d(
    build: TracingBuilder,
    input: Value,
    *,
    mode: str = "nearest-neighbor",
    scales: Sequence[float] = (1, 1),
    sizes: Sequence[int] | None = None,
    axes: Sequence[int] = (2, 3),
) -> Value:
    """`sizes` takes the place of `scales`."""
    target = list(checks.ranked("input", input, 4))
    axes = checks.axes(checks.integers("axes", axes, 2), input)
    if sizes is None:
        if len(scales) != 2 or min(checks.finite("a scale", scale) for scale in scales) <= 0:
            raise ValueError(f"scales is {scales!r}, but must be two numbers above 0")
        sizes = [math.floor(target[axis] * scale) for axis, scale in zip(axes, scales)]
    for axis, size in zip(axes, checks.integers("sizes", sizes, 2, least=1)):
        target[axis] = size
    is_linear = checks.choice("mode", mode, ("nearest-neighbor", "linear")) == "linear"
    target = checks.dimensions("the output's shape", target)
    return build("Resize", input, None, None, target, mode="linear" if is_linear else "nearest")
