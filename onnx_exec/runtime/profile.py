"""What a profile reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProfiledStep:
    """One fused kernel, or one node that ran on the host."""

    operators: tuple[str, ...]
    engine: str
    seconds: float
    # The names of the ONNX nodes.
    nodes: tuple[str, ...] = ()
    # The template and sizes of a kernel, or why a node is on the host.
    detail: str = ""
    # Multiplications and additions of a matrix product or convolution, as the model defines it.
    flops: int = 0
    # The OpenCL C program that holds the kernel.
    source: str = ""
