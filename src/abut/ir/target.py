"""What a device can do, as the data that lowering decides from."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    kind: str  # "cpu", "cuda", "opencl", "vulkan", "metal" or "directx"
    vector_bytes: int
    threads: int = 1  # of a CPU; on a GPU, how many multiprocessors there are
    registers: int = 0  # vector registers of a CPU core
    core_cache: int = 0  # bytes in the largest cache that a CPU core has to itself
    shared_cache: int = 0  # bytes in the last level of cache
    features: frozenset[str] = frozenset()
    group_threads: int = 0  # the most threads in a GPU's group
    group_bytes: int = 0  # the memory that they can share
    bindings: int = 0  # how many memories one GPU kernel can reach
    binding_bytes: int = 0  # and how much of each
    block_bytes: int = 0  # the largest allocation
    table_bytes: int = 0  # the most that the `Table`s of one step may hold
    first_cache: int = 32 << 10  # bytes of data in a CPU core's first level of cache

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def lanes(self) -> int:
        """How many float32 values fill a vector."""
        return self.vector_bytes // 4
