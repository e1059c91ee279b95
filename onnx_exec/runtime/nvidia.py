"""Two calls into NVIDIA's driver that pyopencl does not offer."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import cast

import pyopencl as cl

# The flags of cl_nv_create_buffer: a buffer stays on the host, or pins the memory that it is given.
ON_HOST, PIN = 1, 2
_POINTER, _BITS = ctypes.c_void_p, ctypes.c_uint64


class Driver:
    def __init__(self, queue: cl.CommandQueue) -> None:
        # Linux finds the functions of the ICD loader through the library that links to it.
        self._queue, self._library = queue, ctypes.CDLL(cl._cl.__file__)
        find = self._library.clGetExtensionFunctionAddressForPlatform
        signature = ctypes.CFUNCTYPE(_POINTER, _POINTER, _BITS, _BITS, ctypes.c_size_t, _POINTER, _POINTER)
        find.restype, find.argtypes = signature, [_POINTER, ctypes.c_char_p]
        self._create = find(queue.device.platform.int_ptr, b"clCreateBufferNV")

    def buffer(self, flags: int, own_flags: int, nbytes: int, address: int | None = None) -> cl.Buffer:
        if not (handle := self._create(self._queue.context.int_ptr, flags, own_flags, nbytes, address, None)):
            raise MemoryError
        return cast(cl.Buffer, cl.Buffer.from_int_ptr(handle, retain=False))

    def launcher(self, kernel: cl.Kernel, items: int, threads: int) -> Callable[[], int]:
        """Enqueues the kernel, and returns an error's code. It makes no event, which costs the GPU 2 µs."""
        sizes = (ctypes.byref(ctypes.c_size_t(n)) for n in (items, threads))
        handles = _POINTER(self._queue.int_ptr), _POINTER(kernel.int_ptr)
        return partial(self._library.clEnqueueNDRangeKernel, *handles, 1, None, *sizes, 0, None, None)


def driver(queue: cl.CommandQueue) -> Driver | None:
    return (
        Driver(queue)
        if sys.platform == "linux" and "cl_nv_create_buffer" in queue.device.extensions
        else None
    )
