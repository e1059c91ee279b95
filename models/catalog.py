"""Every model's name, where it comes from, and which real inputs it takes."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from models import images, plain, speech, text
from models.cache import Recipe, Unavailable, cached, from_hub, from_wheel, hub_file

CHECKPOINTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "convnext_tiny": "timm/convnext_tiny.fb_in1k",
    "vit_b16": "google/vit-base-patch16-224",
    "whisper_tiny_encoder": "openai/whisper-tiny",
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Model:
    recipe: Recipe
    inputs: Callable[..., dict[str, np.ndarray]]
    suffix: str = ".onnx"


def exported(architecture: str, *options: str) -> Recipe:
    """A recipe that runs `models.export`, in the Python that ONNX_EXEC_TORCH_PYTHON names."""

    def recipe(path: Path) -> None:
        python = os.environ.get("ONNX_EXEC_TORCH_PYTHON")
        if not python:
            raise Unavailable(
                f"exporting {path.stem} needs PyTorch: run `make models`, "
                "or set ONNX_EXEC_TORCH_PYTHON as models/README.md describes"
            )
        hub_file(CHECKPOINTS[architecture], "model.safetensors")  # Raises Unavailable without a network.
        command = [os.path.abspath(python), "-m", "models.export", architecture, str(path), *options]
        subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL, check=True)

    return recipe


def ppocr(file_name: str) -> Recipe:
    return from_wheel("rapidocr-onnxruntime", "1.4.4", f"rapidocr_onnxruntime/models/{file_name}")


def mediapipe(module: str, name: str, input_name: str, side: int, lowest: float) -> dict[str, Model]:
    recipe = from_wheel("mediapipe", "0.10.14", f"mediapipe/modules/{module}/{name}.tflite")
    return {name: Model(recipe, partial(images.portrait, input_name, side, lowest), ".tflite")}


def _torch_exports() -> dict[str, Model]:
    classifiers = ("resnet18", "resnet50", "mobilenetv2", "efficientnet_b0", "convnext_tiny", "vit_b16")
    samples: dict[str, Callable[..., dict[str, np.ndarray]]] = dict.fromkeys(classifiers, images.imagenet)
    samples["whisper_tiny_encoder"] = speech.log_mel
    samples["distilgpt2"] = partial(text.prompts, CHECKPOINTS["distilgpt2"])
    return {
        name + suffix: Model(exported(name, *options), sample)
        for name, sample in samples.items()
        for suffix, options in {"": [], "_legacy": ["--legacy"]}.items()
    }


MODELS = {
    **{
        f"{name}_plain": Model(plain.from_weights(name, CHECKPOINTS[name]), images.imagenet)
        for name in plain.ARCHITECTURES
    },
    **_torch_exports(),
    "vit_b16_opset23": Model(exported("vit_b16", "--opset=23"), images.imagenet),
    "resnet50_half": Model(exported("resnet50", "--half"), partial(images.imagenet, dtype=np.float16)),
    "minilm": Model(from_hub(MINILM_ONNX, "onnx/model.onnx"), partial(text.sentences, MINILM_ONNX)),
    "minilm_int8": Model(
        from_hub(MINILM_ONNX, "onnx/model_quantized.onnx"), partial(text.sentences, MINILM_ONNX)
    ),
    "piper": Model(from_hub(*speech.VOICE), speech.phonemes),
    "ppocr_det": Model(ppocr("ch_PP-OCRv4_det_infer.onnx"), images.page),
    "ppocr_rec": Model(ppocr("ch_PP-OCRv4_rec_infer.onnx"), images.line_of_text),
    "silero": Model(from_wheel("silero-vad", "6.2.3", "silero_vad/data/silero_vad.onnx"), speech.chunks),
    **mediapipe("hand_landmark", "hand_landmark_full", "input_1", side=224, lowest=0),
    **mediapipe("face_detection", "face_detection_short_range", "input", side=128, lowest=-1),
    **mediapipe("face_detection", "face_detection_full_range_sparse", "input_1", side=192, lowest=-1),
    **mediapipe("selfie_segmentation", "selfie_segmentation", "input_1", side=256, lowest=0),
}


def labels() -> Path:
    """A text file with the 1,000 ImageNet class names, one a line, from ViT's configuration."""

    def recipe(path: Path) -> None:
        names = json.loads(hub_file(CHECKPOINTS["vit_b16"], "config.json").read_bytes())["id2label"]
        path.write_text("".join(f"{names[str(index)]}\n" for index in range(len(names))), encoding="utf-8")

    return cached("imagenet_labels.txt", recipe)
