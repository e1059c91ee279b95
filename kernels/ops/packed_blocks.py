"""DequantizePacked. GGUF's block formats are decoded on the host, by the `gguf` library."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.casts import convert
from onnx_exec.kernels.ops.registry import op

# Formats that the library names but has no decoder for.
UNDECODED = ("gguf:q8_1", "gguf:q8_k", "gguf:q1_0")


@op("DequantizePacked", 29)
def dequantize_packed(x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    import gguf

    kinds = {f"gguf:{kind.name.lower()}": kind for kind in gguf.GGMLQuantizationType}
    if format not in kinds or format in UNDECODED:
        raise ValueError(f"the gguf library cannot decode {format!r}; export the weights in another format")
    packed_shape = gguf.quant_shape_to_byte_shape(shape, kinds[format])
    if x.size != math.prod(packed_shape):
        raise ValueError(
            f"shape {list(shape)} in {format} takes {math.prod(packed_shape)} bytes, not {x.size}"
        )
    if not x.size:
        return np.zeros(shape, dtypes.from_onnx(output_dtype))
    values = gguf.dequantize(np.ascontiguousarray(x).reshape(packed_shape), kinds[format])
    return convert(values, dtypes.from_onnx(output_dtype))
