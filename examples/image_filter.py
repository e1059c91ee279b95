"""Blurs a picture or turns it grey, and writes it beside the original.

    python examples/image_filter.py photo.png out.png --blur 10 --layout nhwc --tensors device

Without --blur, the filter is a grayscale that keeps alpha. The graph is built with WebNN.
"""

import argparse
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import numpy as np
from PIL import Image

import onnx_exec
from onnx_exec import vision
from onnx_exec.webnn import ML, MLContext, MLGraph

MAX_RADIUS = 50
DATA_TYPES = {"fp32": "float32", "fp16": "float16"}
# The shares of red, green and blue in ITU-R BT.709's luma.
LUMA = [0.2126, 0.7152, 0.0722, 0]


def build_filter(context: MLContext, pixels: np.ndarray, layout: str, radius: int | None) -> MLGraph:
    """A box blur of that radius, or else a grayscale, for RGBA batches like `pixels`."""
    builder = context.create_graph_builder()
    image = builder.input("image", pixels.shape, pixels.dtype.name)
    if radius is None:
        mixing = np.array([LUMA, LUMA, LUMA, [0, 0, 0, 1]], pixels.dtype).reshape(4, 4, 1, 1)
        result = builder.conv2d(image, builder.constant(mixing), input_layout=layout)
    else:
        side = 2 * radius + 1
        box = builder.constant(np.full((4, 1, side, side), 1 / side**2, pixels.dtype))
        result = builder.conv2d(image, box, padding=[radius] * 4, groups=4, input_layout=layout)
    return builder.build({"result": result})


def to_batch(rgba: np.ndarray, layout: str, data_type: str) -> np.ndarray:
    batch = rgba[None] / 255
    return np.ascontiguousarray(batch.transpose(0, 3, 1, 2) if layout == "nchw" else batch, data_type)


def to_rgba(batch: np.ndarray, layout: str) -> np.ndarray:
    levels = batch[0].transpose(1, 2, 0) if layout == "nchw" else batch[0]
    return np.rint(levels.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)


def on_host(context: MLContext, graph: MLGraph, pixels: np.ndarray) -> tuple[Callable, Callable]:
    """A function that computes, and one that returns the result. Every call moves the pixels both ways."""

    def compute() -> np.ndarray:
        return context.compute(graph, {"image": pixels})["result"]

    return compute, compute


def on_device(context: MLContext, graph: MLGraph, pixels: np.ndarray) -> tuple[Callable, Callable]:
    """The same, with the pixels written once and read once."""
    source, target = (context.create_tensor(pixels.shape, pixels.dtype.name) for _ in range(2))
    context.write_tensor(source, pixels)

    def compute() -> None:
        context.dispatch(graph, {"image": source}, {"result": target})
        graph.session.device.synchronize()

    return compute, lambda: context.read_tensor(target)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture")
    parser.add_argument("output", help="the .png file to write")
    parser.add_argument("--blur", type=int, metavar="RADIUS", help=f"from 1 to {MAX_RADIUS}")
    parser.add_argument("--device", help="auto, gpu, cpu, numpy, or an id from `onnx-exec devices`")
    parser.add_argument("--precision", choices=DATA_TYPES, default="fp32")
    parser.add_argument("--layout", choices=["nchw", "nhwc"], default="nhwc")
    parser.add_argument("--tensors", choices=["host", "device"], default="host")
    arguments = parser.parse_args()
    if arguments.blur is not None and not 1 <= arguments.blur <= MAX_RADIUS:
        parser.error(f"the radius must be from 1 to {MAX_RADIUS}")
    if not arguments.output.lower().endswith(".png"):
        parser.error("the output's name must end in .png")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    original = Image.fromarray(vision.load_image(arguments.picture, alpha=True))
    # A blur needs colours weighted by their alpha. Beyond its edges, the picture is transparent.
    mode = "RGBA" if arguments.blur is None else "RGBa"
    pixels = to_batch(np.asarray(original.convert(mode)), arguments.layout, DATA_TYPES[arguments.precision])
    context = ML().create_context(device=arguments.device)

    start = time.perf_counter()
    graph = build_filter(context, pixels, arguments.layout, arguments.blur)
    compute, result = (on_device if arguments.tensors == "device" else on_host)(context, graph, pixels)
    compute()  # The first call compiles.
    build_seconds = time.perf_counter() - start
    compute_seconds = statistics.median(timeit.repeat(compute, number=1, repeat=9))

    filtered = Image.frombytes(mode, original.size, to_rgba(result(), arguments.layout).tobytes())
    Image.fromarray(np.hstack([original, filtered.convert("RGBA")])).save(arguments.output)
    print(f"device:  {graph.session.device.name}")
    print(f"build:   {build_seconds * 1e3:.1f} ms")
    print(f"compute: {compute_seconds * 1e3:.3f} ms")


if __name__ == "__main__":
    try:
        main()
    except (onnx_exec.Error, OSError) as error:
        sys.exit(f"error: {error}")
