"""Exports the PyTorch modules to ONNX: `python -m models.export ARCHITECTURE PATH`."""

import argparse
from pathlib import Path
from typing import Any

import torch

from models.catalog import CHECKPOINTS
from models.torch_modules import FirstOutput, build, example_inputs

ENCODERS = ("whisper_tiny_encoder", "minilm")


def export(
    name: str,
    path: Path,
    *,
    pretrained: bool = True,
    legacy: bool = False,
    half: bool = False,
    opset: int | None = None,
) -> None:
    """Write the model with a symbolic batch, and a symbolic length if it takes tokens."""
    module = build(name, pretrained)
    inputs = example_inputs(name)
    if half:
        module = module.half()
        inputs = {key: x.half() if x.is_floating_point() else x for key, x in inputs.items()}
    output = "last_hidden_state" if name in ENCODERS else "logits"
    axes = {0: "batch", 1: "length"} if "input_ids" in inputs else {0: "batch"}
    symbolic: dict[str, Any]
    if legacy:
        symbolic = {"dynamic_axes": dict.fromkeys([*inputs, output], axes)}
    else:
        shapes = (axes,) * len(inputs)
        # FirstOutput takes *inputs, which the exporter sees as one tuple.
        symbolic = {"dynamic_shapes": (shapes,) if isinstance(module, FirstOutput) else shapes}
    with torch.no_grad():
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=[output],
            opset_version=opset,
            dynamo=not legacy,
            **symbolic,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.export", description="Export a model to ONNX.")
    parser.add_argument("name", choices=CHECKPOINTS)
    parser.add_argument("path", type=Path)
    parser.add_argument(
        "--seeded", dest="pretrained", action="store_false", help="random weights, no network"
    )
    parser.add_argument("--legacy", action="store_true", help="the TorchScript exporter instead of dynamo")
    parser.add_argument("--half", action="store_true", help="fp16 inputs, weights and outputs")
    parser.add_argument("--opset", type=int)
    export(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
