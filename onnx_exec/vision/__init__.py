"""Images in, answers out."""

from onnx_exec.vision.folders import ImageResult, ImageSession, find_images
from onnx_exec.vision.histograms import histogram
from onnx_exec.vision.images import load_image, resize_and_crop
from onnx_exec.vision.labels import load_labels
from onnx_exec.vision.preprocessing import preprocess
from onnx_exec.vision.presets import Preset
from onnx_exec.vision.scores import top_classes

__all__ = [
    "ImageResult",
    "ImageSession",
    "Preset",
    "find_images",
    "histogram",
    "load_image",
    "load_labels",
    "preprocess",
    "resize_and_crop",
    "top_classes",
]
