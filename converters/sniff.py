"""Tells what a file is when it is not a model."""

import re

_UNPACK = "Unpack it, and pass the model inside."
_EXPORT = "Export the model to ONNX first."
_SWAPPED = "Pass the .onnx or .tflite file as the model."

# What the first bytes look like, what the file then is, and the mend.
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
    (rb"\.*/?(\.git/)?annex/objects/", "a git-annex pointer", "Fetch the real file with `git annex get`."),
    (
        rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|body|\?xml|!--)",
        "an HTML or XML page",
        "Download the raw file.",
    ),
    (rb"PK\x03\x04.{26}[^/]*/data\.pkl", "a PyTorch checkpoint (a zip archive)", _EXPORT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!", "a compressed archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb'.{4}\x00{4}\{"', "a safetensors file, which holds weights but no graph", _EXPORT),
    (rb".{4}ORTM", "a model in onnxruntime's own .ort format", "Pass the .onnx file that it was made from."),
    (rb"\x93NUMPY", "a NumPy array", _SWAPPED),
    (rb"\x89PNG|\xff\xd8\xff|GIF8", "an image", _SWAPPED),
    (rb"\s*[\[{][\s\x20-\x7e]*\Z", "JSON text, perhaps a server's error message", _SWAPPED),
    (rb"(\xef\xbb\xbf)?[\s\x20-\x7e]+\Z", "plain text", _SWAPPED),
    (rb"\x08[\x01-\x20]", "a truncated or damaged ONNX file", "Copy or download it again."),
]
HEAD_BYTES = 512


def is_tflite(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def diagnose(head: bytes, size: int) -> str:
    """The end of a sentence about a file that starts with `head` and did not load."""
    if not size:
        return "is empty. Copy or download it again."
    for pattern, kind, mend in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return f"appears to be {kind} ({size:,} bytes). {mend}"
    return f"is neither an ONNX nor a TFLite model: its {size:,} bytes begin with {head[:8].hex(' ')}."
