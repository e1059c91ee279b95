"""What the templates know about a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    # Work-items in a group. A CPU has one, and gets the templates in `cpu`.
    threads: int
    # Cores, or a GPU's compute units.
    units: int
    # Floats in a vector.
    width: int
    # Vector registers of a core.
    registers: int = 16
    # The largest cache that a core has to itself.
    cache_bytes: int = 1 << 19
    local_bytes: int = 1 << 15
    doubles: bool = False
    # Instruction sets that kernels may use by name.
    features: frozenset[str] = frozenset()

    @property
    def is_cpu(self) -> bool:
        return self.threads == 1
