"""`onnx-exec bench`."""

import sys
import time
from functools import partial
from typing import Annotated

import numpy as np
import typer

from onnx_exec.cli import arguments, timing
from onnx_exec.cli.display import milliseconds, print_json, say
from onnx_exec.converters.load import load_model
from onnx_exec.ir.printer import format_shape
from onnx_exec.session import InferenceSession


def bench(
    model: arguments.ModelArgument,
    inputs: arguments.InputsArgument = None,
    runs: Annotated[
        int | None, typer.Option(min=1, help="How many runs to time, in place of --seconds.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep running.")] = 3,
    warmup: Annotated[int, typer.Option(min=1, help="Untimed runs after the first.")] = 3,
    device: arguments.DeviceOption = None,
    precision: arguments.PrecisionOption = None,
    shape: arguments.ShapeOption = None,
    preprocess: arguments.PreprocessOption = "torch",
    seed: arguments.SeedOption = 0,
    fuse: arguments.FuseOption = True,
    pack: arguments.PackOption = True,
    as_json: arguments.JsonOption = False,
) -> None:
    """Time a model, from NumPy arrays in to NumPy arrays out."""
    start = time.perf_counter()
    loaded = load_model(model)
    session = InferenceSession(loaded, device, precision, fuse=fuse, pack=pack, seed=seed)
    load_seconds = time.perf_counter() - start
    feeds = arguments.gather_feeds(loaded, inputs, shape, preprocess, seed)
    call = partial(session.run, None, feeds)
    _, first_seconds = timing.first_call(call)
    timing.repeat(call, warmup)
    times = timing.repeat(call, runs) if runs else timing.repeat(call, sys.maxsize, seconds)
    least, median, slow = np.percentile(times, [0, 50, 90]).tolist()
    figures = {"load": load_seconds, "first_run": first_seconds, "min": least, "median": median, "p90": slow}
    shapes = {name: list(x.shape) for name, x in feeds.items() if isinstance(x, np.ndarray)}

    if as_json:
        print_json(
            {
                "device": session.device.id,
                "precision": precision,
                "shapes": shapes,
                "runs": len(times),
                **{f"{name}_ms": figure * 1e3 for name, figure in figures.items()},
                "device_bytes": session.device_bytes,
            }
        )
        return
    say(f"device:    {session.device.name} ({session.device.id}), {session.device_bytes / 1e6:.1f} MB held")
    say(f"inputs:    {', '.join(name + format_shape(sizes) for name, sizes in shapes.items())}")
    say(f"load:      {milliseconds(load_seconds)}")
    say(f"first run: {milliseconds(first_seconds)}")
    say(
        f"latency:   {milliseconds(median)} median of {len(times)} runs "
        f"(min {milliseconds(least)}, 90th percentile {milliseconds(slow)})"
    )
