"""An OpenCL device: its queue, its memory, the programs built for it and what it can do."""

import atexit
import ctypes
import functools
import logging
import os
import platform
import re
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from onnx_exec.errors import BuildError, DeviceError, InputError, LimitError
from onnx_exec.kernels.opencl.cpu.dots import byte_speed
from onnx_exec.kernels.opencl.cpu.instructions import EXTENSIONS
from onnx_exec.kernels.opencl.gpu.program import finish_ptx
from onnx_exec.kernels.opencl.target import Target
from onnx_exec.runtime import cache
from onnx_exec.runtime.device import Device, DeviceTensor
from onnx_exec.runtime.locks import Lock
from onnx_exec.runtime.transfers import Transfers

build_log = logging.getLogger("onnx_exec.build")
# Arenas and weights start on a cache line.
ALIGNMENT = 64
_PROBE = "kernel void probe(global ulong *out) { out[0] = (ulong)out; out[1] = 42; }"
# The versions of LLVM whose built-in functions are those that x86.cl calls.
_KNOWN_BUILT_INS = range(14, 22)
_TIMED = cl.command_queue_properties.PROFILING_ENABLE
FORKED = (
    "OpenCL drivers do not survive a fork, and this process was forked after one had started. Use the "
    "'spawn' or 'forkserver' start method, or device='numpy'."
)
BAD_INDEX = (
    "A Gather or Scatter index is out of range. Check the indices among the inputs, such as token ids."
)


class OpenCLDevice(Device):
    """With `shares_memory`, kernels work on NumPy arrays in place; otherwise memory is OpenCL buffers."""

    failures = (cl.Error,)

    def __init__(self, handle: cl.Device, identifier: str, kind: str, target: Target | None = None) -> None:
        self.handle, self.id, self.kind = handle, identifier, kind
        self.name = f"{handle.name.strip()} ({handle.platform.name.strip()})"
        self.target = target or _describe(handle, kind)
        self.byte_speed = byte_speed(self.target)
        self.process = os.getpid()
        self._lock = Lock()
        self._programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
        # Dispatched work: its event, a test for a bad index, and what it must keep alive.
        self._pending: deque[tuple[cl.Event, Callable[[], bool], Any]] = deque()
        self._faulted = False

    def check_process(self) -> None:
        if os.getpid() != self.process:
            raise DeviceError(FORKED)

    def check_works(self) -> None:
        with self._lock:
            _ = self.shares_memory

    @cached_property
    def queue(self) -> cl.CommandQueue:
        """The one queue, whose order keeps plans that share memory apart."""
        self.check_process()
        # On Intel's driver, a queue does not keep its context alive.
        self._context = cl.Context([self.handle])
        atexit.register(self._finish_at_exit)
        # Timing adds microseconds to each of a GPU's launches.
        properties: Any = _TIMED if self.target.is_cpu else 0
        return cl.CommandQueue(self._context, properties=properties)

    @cached_property
    def timing_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.queue.context, properties=_TIMED)

    def _finish_at_exit(self) -> None:
        """Dispatched kernels must not outlive the arrays that they work on."""
        if self._pending and os.getpid() == self.process:
            self.queue.finish()

    @cached_property
    def shares_memory(self) -> bool:
        """Whether kernels see the host's addresses. Finding out also proves that the device works."""
        try:
            words = _aligned(16, 4096).view(np.uint64)
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=words)
            kernel, seen = cl.Kernel(self.build(_PROBE, "").handle, "probe"), np.zeros(2, np.uint64)
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(self.queue, kernel, (1,), (1,))
            cl.enqueue_copy(self.queue, seen, buffer)
        except cl.Error as error:
            raise DeviceError(f"{self.name} cannot run a kernel: {error}") from error
        if seen[1] != 42:
            raise DeviceError(f"{self.name} ran a test kernel and got a wrong result.")
        return self.target.is_cpu and int(seen[0]) == words.ctypes.data

    @cached_property
    def transfers(self) -> Transfers:
        return Transfers(self.queue)

    def build(self, source: str, purpose: str) -> "Program":
        """The program, from memory, from the disk cache or from the driver's compiler."""
        self.check_process()
        exact = self.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = "-cl-std=CL1.2 -w" + (" -cl-fp32-correctly-rounded-divide-sqrt" if exact else "")
        driver = self.name, self.handle.driver_version, self.handle.platform.version, *sorted(_cpu_flags())
        name = cache.key(source, options, *driver)
        with self._lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program = (
                self._programs.get(name)
                or self._load(name, options)
                or self._compile(name, source, options, purpose)
            )
            self._programs[name] = program
        return program

    def _load(self, name: str, options: str) -> "Program | None":
        binary = cache.load(name)
        try:
            return Program(self._built(options, [self.handle], [binary])) if binary else None
        except cl.Error:
            return None

    def _built(self, options: str, *source: Any) -> Any:
        # The bare program class, since pyopencl's wrapper keeps a second cache, of pickles.
        program = cl._cl._Program(self.queue.context, *source)
        program._build(options.encode(), [self.handle])
        return program

    def _compile(self, name: str, source: str, options: str, purpose: str) -> "Program":
        if purpose:
            build_log.info("Compiling %s", purpose)
        program: Any = cl._cl._Program(self.queue.context, source)
        try:
            program._build(options.encode(), [self.handle])
            if "mma" in self.target.features and "emulated" not in self.target.features:
                ptx = finish_ptx(program.get_info(cl.program_info.BINARIES)[0].decode())
                program = cl._cl._Program(self.queue.context, [self.handle], [ptx.encode()])
                program._build(options.encode(), [self.handle])
        except cl.Error as error:
            log = program.get_build_info(self.handle, cl.program_build_info.LOG)
            saved = cache.save_source(name, source) or "no file, since the cache folder is not writable"
            raise BuildError(
                f"{self.name} could not build {purpose or 'a test kernel'}. "
                f"The source is in {saved}.\n{log[:4000]}"
            ) from error
        cache.store(name, program.get_info(cl.program_info.BINARIES)[0])
        if purpose:
            build_log.info("Compiled")
        return Program(program)

    @cached_property
    def _largest_bytes(self) -> int:
        return self.handle.global_mem_size if self.shares_memory else self.handle.max_mem_alloc_size

    def check_size(self, nbytes: int) -> None:
        limit = self._largest_bytes
        if nbytes > limit:
            raise LimitError(
                f"{nbytes:,} bytes are needed at once, but {self.name} allows {limit:,}. Use smaller inputs."
            )

    def allocate(self, nbytes: int) -> Any:
        self.check_size(nbytes)
        try:
            if self.shares_memory:
                return _aligned(nbytes, ALIGNMENT)
            return self.transfers.allocate(max(nbytes, 1))
        except (MemoryError, cl.MemoryError) as error:
            raise LimitError(f"{self.name} has no room for {nbytes:,} more bytes.") from error

    def upload(self, memory: Any, array: np.ndarray) -> None:
        self.check_process()
        if self.shares_memory:
            super().upload(memory, array)
        elif array.size:
            self.transfers.upload(memory, array.reshape(-1).view(np.uint8))

    def download(self, memory: Any, array: np.ndarray) -> None:
        self.check_process()
        if self.shares_memory:
            super().download(memory, array)
            return
        if array.size:
            self.transfers.download(memory, array.reshape(-1).view(np.uint8))
        self.synchronize()

    def read(self, parts: Sequence[DeviceTensor], shape: tuple[int, ...]) -> np.ndarray:
        """The device writes a large array in place, if there is pinned memory to spare for it."""
        self.check_process()
        size = parts[0].nbytes
        pinned = None if self.shares_memory else self.transfers.pinned.result(len(parts) * size)
        if pinned is None:
            return super().read(parts, shape)
        for n, part in enumerate(parts):
            cl.enqueue_copy(self.queue, pinned[n * size : (n + 1) * size], part.memory)
        self.synchronize()
        return pinned.view(parts[0].dtype).reshape(shape)

    def dispatched(self, event: cl.Event, faulted: Callable[[], bool], keep: Any) -> None:
        """Note work that nobody waits for yet."""
        with self._lock:
            while self._pending and self._pending[0][0].command_execution_status <= 0:
                self._faulted |= self._pending.popleft()[1]()
            self._pending.append((event, faulted, keep))
        self.queue.flush()

    def synchronize(self) -> None:
        self.check_process()
        with self._lock:
            while self._pending:
                event, faulted, _ = self._pending[0]
                event.wait()
                self._faulted |= faulted()
                self._pending.popleft()
            found, self._faulted = self._faulted, False
        if found:
            raise InputError(BAD_INDEX)


class Program:
    """A built program, which plans with the same source share."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


def _aligned(nbytes: int, alignment: int) -> np.ndarray:
    raw = np.empty(nbytes + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


@functools.cache
def _cpu_flags() -> set[str]:
    info = Path("/proc/cpuinfo")
    flags = re.search(r"^flags\s*:(.*)", info.read_text(), re.MULTILINE) if info.exists() else None
    return set(flags[1].split()) if flags else set()


def _with_tensor_cores(target: Target, handle: cl.Device) -> Target:
    """NVIDIA's driver takes inline PTX, and orders memory between groups as chains need."""
    if "cl_nv_device_attribute_query" not in handle.extensions or handle.compute_capability_major_nv < 8:
        return target
    if handle.compute_capability_major_nv != 9:
        return replace(target, features=frozenset({"mma", "chains"}))
    # Hopper reports 48 KB of local memory, but gives a kernel all that it has.
    return replace(target, features=frozenset({"mma", "wgmma", "roles", "chains"}), local_bytes=227 << 10)


def _describe(handle: cl.Device, kind: str) -> Target:
    doubles, units = bool(handle.double_fp_config), handle.max_compute_units
    if kind != "cpu":
        threads = min(256, 1 << handle.max_work_group_size.bit_length() - 1, handle.max_work_item_sizes[0])
        portable = Target(threads, units, 4, local_bytes=handle.local_mem_size, doubles=doubles)
        return _with_tensor_cores(portable, handle)
    if hasattr(os, "sched_getaffinity"):
        units = min(units, len(os.sched_getaffinity(0)))
    width = min(max(handle.native_vector_width_float, 4), 16)
    # Intel's driver reports a core's own cache as the global one, and PoCL as local memory.
    own_cache = (
        handle.global_mem_cache_size if handle.global_mem_cache_size <= 1 << 22 else handle.local_mem_size
    )
    registers = 32 if width == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16
    cache_bytes = min(max(own_cache, 1 << 18), 1 << 21)
    return Target(
        1, units, width, registers, cache_bytes, doubles=doubles, features=_instructions(handle, width)
    )


def _instructions(handle: cl.Device, width: int) -> frozenset[str]:
    """What the CPU offers that this driver lets kernels use."""
    llvm = re.search(r"PoCL.*LLVM (\d+)", handle.platform.version, re.IGNORECASE)
    if llvm is None or width < 8:
        return frozenset()
    if int(llvm[1]) not in _KNOWN_BUILT_INS:
        return frozenset(_cpu_flags() & {"avx2"})
    usable = _cpu_flags() & ({"avx2", "avx_vnni"} if width == 8 else {"avx2", *EXTENSIONS} - {"avx_vnni"})
    matrices = {flag for flag in usable if flag.startswith("amx")}
    return frozenset(usable - matrices if matrices and not _allow_matrices() else usable)


def _allow_matrices() -> bool:
    """Ask Linux to save AMX's registers for this process: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA)."""
    return ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0
