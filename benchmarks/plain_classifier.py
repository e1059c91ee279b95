"""The loop that `onnx-exec run MODEL FOLDER` is measured against: plain Pillow and onnxruntime."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    print("file,rank,class_index")
    for path in sorted(Path(sys.argv[2]).iterdir()):
        image = ImageOps.fit(Image.open(path).convert("RGB"), (224, 224), Image.Resampling.BICUBIC, 1 / 16)
        x = (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION
        (scores,) = session.run(None, {"input": x.transpose(2, 0, 1)[None]})
        for rank, index in enumerate(np.argsort(-scores[0])[:5], 1):
            print(f"{path.name},{rank},{index}")
