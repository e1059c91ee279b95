"""Turns a run of ONNX nodes into kernels: segments and guards, fusion, layout and memory."""
