from onnx_exec.cli import main

main()
