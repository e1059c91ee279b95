"""Tiny models whose constants would fill any machine's memory.

Run as a program, it opens each of them in every way under caps on memory and time, and prints as JSON
the most bytes that each way held.
"""

import contextlib
import json
import signal
import sys
import tracemalloc

import numpy as np
from graphs import normal, parse
from mutations import CPU_SECONDS, limit_process

import onnx_exec
from onnx_exec.errors import LimitError
from onnx_exec.interpreter import folding

SIDE = 100_000
WEIGHTS = {
    "zero": 0,
    "one": 1,
    "side": SIDE,
    "huge": SIDE**2,
    "square": [SIDE, SIDE],
    "tall": [SIDE, 1],
    "wide": [1, SIDE],
    "pads": [0, 0, SIDE, SIDE],
    "scales": np.float32([1, 1, SIDE, SIDE]),
    "pixel": normal(1, 1, 1, 1),
    "c": normal(2, 2),
    "values": np.float32([0, 1]),
    "picks": np.zeros(2000, np.int64),
    "row": normal(1, 2000),
    "grid": [1, 1, SIDE, SIDE],
    "block": normal(256, 256, 1, 1),
    "scale": np.float32(-1.5),
}
# Each makes `big`, of at least 10^9 elements.
SINGLE = {
    "ConstantOfShape": "a = ConstantOfShape(square)  big = Exp(a)",
    "Expand": "a = Expand(scale, square)  big = Flatten<axis=0>(a)",
    "Tile": "big = Tile(c, square)",
    "Range": "a = Range(zero, huge, one)  big = Cast<to=1>(a)",
    "Pad": "big = Pad(c, pads)",
    "Resize": 'big = Resize<mode="linear">(pixel, , scales)',
    "OneHot": "big = OneHot(zero, huge, values)",
    "EyeLike": "a = ConstantOfShape(square)  big = EyeLike(a)",
    "Trilu": "a = ConstantOfShape(square)  big = Trilu(a)",
    "MatMul": "a = ConstantOfShape(tall)  b = ConstantOfShape(wide)  big = MatMul(a, b)",
    "Add": "a = Flatten<axis=2>(row)  b = Add(a, row)  d = Unsqueeze(b, last)  big = Add(d, row)",
    "Gather": "a = Gather(row, picks)  b = Unsqueeze(a, first)  big = Gather(b, picks)",
    "Conv": f"big = Conv<pads=[0,0,{SIDE},{SIDE}]>(pixel, pixel)",
    "MaxPool": f"big = MaxPool<kernel_shape=[1,1], pads=[0,0,{SIDE},{SIDE}]>(pixel)",
    "AffineGrid": "a = Pad(c, column)  b = Unsqueeze(a, first)  big = AffineGrid(b, grid)",
}


def chain(start, link, length):
    links = (link.format(x=f"v{n}", y=f"v{n + 1}") for n in range(length))
    return f"v0 = {start}  {'  '.join(links)}  big = Identity(v{length})"


# No node adds much to what it reads, but together they would.
CHAINS = {
    "doubling": chain("Neg(c)", "{y}a = Neg({x})  {y} = Concat<axis=0>({x}, {y}a)", 30),
    "copies": chain("Neg(block)", "{y} = Neg({x})", 300),
    "scaled_weights": chain("Conv(x, block)", "{y} = Mul({x}, scale)", 300),
}


def model_of(nodes):
    text = f"g (float[1,256,1,1] x) => (float y) {{ {nodes}  y = ReduceMax<keepdims=0>(big) }}"
    return parse(text, 20, **WEIGHTS, first=[0], last=[-1], column=[0, 0, 0, 1])


def peak_bytes(function):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    tracemalloc.start()
    function()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def peaks(model, device):
    def run():
        with contextlib.suppress(LimitError):
            session.run(None, {"x": normal(1, 256, 1, 1)})
            raise AssertionError("it ran")

    found = {
        "load": peak_bytes(lambda: onnx_exec.InferenceSession(model, "numpy")),
        "convert": peak_bytes(lambda: onnx_exec.convert(model, check=False)),
    }
    if device:
        session = onnx_exec.InferenceSession(model, device)
        found["run"] = peak_bytes(run)
    return found


if __name__ == "__main__":
    folding.BASE_BYTES = int(sys.argv[1])
    cpus = [device for device in onnx_exec.devices() if device.kind == "cpu"]
    for cpu in cpus[:1]:
        cpu.check_works()
    limit_process()
    # The host computes what cannot be traced, and then only the cap stops it.
    compiled = SINGLE.keys() - {"MaxPool", "AffineGrid"} if cpus else ()
    models = {name: model_of(nodes) for name, nodes in (SINGLE | CHAINS).items()}
    print(json.dumps({name: peaks(model, name in compiled and cpus[0]) for name, model in models.items()}))
