"""Walks a graph of ONNX operators, on arrays or on traced tensors."""
