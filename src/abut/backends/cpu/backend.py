"""The CPU behind the back-end interface: steps become records that the pool walks."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from abut.backends.cpu import compiler, machine
from abut.backends.cpu.processor import host_processor
from abut.backends.cpu.program import CpuProgram
from abut.backends.interface import MemoryMap, Place, Timing
from abut.ir.control import Block, Branch, Repeat
from abut.ir.spec import Array
from abut.ir.step import Kernel, Step
from abut.ir.target import Target
from abut.ir.view import Buffer, aligned_bytes


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int | None = None) -> None:
        processor = host_processor()
        self.target = Target(
            "cpu",
            processor.vector_bytes,
            machine.thread_count(threads),
            processor.registers,
            first_cache=machine.cache_bytes(1, typical=32 << 10),
            core_cache=machine.cache_bytes(2, typical=512 << 10),
            shared_cache=machine.cache_bytes(3, typical=8 << 20),
            features=processor.features | {"control flow", "math library", "int64", "float64"},
        )
        self._idle_workspaces: list[Array] = []

    def allocate(self, nbytes: int) -> Array:
        return aligned_bytes(nbytes)

    def is_compiled(self, kernel: Kernel) -> bool:
        return compiler.is_loaded(kernel)

    def prepare(
        self, steps: Sequence[Step | Repeat[Step] | Branch[Step]], places: Mapping[Buffer, Place]
    ) -> CpuProgram:
        return CpuProgram(list(steps), places, self.target.threads, self._idle_workspaces)

    def link(self, steps: Block[Step], layout: MemoryMap) -> CpuExecutable:
        return CpuExecutable(self, steps, layout)


class CpuExecutable:
    """Kernels read and write the caller's arrays where they lie."""

    def __init__(self, backend: CpuBackend, steps: Block[Step], layout: MemoryMap) -> None:
        self.arena_bytes = layout.arena_bytes
        self._backend, self._steps, self._layout = backend, steps, layout
        self._program: CpuProgram | None = None

    def run(self, arena: Array, arrays: Sequence[Array], stream: int | None) -> None:
        (self._program or self._compile()).run([arena, *arrays])

    def time(self, arena: Array, arrays: Sequence[Array], stream: int | None) -> list[Timing]:
        return (self._program or self._compile()).time([arena, *arrays])

    def open_sizes(self) -> list[int]:
        return [self.arena_bytes, *(self._program or self._compile()).open_sizes]

    def bound(self, values: Array) -> CpuExecutable | None:
        assert self._program is not None
        twin = copy.copy(self)
        twin.arena_bytes, twin._program = int(values[0]), self._program.bound(values[1:])
        return twin if twin._program else None

    def _compile(self) -> CpuProgram:
        offsets, _, inputs, outputs, _ = self._layout
        places = {buffer: Place(0, offset) for buffer, offset in offsets.items()}
        places |= {buffer: Place(slot) for slot, buffer in enumerate([*inputs, *outputs], 1)}
        self._program = self._backend.prepare(self._steps, places)
        return self._program
