"""Convolutions, pools, resizing and matrix products. Transposes wrap the operators that need NCHW."""

import struct
from typing import Any

import tflite
from onnx_exec.converters.builder import Builder, permutation
from onnx_exec.converters.tflite.operation import Operation, translates
from onnx_exec.ir.graph import Value

_POOLS = {"AVERAGE_POOL_2D": "AveragePool", "MAX_POOL_2D": "MaxPool"}
# The order of the filter's axes, and of the image's.
_CONVOLUTIONS = {
    "CONV_2D": ("ohwi", "nhwc"),
    "DEPTHWISE_CONV_2D": ("ihwo", "nhwc"),
    "CONV_3D": ("dhwio", "ndhwc"),
}


def _positive(what: str, sizes: list[Any]) -> list[int]:
    if not all(size is not None and size > 0 for size in sizes):
        raise ValueError(f"it has the {what} {sizes}")
    return sizes


def _strides(op: Operation, axes: str = "HW") -> list[int]:
    return _positive("strides", [op.option("Stride" + axis) for axis in axes])


def _window(op: Operation, kernel: list[Any], axes: str = "HW") -> dict[str, Any]:
    """The ONNX attributes of a sliding window. Pads are explicit where they hold for any input size."""
    strides = _strides(op, axes)
    dilations = _positive("dilations", [op.option(f"Dilation{axis}Factor", 1) for axis in axes])
    attrs: dict[str, Any] = {"kernel_shape": _positive("kernel", kernel), "strides": strides}
    if max(dilations) > 1:
        attrs["dilations"] = dilations
    if op.option("Padding") == tflite.Padding.VALID:
        return attrs
    totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    if any(total and stride > 1 for total, stride in zip(totals, strides)):
        return {**attrs, "auto_pad": "SAME_UPPER"}
    return {**attrs, "pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


@translates(*_CONVOLUTIONS, activates=True)
def convolution(build: Builder, op: Operation) -> Value:
    filter_layout, layout = _CONVOLUTIONS[op.name]
    spatial = layout[1:-1]
    sizes = dict(zip(filter_layout, op.tensor(1).shape, strict=True))
    channels = op.tensor(0).shape[-1] if op.rank(0) else None
    if channels is None and op.name == "DEPTHWISE_CONV_2D":
        channels = sizes["o"] and sizes["o"] // op.option("DepthMultiplier")
    group = channels // sizes["i"] if channels and sizes["i"] else 1
    weights = op.real(1, permutation(filter_layout, "oi" + spatial))
    window = _window(op, [sizes[axis] for axis in spatial], spatial.upper())
    return build.channels_first("Conv", op.real(0), layout, weights, op.optional(2), group=group, **window)


def _transposed_convolution(
    build: Builder, op: Operation, x: Value, bias: Value | None, strides: list[int], same: bool, out: Any
) -> Value:
    """The gradient of the convolution that reads an image of height and width `out`."""
    kernel = _positive("kernel", [*op.tensor(1).shape[1:3]])
    weights = op.real(1, permutation("ohwi", "iohw"))
    if isinstance(out, Value):
        # The sizes come at run time: compute the most that they can be, then crop.
        spare = [stride - 1 for stride in strides]
        y = build.channels_first(
            "ConvTranspose", x, "nhwc", weights, bias, strides=strides, output_padding=spare
        )
        excess = build("Sub", build("Sub", build("Shape", y, start=1, end=3), spare), out)
        starts = build("Div", build("Max", excess, 0), 2)
        return build("Slice", y, starts, build("Add", starts, out), [1, 2])
    excesses = []
    for size, extent, stride in zip(_positive("output size", out), kernel, strides, strict=True):
        steps = (size - 1) // stride if same else (size - extent) // stride
        excesses.append(steps * stride + extent - size)
    begins = [max(excess, 0) // 2 for excess in excesses]
    ends = [max(excess, 0) - begin for excess, begin in zip(excesses, begins)]
    spare = [max(-excess, 0) for excess in excesses]
    return build.channels_first(
        "ConvTranspose", x, "nhwc", weights, bias, strides=strides, pads=begins + ends, output_padding=spare
    )


@translates("TRANSPOSE_CONV", activates=True)
def transpose_conv(build: Builder, op: Operation) -> Value:
    shape = op.sizes(0)
    out = build("Slice", shape, [1], [3]) if shape.const is None else shape.const[1:3].tolist()
    same = op.option("Padding") == tflite.Padding.SAME
    return _transposed_convolution(build, op, op.real(2), op.optional(3), _strides(op), same, out)


@translates("Convolution2DTransposeBias (custom)")
def mediapipe_transpose_conv(build: Builder, op: Operation) -> Value:
    """The options are a C struct, in which SAME padding is 1."""
    padding, stride_w, stride_h = struct.unpack_from("<3i", op.options)
    out = [*op.outputs[0].shape[1:3]]
    if None in out:
        raise op.unsupported("an image size that is not fixed")
    strides = _positive("strides", [stride_h, stride_w])
    return _transposed_convolution(build, op, op.real(0), op.optional(2), strides, padding == 1, out)


def _pool(build: Builder, op: Operation, kind: str, x: Value) -> Value:
    window = _window(op, [op.option("FilterHeight"), op.option("FilterWidth")])
    return build.channels_first(kind, x, "nhwc", **window)


@translates(*_POOLS, activates=True)
def pool(build: Builder, op: Operation) -> Value:
    return _pool(build, op, _POOLS[op.name], op.real(0))


@translates("L2_POOL_2D", activates=True)
def root_mean_square_pool(build: Builder, op: Operation) -> Value:
    x = op.real(0)
    return build("Sqrt", _pool(build, op, "AveragePool", build("Mul", x, x)))


@translates("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(build: Builder, op: Operation) -> Value:
    size = 2 * op.option("Radius") + 1
    alpha, beta, bias = (op.option(name, 0.0) for name in ("Alpha", "Beta", "Bias"))
    return build.channels_first(
        "LRN", op.real(0), "nhwc", size=size, alpha=alpha * size, beta=beta, bias=bias
    )


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(build: Builder, op: Operation) -> Value:
    grid = "half_pixel" if op.option("HalfPixelCenters") else "asymmetric"
    if op.option("AlignCorners"):
        if grid == "half_pixel":
            raise op.unsupported("both align_corners and half_pixel_centers")
        grid = "align_corners"
    attrs = {"coordinate_transformation_mode": grid, "mode": "linear"}
    if op.name == "RESIZE_NEAREST_NEIGHBOR":
        attrs.update(mode="nearest", nearest_mode="floor" if grid == "asymmetric" else "round_prefer_ceil")
    return build.channels_first("Resize", op.real(0), "nhwc", None, None, op.sizes(1), axes=[2, 3], **attrs)


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(build: Builder, op: Operation) -> Value:
    kind = "DepthToSpace" if op.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    (size,) = _positive("block size", [op.option("BlockSize")])
    return build.channels_first(kind, op.real(0), "nhwc", blocksize=size)


@translates("FULLY_CONNECTED", activates=True)
def fully_connected(build: Builder, op: Operation) -> Value:
    if op.option("WeightsFormat"):
        raise op.unsupported("shuffled weights")
    x, bias = op.real(0), op.optional(2)
    if op.option("KeepNumDims") and op.rank(0) != 2:
        y = build("MatMul", x, op.real(1, [1, 0]))
        return y if bias is None else build("Add", y, bias)
    weights, (_, width) = op.real(1), op.tensor(1).shape
    if width is None:
        x = build.reshape(x, build("Concat", [-1], build("Shape", weights, start=1), axis=0))
    elif op.tensor(0).shape[1:] != (width,):
        x = build.reshape(x, [-1, width])
    return build("Gemm", x, weights, bias, transB=1)


@translates("BATCH_MATMUL")
def batch_matmul(build: Builder, op: Operation) -> Value:
    def operand(index: int, adjoint: str) -> Value:
        perm = range(op.rank(index))
        return op.real(index, [*perm[:-2], perm[-1], perm[-2]] if op.option(adjoint) else ())

    return build("MatMul", operand(0, "AdjX"), operand(1, "AdjY"))
