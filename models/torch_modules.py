"""The models as PyTorch modules, with pretrained weights or with seeded ones that need no network."""

import importlib.util
import sys
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch

from models.catalog import CHECKPOINTS

TORCHVISION_PARTS = ("", ".transforms", ".transforms.functional", ".datasets", ".ops", ".ops.misc")
MINILM_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


class FirstOutput(torch.nn.Module):
    """Gives a transformers model positional inputs and a single tensor as its result."""

    def __init__(self, model: torch.nn.Module, input_names: list[str], **options: Any) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.options = options

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs)), **self.options)[0]


def _import_timm() -> ModuleType:
    """timm imports torchvision, which these models never call and which some PyTorch builds cannot load."""
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm")
    stand_ins = {f"torchvision{part}": MagicMock() for part in TORCHVISION_PARTS}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module("timm")
    finally:
        for name in stand_ins:
            del sys.modules[name]


def _transformer(name: str, pretrained: bool) -> torch.nn.Module:
    import transformers

    def load(model_class: Any, **sizes: int) -> Any:
        if pretrained:
            return model_class.from_pretrained(CHECKPOINTS[name])
        return model_class(model_class.config_class(**sizes))

    input_names = list(example_inputs(name))
    if name == "vit_b16":
        return FirstOutput(load(transformers.ViTForImageClassification, num_labels=1000), ["pixel_values"])
    if name == "whisper_tiny_encoder":
        return FirstOutput(load(transformers.WhisperModel).encoder, input_names)
    if name == "distilgpt2":
        return FirstOutput(load(transformers.GPT2LMHeadModel, n_layer=6), input_names, use_cache=False)
    return FirstOutput(load(transformers.BertModel, **MINILM_SIZES), input_names)


def _calibrate_batch_norms(module: torch.nn.Module, example: torch.Tensor) -> None:
    """Take BatchNorm statistics from one batch. With the default ones, random weights fade to zero."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # timm starts each residual branch's last scale at zero, which would hide the whole branch.
            torch.nn.init.uniform_(layer.weight, 0.1, 0.3)
            torch.nn.init.uniform_(layer.bias, 0.0, 0.2)
    with torch.no_grad():
        module.train()(example)


def build(name: str, pretrained: bool = True) -> torch.nn.Module:
    """Return one of `CHECKPOINTS` in evaluation mode. It takes `example_inputs(name)` in order."""
    torch.manual_seed(0)
    publisher, checkpoint = CHECKPOINTS[name].split("/")
    if publisher != "timm":
        return _transformer(name, pretrained).eval()
    module = _import_timm().create_model(checkpoint, pretrained=pretrained)
    if not pretrained:
        _calibrate_batch_norms(module, example_inputs(name, batch=4)["input"])
    return module.eval()


def example_inputs(name: str, batch: int = 2, length: int = 128) -> dict[str, torch.Tensor]:
    """Seeded random inputs, under the names that the exported model gives them."""
    generator = torch.Generator().manual_seed(0)
    if name == "whisper_tiny_encoder":
        return {"input_features": torch.randn(batch, 80, 3000, generator=generator)}
    if name not in ("distilgpt2", "minilm"):
        return {"input": torch.randn(batch, 3, 224, 224, generator=generator)}
    tokens = torch.randint(1000, 30000, (batch, length), generator=generator)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if name == "minilm":
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    return inputs
