"""Runs the templates on Oclgrind's device, as the program `simulated.py TARGET FAULT CASE...`.

Oclgrind knows only the bounds of OpenCL buffers. An overrun within the arena, a block of weights or a
pooled buffer would pass, so here each tensor gets a buffer of exactly its own size. FAULT is "none",
or one to plant, which shows that Oclgrind sees it.
"""

import contextlib
import sys
from dataclasses import replace
from unittest.mock import patch

import gpu_cases
import numpy as np
import pyopencl as cl
import template_cases

import onnx_exec
from onnx_exec.kernels.opencl.target import Target
from onnx_exec.runtime import shared_plan, transfers, workspace
from onnx_exec.runtime.opencl import OpenCLDevice
from onnx_exec.runtime.plan import Plan

CPU = Target(threads=1, units=3, width=8)
start_plan, place, build = Plan.__init__, workspace.Workspace.place, OpenCLDevice.build


def plan_without_arena(missing):
    """What would lie in the arena becomes a further output, which lacks so many elements."""

    def start(plan, schedule, shapes, *rest):
        inner = [buffer for slot in schedule.slots for buffer in slot]
        apart = replace(schedule, outputs=schedule.outputs + inner, slots=[])
        start_plan(plan, apart, [*shapes, *((buffer.size - missing,) for buffer in inner)], *rest)

    return patch.object(Plan, "__init__", start)


def place_one_float_late(*args):
    return {buffer: replace(placed, offset=placed.offset + 4) for buffer, placed in place(*args).items()}


def build_without_barriers(device, source, *rest):
    return build(device, source.replace("barrier(", "(void)("), *rest)


FAULTS = {
    "none": contextlib.nullcontext(),
    "short_intermediate": plan_without_arena(missing=1),
    "late_weights": patch.object(workspace.Workspace, "place", place_one_float_late),
    "no_barriers": patch.object(OpenCLDevice, "build", build_without_barriers),
}


def share_memory(device):
    """Oclgrind works on an array in place, but under an address of its own, which a kernel can tell."""
    source = "kernel void locate(global const char *x, global ulong *out) { *out = (ulong)x; }"
    queue, flags, kept = device.queue, cl.mem_flags, []
    locate, found = cl.Program(queue.context, source).build().locate, np.zeros(1, np.uint64)
    result = cl.Buffer(queue.context, flags.USE_HOST_PTR, hostbuf=found)

    def address(array):
        if not array.nbytes:
            return 0
        access = flags.READ_WRITE if array.flags.writeable else flags.READ_ONLY
        kept.append(cl.Buffer(queue.context, flags.USE_HOST_PTR | access, hostbuf=array))
        locate(queue, (1,), (1,), kept[-1], result).wait()
        return int(found[0])

    device.shares_memory = True
    patch.object(shared_plan, "_address", address).start()


def checker(target):
    """A function that checks a case by its name."""
    (handle,) = {device.handle for device in onnx_exec.devices() if "oclgrind" in device.name.lower()}
    if target in gpu_cases.TARGETS:
        gpu = gpu_cases.gpu_like(handle, target)
        precision = "fp16" if "mma" in gpu.target.features else None
        return lambda name: gpu_cases.check_case(gpu_cases.CASES[name], gpu, precision, (3,))
    cpu = OpenCLDevice(handle, target, "cpu", CPU)
    if target == "cpu_in_one_launch":
        share_memory(cpu)
    assert cpu.shares_memory == (target == "cpu_in_one_launch")
    return lambda name: template_cases.check_case(template_cases.CASES[name], cpu, (7, 6))


if __name__ == "__main__":
    target, fault, *names = sys.argv[1:]
    plan_without_arena(missing=0).start()
    patch.multiple(workspace, ALIGNMENT=1, BLOCK_BYTES=0).start()
    patch.object(transfers, "POOLED_BYTES", -1).start()
    check = checker(target)
    for name in names:
        # A planted fault may well spoil the result.
        with FAULTS[fault], contextlib.suppress(*[AssertionError] * (fault != "none")):
            check(name)
        print(name, flush=True)
