"""The steps of `onnx_exec.convert` and `onnx-exec convert`. `pipeline` puts them in order."""
