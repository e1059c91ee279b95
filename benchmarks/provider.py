"""What a call costs through onnxruntime, over a direct call of the very session that it reaches.

Run: python -m benchmarks.provider [--device DEVICE]
"""

import argparse
import statistics
import timeit
from functools import partial

import numpy as np
import onnx.parser
import onnxruntime

from onnx_exec import provider

ROUNDS, CALLS = 41, 100


def measure(inputs: int, outputs: int, device: str | None) -> tuple[float, float]:
    """Median microseconds of a direct call, and of what onnxruntime adds, from alternating rounds."""
    feeds = {f"x{index}": np.ones((1, 128), np.float32) for index in range(inputs)}
    results = [f"y{index}" for index in range(outputs)]
    nodes = [f"{name} = LeakyRelu<alpha = {index}.5>(total)" for index, name in enumerate(results)]
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        g ({", ".join(f"float[N,128] {name}" for name in feeds)})
        => ({", ".join(f"float[N,128] {name}" for name in results)})
        {{ total = Sum({", ".join(feeds)}) {" ".join(nodes)} }}
    """)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=[(provider.NAME, {"device": device})]
    )
    direct, added = [], []
    for _ in range(ROUNDS):
        ours, through = (
            timeit.timeit(partial(runner.run, None, feeds), number=CALLS) / CALLS * 1e6
            for runner in (provider.groups()[-1].session, session)
        )
        direct.append(ours)
        added.append(through - ours)
    return statistics.median(direct), statistics.median(added)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    device = parser.parse_args().device
    provider.register()
    print("inputs  outputs  direct µs  added µs")
    for inputs, outputs in ((1, 1), (3, 1), (3, 2), (8, 8)):
        direct, added = measure(inputs, outputs, device)
        print(f"{inputs:6}  {outputs:7}  {direct:9.1f}  {added:8.1f}")


if __name__ == "__main__":
    main()
