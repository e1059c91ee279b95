"""ResNet and MobileNetV2 graphs built straight from timm's weights, without PyTorch.

Exporters fold BatchNormalization into the convolutions. These graphs keep it, and the Clip nodes too.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.cache import Recipe, hub_file

MOBILENET_STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)
RESNET_STAGE_STRIDES = (1, 2, 2, 2)


class Network:
    """Collects nodes over a checkpoint. Values are passed around by name."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights | {"zero": np.array(0, np.float32), "six": np.array(6, np.float32)}
        self.nodes: list[onnx.NodeProto] = []

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.weights

    def blocks(self, stage: str, first_layer: str, stride: int) -> Iterator[tuple[str, int]]:
        """Yield each block of a stage with its stride. Only the first block shrinks the image."""
        for index in count():
            if not self.has(f"{stage}.{index}.{first_layer}"):
                return
            yield f"{stage}.{index}", stride if index == 0 else 1

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name=name, **attributes))
        return name

    def conv_norm(self, x: str, conv: str, norm: str, stride: int = 1, depthwise: bool = False) -> str:
        channels, _, size, _ = self.weights[f"{conv}.weight"].shape
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.add("Conv", x, f"{conv}.weight", group=channels if depthwise else 1, **window)
        parameters = [f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return self.add("BatchNormalization", x, *parameters, epsilon=1e-5)

    def relu6(self, x: str) -> str:
        return self.add("Clip", x, "zero", "six")

    def classifier(self, features: str, layer: str) -> onnx.ModelProto:
        """Add the pooling and the last layer, and return the whole model."""
        pooled = self.add("Flatten", self.add("GlobalAveragePool", features))
        self.add("Gemm", pooled, f"{layer}.weight", f"{layer}.bias", transB=1)
        self.nodes[-1].output[0] = "logits"
        used = {name for node in self.nodes for name in node.input}
        graph = helper.make_graph(
            self.nodes,
            "classifier",
            [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
            [numpy_helper.from_array(self.weights[name], name) for name in sorted(used & set(self.weights))],
        )
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def residual_block(net: Network, x: str, block: str, stride: int) -> str:
    """A basic block has two convolutions and a bottleneck three. The stride goes on the first 3x3 one."""
    strides = (1, stride, 1) if net.has(f"{block}.conv3") else (stride, 1)
    y = x
    for number, conv_stride in enumerate(strides, start=1):
        y = net.conv_norm(y, f"{block}.conv{number}", f"{block}.bn{number}", conv_stride)
        if number < len(strides):
            y = net.add("Relu", y)
    if net.has(f"{block}.downsample.0"):
        x = net.conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
    return net.add("Relu", net.add("Add", y, x))


def resnet(net: Network) -> onnx.ModelProto:
    x = net.add("Relu", net.conv_norm("input", "conv1", "bn1", stride=2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    for stage, stage_stride in enumerate(RESNET_STAGE_STRIDES, start=1):
        for block, stride in net.blocks(f"layer{stage}", "conv1", stage_stride):
            x = residual_block(net, x, block, stride)
    return net.classifier(x, "fc")


def inverted_residual(net: Network, x: str, block: str, stride: int) -> str:
    y = net.relu6(net.conv_norm(x, f"{block}.conv_pw", f"{block}.bn1"))
    y = net.relu6(net.conv_norm(y, f"{block}.conv_dw", f"{block}.bn2", stride, depthwise=True))
    y = net.conv_norm(y, f"{block}.conv_pwl", f"{block}.bn3")
    channels_in = net.weights[f"{block}.conv_pw.weight"].shape[1]
    channels_out = net.weights[f"{block}.conv_pwl.weight"].shape[0]
    return net.add("Add", y, x) if stride == 1 and channels_in == channels_out else y


def mobilenetv2(net: Network) -> onnx.ModelProto:
    x = net.relu6(net.conv_norm("input", "conv_stem", "bn1", stride=2))
    # Stage 0 is one block that does not expand its channels.
    x = net.relu6(net.conv_norm(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1", depthwise=True))
    x = net.conv_norm(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, stage_stride in enumerate(MOBILENET_STAGE_STRIDES[1:], start=1):
        for block, stride in net.blocks(f"blocks.{stage}", "conv_dw", stage_stride):
            x = inverted_residual(net, x, block, stride)
    return net.classifier(net.relu6(net.conv_norm(x, "conv_head", "bn2")), "classifier")


ARCHITECTURES = {"resnet18": resnet, "resnet50": resnet, "mobilenetv2": mobilenetv2}


def from_weights(architecture: str, repository: str) -> Recipe:
    """A recipe that builds one of `ARCHITECTURES` from a timm repository's checkpoint."""

    def recipe(path: Path) -> None:
        from safetensors.numpy import load_file

        weights = load_file(hub_file(repository, "model.safetensors"))
        onnx.save(ARCHITECTURES[architecture](Network(weights)), path)

    return recipe
