"""What every device offers, and the one that needs no driver."""

from __future__ import annotations

from typing import Any

import numpy as np


class Device:
    """The NumPy device, and the base of the OpenCL ones."""

    id = "numpy"
    name = "NumPy"
    # "gpu", "cpu", "accelerator" or "numpy".
    kind = "numpy"

    def synchronize(self) -> None:
        """Wait for all dispatched work, and raise what it found wrong."""

    def __repr__(self) -> str:
        return f"<Device {self.id}: {self.name}>"


class DeviceTensor:
    """A tensor that lives on a device."""

    device: Device
    shape: tuple[int, ...]
    dtype: np.dtype
