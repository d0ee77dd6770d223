"""The CPU behind the back-end interface: steps become records that the pool walks."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import math
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

from abut.backends.cpu import compiler, machine
from abut.backends.cpu.pool import shared_pool
from abut.backends.cpu.scheduler import MOST_TASKS, RECORD_WORDS
from abut.backends.interface import Place
from abut.ir.spec import Array, ceil_divide, round_up
from abut.ir.step import Kernel, Step
from abut.ir.target import Target
from abut.ir.view import Buffer, aligned_bytes

# Rough rates of one core. They decide only how many threads a step repays and when to look up.
_FLOPS, _BYTES_PER_SECOND = 100e9, 40e9
_SECONDS_PER_THREAD = 1.5e-6
_SECONDS_PER_CALL = 0.1  # Python handles Ctrl-C between native calls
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
            features=processor.features,
        )
        self._idle_scratch: list[Array] = []

    def allocate(self, nbytes: int) -> Array:
        return aligned_bytes(nbytes)

    def is_compiled(self, kernel: Kernel) -> bool:
        return compiler.is_loaded(kernel)

    def prepare(self, steps: Sequence[Step], places: Mapping[Buffer, Place]) -> CpuProgram:
        return CpuProgram(steps, places, self.target.threads, self._idle_scratch)


class CpuProgram:
    def __init__(
        self,
        steps: Sequence[Step],
        places: Mapping[Buffer, Place],
        threads: int,
        idle_scratch: list[Array],
    ) -> None:
        self._places, self._idle_scratch = places, idle_scratch
        self._constants: set[Buffer] = set()  # kept alive
        self._words = [self._encode(step) for step in steps]
        self._records = array.array("q")
        self._pool, self._threads, self._seconds = shared_pool(), 1, 0.0
        scratch = max((step.scratch for step in steps), default=0)
        self._scratch = round_up(scratch + _SCRATCH_GAP, 128) if scratch else 0
        # Where, among the records, each step and each native call begins.
        self._step_starts, self._call_starts = [0], [0]
        elapsed = 0.0
        for step, words in zip(steps, self._words, strict=True):
            tasks = math.prod(step.grid)
            seconds = step.flops / _FLOPS + step.traffic / _BYTES_PER_SECOND
            team = max(1, min(threads, tasks, int(seconds / _SECONDS_PER_THREAD)))
            self._threads, self._seconds = max(self._threads, team), self._seconds + seconds
            parts = 1 + int(seconds / team / _SECONDS_PER_CALL)
            share = min(max(ceil_divide(tasks, parts), team), MOST_TASKS)
            code = (compiler.load(step.kernel).address, words.buffer_info()[0])
            for first in range(0, tasks, share):
                if elapsed > _SECONDS_PER_CALL / 2:
                    self._call_starts.append(self._count)
                    elapsed = 0.0
                self._records.extend((*code, first, min(first + share, tasks), team))
                elapsed += seconds / team / parts
            self._step_starts.append(self._count)
        self._call_starts.append(self._count)

    @property
    def _count(self) -> int:
        return len(self._records) // RECORD_WORDS

    def _encode(self, step: Step) -> array.array[int]:
        words = array.array("q")
        for parameter in compiler.load(step.kernel).parameters:
            if parameter.field != "pointer":
                words.append(parameter.word(step))
                continue
            view: Any = step.arguments[parameter.name]
            buffer = view.buffer
            # Base 0 is null, so that a constant's offset is its address.
            if buffer.constant is None:
                slot, offset = self._places[buffer]
                words.extend((slot + 1, offset + view.offset))
            else:
                self._constants.add(buffer)
                words.extend((0, buffer.address + view.offset))
        return words

    def run(self, memories: Sequence[Array | int]) -> None:
        """Each memory is an array or an address."""
        self._walk(memories, self._call_starts)

    def launch(self, bases: int, first: Array | int | None = None) -> None:
        """`run` with the least overhead, for steps without scratch.

        `bases` is the address of a zero word that the memories' addresses follow. That of `first`
        is filled in here.
        """
        pool = self._pool
        if pool.threads < self._threads:
            pool.grow(self._threads)
        for call in self._calls:
            pool.launch_quickly(call, bases, first)

    @functools.cached_property
    def _calls(self) -> list[bytes]:
        records, spans = self._records.buffer_info()[0], itertools.pairwise(self._call_starts)
        # Getting the GIL back from a busy thread takes milliseconds, so a brief call keeps it.
        is_long = self._seconds > _SECONDS_PER_THREAD
        return [
            struct.pack("3q", records + first * RECORD_WORDS * 8, stop - first, is_long)
            for first, stop in spans
        ]

    def time(self, memories: Sequence[Array | int]) -> list[float]:
        times = self._walk(memories, self._step_starts)
        return [end - start for start, end in itertools.pairwise(times)]

    def _walk(self, memories: Sequence[Array | int], starts: Sequence[int]) -> list[float]:
        pool = self._pool
        pool.grow(self._threads)
        addresses = [one if isinstance(one, int) else _address(one) for one in memories]
        bases, block = array.array("q", [0, *addresses]), self._take_scratch()
        shared = (bases.buffer_info()[0], _address(block), self._scratch)
        records = self._records.buffer_info()[0]
        times = [time.perf_counter()]
        for first, stop in itertools.pairwise(starts):
            pool.launch(pool.state, records + first * RECORD_WORDS * 8, stop - first, *shared)
            times.append(time.perf_counter())
        self._idle_scratch.append(block)
        return times

    def _take_scratch(self) -> Array:
        """Each run in flight has its own. Fresh memory would cost a page fault for every page."""
        nbytes = self._scratch * self._threads
        try:
            block = self._idle_scratch.pop()
        except IndexError:
            return aligned_bytes(nbytes)
        return block if len(block) >= nbytes else aligned_bytes(nbytes)


def _address(values: Array) -> int:
    """The first field of a NumPy array in C, read five times as fast as `ctypes.data` is."""
    return ctypes.c_ssize_t.from_address(id(values) + object.__basicsize__).value
