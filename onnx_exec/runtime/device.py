"""Devices and the tensors that live on them. The base class is the NumPy device, which needs no driver."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_exec.errors import InputError, LimitError


class Device:
    id = "numpy"
    name = "NumPy"
    # "gpu", "cpu", "accelerator" or "numpy".
    kind = "numpy"
    # How many times faster it multiplies bytes than floats.
    byte_speed = 0.0
    # What its driver raises.
    failures: tuple[type[Exception], ...] = ()

    def tensor(self, array: Any) -> DeviceTensor:
        """A copy of the array that lives on this device."""
        array = np.asarray(array)
        if array.dtype.kind in "OUS":
            raise InputError(f"A device tensor holds numbers, not {array.dtype}.")
        dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
        tensor = self.empty(array.shape, dtype)
        tensor.write(array)
        return tensor

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceTensor:
        return DeviceTensor(self, shape, dtype, self.allocate(math.prod(shape) * dtype.itemsize))

    def check_works(self) -> None:
        """Raise a DeviceError unless the device can build and run a kernel."""

    def check_process(self) -> None:
        """Raise a DeviceError if the device cannot be used in this process."""

    def synchronize(self) -> None:
        """Wait for all dispatched work, and raise what it found wrong."""

    def allocate(self, nbytes: int) -> Any:
        """Memory that only this device's methods and plans look into."""
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError as error:
            raise LimitError(f"This machine has no room for a tensor of {nbytes:,} bytes.") from error

    def upload(self, memory: Any, array: np.ndarray) -> None:
        self.synchronize()
        memory[: array.nbytes] = array.reshape(-1).view(np.uint8)

    def download(self, memory: Any, array: np.ndarray) -> None:
        self.synchronize()
        array.reshape(-1).view(np.uint8)[:] = memory[: array.nbytes]

    def read(self, parts: Sequence[DeviceTensor], shape: tuple[int, ...]) -> np.ndarray:
        """Tensors of one size and type, one after the other, as an array of this shape."""
        array = np.empty(shape, parts[0].dtype)
        for part, flat in zip(parts, array.reshape(len(parts), -1)):
            self.download(part.memory, flat)
        return array

    def __repr__(self) -> str:
        return f"<Device {self.id}: {self.name}>"


class DeviceTensor:
    """A dense tensor on a device. Reads and writes take their turn after the work dispatched before them."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: np.dtype, memory: Any) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        self._memory = memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def memory(self) -> Any:
        if self._memory is None:
            raise InputError("This device tensor has been released. Make a new one with device.tensor().")
        return self._memory

    def write(self, array: Any) -> None:
        array = np.asarray(array)
        if array.shape != self.shape or not np.can_cast(array.dtype, self.dtype, "safe"):
            raise InputError(
                f"A tensor of {self.dtype}{list(self.shape)} cannot take {array.dtype}{list(array.shape)}."
            )
        self.device.upload(self.memory, np.ascontiguousarray(array, self.dtype))

    def numpy(self) -> np.ndarray:
        return self.device.read([self], self.shape)

    def release(self) -> None:
        """Give the memory back, once work that is already dispatched has finished with it."""
        self._memory = None

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{list(self.shape)} on {self.device.id}>"
