"""`onnx-exec profile`."""

import dataclasses
import itertools
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_exec.cli import arguments, timing
from onnx_exec.cli.display import compile_progress, milliseconds, print_json, print_table, say
from onnx_exec.converters.load import load_model
from onnx_exec.runtime.profile import ProfiledStep
from onnx_exec.session import InferenceSession


def profile(
    model: arguments.ModelArgument,
    inputs: arguments.InputsArgument = None,
    runs: Annotated[int, typer.Option(min=1, help="Each time is the median of this many runs.")] = 5,
    top: Annotated[int | None, typer.Option(min=1, help="Show only the slowest steps.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this file.")] = None,
    kernels: Annotated[Path | None, typer.Option(help="Save the generated OpenCL C in this folder.")] = None,
    device: arguments.DeviceOption = None,
    precision: arguments.PrecisionOption = None,
    shape: arguments.ShapeOption = None,
    preprocess: arguments.PreprocessOption = "torch",
    seed: arguments.SeedOption = 0,
    fuse: arguments.FuseOption = True,
    pack: arguments.PackOption = True,
    as_json: arguments.JsonOption = False,
) -> None:
    """Time each fused kernel and host step."""
    loaded = load_model(model)
    feeds = arguments.gather_feeds(loaded, inputs, shape, preprocess, seed)
    session = InferenceSession(loaded, device, precision, fuse=fuse, pack=pack, seed=seed)
    call = partial(session.run, None, feeds)
    with compile_progress():
        call()
        session.profile(feeds)
    steps = _median_steps([session.profile(feeds) for _ in range(runs)])
    whole, total = statistics.median(timing.repeat(call, runs)), sum(step.seconds for step in steps)
    if trace:
        trace.write_text(json.dumps(_chrome_trace(steps)))
    saved = _save_kernels(steps, kernels) if kernels else 0

    numbered = list(enumerate(steps))
    if top:
        numbered = sorted(numbered, key=lambda entry: -entry[1].seconds)[:top]
    if as_json:
        records = [{"step": number, **_record(step)} for number, step in numbered]
        print_json(
            {
                "device": session.device.id,
                "steps": records,
                "sum_ms": total * 1e3,
                "end_to_end_ms": whole * 1e3,
            }
        )
        return
    print_table(
        ["step", "ms", "share", "GFLOP/s", "engine", "operators", "node", "detail"],
        (_row(number, step, total) for number, step in numbered),
        right=["step", "ms", "share", "GFLOP/s"],
    )
    on_host = sum(step.engine != "opencl" for step in steps)
    say()
    say(f"device:     {session.device.name} ({session.device.id})")
    say(f"steps:      {milliseconds(total)} in {len(steps)} steps, {on_host} of them on the host")
    say(f"end to end: {milliseconds(whole)}")
    if kernels:
        say(f"kernels:    {saved} programs saved in {kernels}")


def _median_steps(profiles: list[list[ProfiledStep]]) -> list[ProfiledStep]:
    """Random operators can steer control flow, so only runs that took the first one's steps count."""
    path = [step.nodes for step in profiles[0]]
    alike = [steps for steps in profiles if [step.nodes for step in steps] == path]
    return [
        dataclasses.replace(repeats[0], seconds=statistics.median(step.seconds for step in repeats))
        for repeats in zip(*alike)
    ]


def _record(step: ProfiledStep) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(step).items() if name != "source"}


def _row(number: int, step: ProfiledStep, total: float) -> list[Any]:
    share = f"{step.seconds / total:.1%}" if total else ""
    speed = f"{step.flops / step.seconds / 1e9:.1f}" if step.flops and step.seconds else ""
    node = next(filter(None, step.nodes), "")
    return [
        number,
        f"{step.seconds * 1e3:.3f}",
        share,
        speed,
        step.engine,
        " ".join(step.operators),
        node,
        step.detail,
    ]


def _chrome_trace(steps: list[ProfiledStep]) -> dict[str, Any]:
    """Complete events, laid end to end. The format counts in microseconds."""
    starts = itertools.accumulate((step.seconds for step in steps), initial=0.0)
    events = [
        {
            "name": " ".join(step.operators),
            "cat": step.engine,
            "ph": "X",
            "ts": start * 1e6,
            "dur": step.seconds * 1e6,
            "pid": 0,
            "tid": int(step.engine == "opencl"),
            "args": _record(step),
        }
        for start, step in zip(starts, steps)
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _save_kernels(steps: list[ProfiledStep], folder: Path) -> int:
    """Each program once, named after the first step that uses it."""
    folder.mkdir(parents=True, exist_ok=True)
    first_users = {step.source: number for number, step in reversed(list(enumerate(steps))) if step.source}
    for source, number in first_users.items():
        (folder / f"step_{number:03}.cl").write_text(source, encoding="utf-8")
    return len(first_users)
