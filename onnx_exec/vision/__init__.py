"""Images in, classes out."""

from onnx_exec.vision.images import load_image, resize_and_crop
from onnx_exec.vision.labels import load_labels, top_classes
from onnx_exec.vision.preprocessing import PRESETS, Preset, preprocess

__all__ = ["PRESETS", "Preset", "load_image", "load_labels", "preprocess", "resize_and_crop", "top_classes"]
