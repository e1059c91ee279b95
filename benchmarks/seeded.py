"""Models with seeded weights, for machines that have PyTorch and no network."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "build/benchmarks"


def model(name: str) -> Path:
    """Exported on first use."""
    if not (path := FOLDER / f"{name}_seeded.onnx").exists():
        from models.export import export

        FOLDER.mkdir(parents=True, exist_ok=True)
        export(name, path, pretrained=False)
    return path


def feed(name: str, batch: int = 1) -> dict[str, np.ndarray]:
    from models.torch_modules import example_inputs

    return {key: x.numpy() for key, x in example_inputs(name, batch).items()}
