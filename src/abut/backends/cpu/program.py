"""Steps as the records and argument words that the scheduler walks."""

from __future__ import annotations

import array
import copy
import functools
import math
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from abut.backends.cpu import compiler
from abut.backends.cpu.control import Flattener
from abut.backends.cpu.scheduler import (
    MOST_TASKS,
    NANOSECONDS,
    NANOSECONDS_PER_CALL,
    RECORD_WORDS,
    STOP,
    THREADS,
    WORDS,
)
from abut.backends.cpu.threads import shared_pool
from abut.backends.interface import Place, Timing
from abut.ir.control import Block, Repeat, leaves, walk
from abut.ir.sizes import Size, greatest, is_open
from abut.ir.spec import Array, ceil_divide, round_up
from abut.ir.step import Step
from abut.ir.view import Buffer, aligned_bytes

# Rough rates of one core. They decide only how many threads a step repays and when to look up.
_FLOPS_PER_NANOSECOND, _BYTES_PER_NANOSECOND = 100, 40
_NANOSECONDS_PER_THREAD = 1500
_LEAST_NANOSECONDS = 20  # of a record
_LONGEST_OPEN_STEP = 8 * NANOSECONDS_PER_CALL  # which is not cut into parts
_SCRATCH_GAP = 16 << 10  # a core prefetches past its own scratch, and would take the next one's


class _Record(NamedTuple):
    fields: tuple[int, ...]  # as the scheduler reads them
    step: Step
    load: tuple[int, ...] = ()  # the tasks, flops and traffic, if they are open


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
        self._owned: list[Buffer] = []  # the constants that the words point to
        self._pool, self._most_threads = shared_pool(), threads
        self._threads, self._nanoseconds, self._encoded = 1, 0, list[int]()
        self._records = Flattener(self._records_of, lambda x: self._places[x].slot + 1).flat(steps)
        self._slots, self._table_bytes = slots, round_up(8 * (1 + slots + len(cursors)), 128)
        scratch = functools.reduce(greatest, {step.scratch: None for step in self._steps}, 0)
        fields = [word for one in self._records for word in one.fields]
        loads = [word for one in self._records for word in one.load]
        if is_open([scratch, *loads, *self._encoded]):
            self._leave_open(fields, [scratch, *loads])
            return
        self.open_sizes: list[int] = []
        words, table = array.array("q", self._encoded), array.array("q", fields)
        for field in range(WORDS, len(table), RECORD_WORDS):
            table[field] += words.buffer_info()[0]
        self._finish((words, table), table.buffer_info()[0], scratch)

    def _finish(self, owned: object, table: int, scratch: int) -> None:
        self._memory, self._encoded = owned, []
        scratch = round_up(scratch + _SCRATCH_GAP, 128) if scratch else 0
        self._workspace_bytes = self._table_bytes + scratch * self._threads
        # Getting the GIL back from a busy thread takes milliseconds, so a brief call keeps it.
        has_jumps = len(self._steps) < len(self._records)
        self._words = (table, len(self._records), self._table_bytes, scratch)
        is_long = has_jumps or self._nanoseconds > _NANOSECONDS_PER_THREAD
        self._call = struct.pack("5q", *self._words, is_long)

    def _leave_open(self, fields: list[int], others: list[int]) -> None:
        """Each word, and each of `others`, gets its place in a list of the distinct ones."""
        distinct = dict.fromkeys([*others, *self._encoded])
        self.open_sizes = [word for word in distinct if type(word) is Size]
        fixed = [word for word in distinct if type(word) is not Size]
        places = {word: place for place, word in enumerate([*self.open_sizes, *fixed])}
        self._fixed, self._others = np.array(fixed, np.int64), len(others)
        self._choices = np.array([places[word] for word in (*others, *self._encoded)], np.intp)
        self._template = np.array(fields, np.int64).reshape(-1, RECORD_WORDS)
        self._open_rows = np.flatnonzero([bool(record.load) for record in self._records])
        self._encoded = []

    def bound(self, values: Array) -> CpuProgram | None:
        """For values of `open_sizes`. None if a step would be too long for Ctrl-C to wait for."""
        if not self.open_sizes:
            return self
        words = np.concatenate([values, self._fixed]).take(self._choices)
        tasks, flops, traffic = words[1 : self._others].reshape(-1, 3).T
        work = _nanoseconds(flops, traffic)
        teams = np.minimum(work // _NANOSECONDS_PER_THREAD, tasks).clip(1, self._most_threads)
        table, bound = self._template.copy(), copy.copy(self)
        table[self._open_rows, STOP], table[self._open_rows, THREADS] = tasks, teams
        table[self._open_rows, NANOSECONDS] = work // teams + _LEAST_NANOSECONDS
        table[:, WORDS] += words.ctypes.data + 8 * self._others
        most = table.max(axis=0, initial=0).tolist()
        if most[NANOSECONDS] > _LONGEST_OPEN_STEP or tasks.max(initial=0) > MOST_TASKS:
            return None
        bound._threads, bound._nanoseconds = most[THREADS], self._nanoseconds + int(work.sum())
        bound._finish((words, table), table.ctypes.data, int(words[0]))
        return bound

    def _records_of(self, step: Step) -> list[_Record]:
        """A long step is cut into parts, between which the scheduler can look up."""
        tasks, code = math.prod(step.grid), (compiler.load(step.kernel).address, self._encode(step))
        if is_open(load := (tasks, step.flops, step.traffic)):
            return [_Record((*code, 0, 0, 0, 0), step, load)] if tasks else []
        work = _nanoseconds(step.flops, step.traffic)
        team = max(1, min(self._most_threads, tasks, work // _NANOSECONDS_PER_THREAD))
        self._threads, self._nanoseconds = max(self._threads, team), self._nanoseconds + work
        parts = 1 + work // team // (2 * NANOSECONDS_PER_CALL)
        share = min(max(ceil_divide(tasks, parts), team), MOST_TASKS)
        cost = work // team // parts + _LEAST_NANOSECONDS
        return [
            _Record((*code, first, min(first + share, tasks), team, cost), step)
            for first in range(0, tasks, share)
        ]

    def _encode(self, step: Step) -> int:
        """Gives the offset of the step's words."""
        words = self._encoded
        start = 8 * len(words)
        for parameter in compiler.load(step.kernel).parameters:
            if parameter.field != "pointer":
                words.append(parameter.word(step))
                continue
            view: Any = step.arguments[parameter.name]
            buffer = view.buffer
            if buffer.constant is None:
                slot, offset = self._places[buffer]
                words += (slot + 1, offset + view.offset)
            else:
                self._owned.append(buffer)
                words += (0, buffer.address + view.offset)
        return start

    def run(self, memories: Sequence[Array | int]) -> None:
        """Each memory is an array or an address."""
        workspace = self._take_workspace()
        if (pool := self._pool).threads < self._threads:
            pool.grow(self._threads)
        pool.run(self._call, workspace, *memories[: self._slots])
        self._idle_workspaces.append(workspace)

    def launch(self, bases: int, first: Array | int | None = None, guest: Any = None) -> None:
        """`run` with the least overhead, for steps without scratch or control flow.

        `bases` is the address of a zero word that the memories' addresses follow. That of `first`
        is filled in here. A `GuestPool` may lend the threads.
        """
        if (pool := guest or self._pool).threads < self._threads:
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


def _nanoseconds(flops: Any, traffic: Any) -> Any:
    return flops // _FLOPS_PER_NANOSECOND + traffic // _BYTES_PER_NANOSECOND
