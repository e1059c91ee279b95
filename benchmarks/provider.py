"""What a call costs through onnxruntime, over a direct call of the very session that it reaches.

For scale, the last column is what one call of onnxruntime with its own CPU provider adds instead.

Run: python -m benchmarks.provider [--device DEVICE]
"""

import argparse
import timeit
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime

from onnx_exec import provider

ROUNDS, CALLS = 301, 10


def measure(inputs: int, outputs: int, device: str | None) -> list[float]:
    """Median microseconds, from alternating rounds, for each column."""
    feeds = {f"x{index}": np.ones((1, 128), np.float32) for index in range(inputs)}
    results = [f"y{index}" for index in range(outputs)]
    nodes = [f"{name} = LeakyRelu<alpha = {index}.5>(total)" for index, name in enumerate(results)]
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        g ({", ".join(f"float[N,128] {name}" for name in feeds)})
        => ({", ".join(f"float[N,128] {name}" for name in results)})
        {{ total = Sum({", ".join(feeds)}) {" ".join(nodes)} }}
    """).SerializeToString()
    through = onnxruntime.InferenceSession(model, providers=[(provider.NAME, {"device": device})])
    direct = provider.groups()[-1].session
    stock = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def microseconds(*sessions: Any) -> float:
        seconds = timeit.timeit(lambda: [session.run(None, feeds) for session in sessions], number=CALLS)
        return seconds / CALLS * 1e6

    rounds = []
    for _ in range(ROUNDS):
        alone = microseconds(direct)
        rounds.append((alone, microseconds(through) - alone, microseconds(direct, stock) - alone))
    return np.median(rounds, axis=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    device = parser.parse_args().device
    provider.register()
    print("inputs  outputs  direct µs  added µs  stock µs")
    for inputs, outputs in ((1, 1), (3, 1), (3, 2), (8, 8)):
        direct, added, stock = measure(inputs, outputs, device)
        print(f"{inputs:6}  {outputs:7}  {direct:9.1f}  {added:8.1f}  {stock:8.1f}")


if __name__ == "__main__":
    main()
