"""Prints the likeliest classes of some pictures.

    python examples/classify.py model.onnx labels.txt cat.jpg dog.png --preprocess torch

The preprocessing becomes part of the graph, so the device is sent uint8 pixels.
"""

import argparse
import sys

import onnx_exec
from onnx_exec import vision


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("labels", help="class names, one a line")
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--preprocess", default="torch", help="torch, tensorflow or caffe")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=["fp16", "bf16"])
    arguments = parser.parse_args()

    labels, status = vision.load_labels(arguments.labels), 0
    session = vision.ImageSession(
        arguments.model, arguments.preprocess, arguments.device, arguments.precision
    )
    for result in session.run_files(arguments.pictures):
        if result.error:
            print(f"warning: {result.error}", file=sys.stderr)
            status = 1
            continue
        print(result.path)
        for entry in vision.top_classes(result.outputs[0], labels, 3):
            print(f"{entry.probability:8.1%}  {entry.label}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except onnx_exec.Error as error:
        sys.exit(f"error: {error}")
