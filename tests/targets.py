"""A real CPU driver, told to generate the code of another machine."""

import functools
from dataclasses import replace

from onnx_exec.runtime.opencl import OpenCLDevice

# Every variant but the first has more workers than most machines that run the tests have cores.
VARIANTS = {
    "own": {},
    "width4": {"width": 4, "registers": 16, "units": 37, "cache_bytes": 1 << 12},
    "width8": {"width": 8, "registers": 16, "units": 19, "cache_bytes": 1 << 15},
    "width16_on_buffers": {"width": 16, "registers": 32, "units": 23},
}


@functools.cache
def variant_of(device, name):
    target = replace(device.target, **VARIANTS[name])
    if target.width != device.target.width:
        target = replace(target, features=target.features & {"avx2"} if target.width == 8 else frozenset())
    variant = OpenCLDevice(device.handle, f"{device.id}-{name}", device.kind, target)
    if name.endswith("on_buffers"):
        variant.shares_memory = False
    return variant


@functools.cache
def emulating(cpu, *features):
    """A CPU with these instruction sets, which are spelled out in plain OpenCL C."""
    target = replace(cpu.target, width=16, registers=32, features=frozenset({"emulated", "avx2", *features}))
    return OpenCLDevice(cpu.handle, "emulating", cpu.kind, target)
