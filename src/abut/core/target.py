"""What a device can do, as the data that lowering decides from."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    kind: str  # "cpu", "vulkan", "opencl" or "cuda"
    vector_bytes: int
    threads: int = 1
    registers: int = 0  # vector registers of a CPU core
    core_cache: int = 0  # bytes in the largest cache that a CPU core has to itself
    shared_cache: int = 0  # bytes in the last level of cache
    features: frozenset[str] = frozenset()

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def lanes(self) -> int:
        """How many float32 values fill a vector."""
        return self.vector_bytes // 4
