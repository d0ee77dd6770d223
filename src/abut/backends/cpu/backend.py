"""The CPU behind the back-end interface: steps become records that the pool walks."""

from __future__ import annotations

import array
import math
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from abut.backends.cpu import compiler, machine
from abut.backends.cpu.control import Flattener
from abut.backends.cpu.pool import shared_pool
from abut.backends.cpu.scheduler import MOST_TASKS, NANOSECONDS_PER_CALL
from abut.backends.interface import Layout, Place, Timing
from abut.ir.control import Block, Branch, Repeat, leaves, walk
from abut.ir.spec import Array, ceil_divide, round_up
from abut.ir.step import Kernel, Step
from abut.ir.target import Target
from abut.ir.view import Buffer, aligned_bytes

# Rough rates of one core. They decide only how many threads a step repays and when to look up.
_FLOPS, _BYTES_PER_SECOND = 100e9, 40e9
_SECONDS_PER_THREAD = 1.5e-6
_LEAST_NANOSECONDS = 20  # of a record
_SCRATCH_GAP = 16 << 10  # a core prefetches past its own scratch, and would take the next one's


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int | None = None) -> None:
        processor = compiler.host_processor()
        self.target = Target(
            "cpu",
            processor.vector_bytes,
            machine.thread_count(threads),
            processor.registers,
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

    def link(self, steps: Block[Step], layout: Layout) -> CpuExecutable:
        return CpuExecutable(self, steps, layout)


class CpuExecutable:
    """Kernels read and write the caller's arrays where they lie."""

    def __init__(self, backend: CpuBackend, steps: Block[Step], layout: Layout) -> None:
        self.arena_bytes = layout.arena_bytes
        self._backend, self._steps, self._layout = backend, steps, layout
        self._program: CpuProgram | None = None

    def run(self, arena: Array, arrays: Sequence[Array], stream: int | None) -> None:
        (self._program or self._compile()).run([arena, *arrays])

    def time(self, arena: Array, arrays: Sequence[Array], stream: int | None) -> list[Timing]:
        return (self._program or self._compile()).time([arena, *arrays])

    def _compile(self) -> CpuProgram:
        offsets, _, inputs, outputs = self._layout
        places = {buffer: Place(0, offset) for buffer, offset in offsets.items()}
        places |= {buffer: Place(slot) for slot, buffer in enumerate([*inputs, *outputs], 1)}
        self._program = self._backend.prepare(self._steps, places)
        return self._program


class _Record(NamedTuple):
    fields: tuple[int, ...]  # as the scheduler reads them
    step: Step


class CpuProgram:
    """A run has a workspace: a table of base addresses, and then each thread's scratch.

    Base 0 is null, so that a constant's offset is its address. The memories follow, then cursors.
    """

    def __init__(
        self,
        steps: Block[Step],
        places: Mapping[Buffer, Place],
        threads: int,
        idle_workspaces: list[Array],
    ) -> None:
        cursors = [one for loop in walk(steps) if isinstance(loop, Repeat) for one in loop.cursors]
        slots = max((slot for slot, _ in places.values()), default=0) + 1
        self._places = {**places, **{one: Place(slots + n) for n, one in enumerate(cursors)}}
        self._steps, self._idle_workspaces = leaves(steps), idle_workspaces
        self._owned: list[object] = []  # the constants and words that the records point to
        self._pool, self._most_threads = shared_pool(), threads
        self._threads, self._seconds = 1, 0.0
        self._records = Flattener(self._records_of, lambda x: self._places[x].slot + 1).flat(steps)
        self._table = array.array("q", [word for one in self._records for word in one.fields])
        scratch = max((step.scratch for step in self._steps), default=0)
        scratch = round_up(scratch + _SCRATCH_GAP, 128) if scratch else 0
        self._slots = slots
        table_bytes = round_up(8 * (1 + slots + len(cursors)), 128)
        self._workspace_bytes = table_bytes + scratch * self._threads
        # Getting the GIL back from a busy thread takes milliseconds, so a brief call keeps it.
        is_long = self._seconds > _SECONDS_PER_THREAD or len(self._steps) < len(self._records)
        self._words = (self._table.buffer_info()[0], len(self._records), table_bytes, scratch)
        self._call = struct.pack("5q", *self._words, is_long)

    def _records_of(self, step: Step) -> list[_Record]:
        """A long step is cut into parts, between which the scheduler can look up."""
        tasks, words = math.prod(step.grid), self._encode(step)
        seconds = step.flops / _FLOPS + step.traffic / _BYTES_PER_SECOND
        team = max(1, min(self._most_threads, tasks, int(seconds / _SECONDS_PER_THREAD)))
        self._threads, self._seconds = max(self._threads, team), self._seconds + seconds
        nanoseconds = int(seconds / team * 1e9)
        parts = 1 + nanoseconds // (2 * NANOSECONDS_PER_CALL)
        share = min(max(ceil_divide(tasks, parts), team), MOST_TASKS)
        code = (compiler.load(step.kernel).address, words.buffer_info()[0])
        cost = nanoseconds // parts + _LEAST_NANOSECONDS
        return [
            _Record((*code, first, min(first + share, tasks), team, cost), step)
            for first in range(0, tasks, share)
        ]

    def _encode(self, step: Step) -> array.array[int]:
        self._owned.append(words := array.array("q"))
        for parameter in compiler.load(step.kernel).parameters:
            if parameter.field != "pointer":
                words.append(parameter.word(step))
                continue
            view: Any = step.arguments[parameter.name]
            buffer = view.buffer
            if buffer.constant is None:
                slot, offset = self._places[buffer]
                words.extend((slot + 1, offset + view.offset))
            else:
                self._owned.append(buffer)
                words.extend((0, buffer.address + view.offset))
        return words

    def run(self, memories: Sequence[Array | int]) -> None:
        """Each memory is an array or an address."""
        workspace = self._take_workspace()
        if (pool := self._pool).threads < self._threads:
            pool.grow(self._threads)
        pool.run(self._call, workspace, *memories[: self._slots])
        self._idle_workspaces.append(workspace)

    def launch(self, bases: int, first: Array | int | None = None) -> None:
        """`run` with the least overhead, for steps without scratch or control flow.

        `bases` is the address of a zero word that the memories' addresses follow. That of `first`
        is filled in here.
        """
        if (pool := self._pool).threads < self._threads:
            pool.grow(self._threads)
        pool.run(self._call, bases, first)

    def time(self, memories: Sequence[Array]) -> list[Timing]:
        pool, workspace = self._pool, self._take_workspace()
        pool.grow(self._threads)
        workspace.view("q")[1 : self._slots + 1] = [x.ctypes.data for x in memories[: self._slots]]
        (records, count, table_bytes, scratch), bases = self._words, workspace.ctypes.data
        seconds, runs, position = [0.0] * count, [0] * count, 0
        shared = (bases, bases + table_bytes, scratch)
        while position < count:
            start = time.perf_counter()
            following = pool.launch(pool.state, records, position, count, *shared, 0)
            seconds[position] += time.perf_counter() - start
            runs[position] += 1
            position = following
        self._idle_workspaces.append(workspace)
        timings = dict.fromkeys(map(id, self._steps), Timing(0.0, 0))
        for record, spent, times in zip(self._records, seconds, runs, strict=True):
            if (key := id(record.step)) in timings:
                timings[key] = Timing(timings[key].seconds + spent, times)
        return [timings[id(step)] for step in self._steps]

    def _take_workspace(self) -> Array:
        """Each run in flight has its own. Fresh memory would cost a page fault for every page."""
        try:
            if len(workspace := self._idle_workspaces.pop()) >= self._workspace_bytes:
                return workspace
        except IndexError:
            pass
        workspace = aligned_bytes(self._workspace_bytes)
        workspace[:8] = 0
        return workspace
