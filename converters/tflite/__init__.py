"""Translates TFLite models into standard ONNX operators. The graph stays NHWC."""

# These modules fill the table of operators.
from onnx_exec.converters.tflite import arithmetic, control, layers, movement, sequences  # noqa: F401
from onnx_exec.converters.tflite.importer import import_tflite

__all__ = ["import_tflite"]
