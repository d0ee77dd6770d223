"""A network's steps on a GPU, for fixed sizes or for open ones."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from abut.backends.gpu import process
from abut.backends.gpu.memory import GRAIN, Span
from abut.backends.gpu.program import Call, GpuProgram, StepFields, is_aligned
from abut.backends.interface import MemoryMap, Place, Timing
from abut.ir.sizes import NeedsNumber, greatest, is_open
from abut.ir.spec import Array, round_up
from abut.ir.step import Step
from abut.ir.view import ALIGNMENT, Buffer, View

if TYPE_CHECKING:
    from abut.backends.gpu.backend import GpuBackend, Transfer


class GpuExecutable:
    """The inputs and outputs are copied to the end of the arena, so every run binds one memory.

    Only those that are resident are bound where they lie.
    """

    def __init__(self, backend: GpuBackend, steps: Sequence[Step], layout: MemoryMap) -> None:
        self._backend, self._steps, self._inputs = backend, steps, len(layout.inputs)
        self._places = {buffer: Place(0, offset) for buffer, offset in layout.offsets.items()}
        self.arena_bytes, self._edges = layout.arena_bytes, list[Any]()
        self._resident = {n: x for n, x in enumerate(layout.inputs) if x in layout.resident}
        self._places |= {x: Place(slot) for slot, x in enumerate(self._resident.values(), 1)}
        self._inputs -= len(self._resident)
        for buffer in (x for x in (*layout.inputs, *layout.outputs) if x not in layout.resident):
            self._edges.append((self.arena_bytes, buffer.nbytes))
            self._places[buffer] = Place(0, self.arena_bytes)
            self.arena_bytes += round_up(buffer.nbytes, ALIGNMENT)
        self._program: GpuProgram | None = None

    def run(self, arena: Span, arrays: Sequence[Any], stream: int | None) -> None:
        self._compiled().run(*self._memories(arena, arrays), stream)

    def time(self, arena: Span, arrays: Sequence[Any], stream: int | None) -> list[Timing]:
        return self._compiled().time(*self._memories(arena, arrays), stream)

    def open_sizes(self) -> list[int]:
        self._program = program = _OpenProgram(self._backend, self._steps, self._places)
        edges = [number for edge in self._edges for number in edge]
        sizes = {buffer.nbytes: None for buffer in self._resident.values()}
        widest = functools.reduce(greatest, (size + GRAIN for size in sizes), self.arena_bytes)
        return [widest, self.arena_bytes, *edges, *program.open_sizes]

    def bound(self, values: Array) -> GpuExecutable | None:
        assert isinstance(self._program, _OpenProgram)
        bound, target, count = copy.copy(self), self._backend.target, 2 + 2 * len(self._edges)
        bound.arena_bytes, bound._edges = int(values[1]), values[2:count].reshape(-1, 2).tolist()
        bound._program = self._program.bound(values[count:])
        # A kernel's binding starts where its memory does, wherever its tensor has come to lie.
        is_in_reach = "long pointers" in target.features or values[0] <= target.binding_bytes
        return bound if is_in_reach else None

    def _compiled(self) -> GpuProgram:
        self._program = self._program or self._backend.prepare(self._steps, self._places)
        return self._program

    def _memories(
        self, arena: Span, arrays: Sequence[Any]
    ) -> tuple[list[Span], list[Transfer], list[Transfer]]:
        """And the transfers in and out."""
        memories = [arena, *map(arrays.__getitem__, self._resident)]
        if self._resident:
            arrays = [x for number, x in enumerate(arrays) if number not in self._resident]
        pairs = [(x, arena.part(*edge)) for x, edge in zip(arrays, self._edges, strict=True)]
        return memories, pairs[: self._inputs], pairs[self._inputs :]


class Sizing(NamedTuple):
    """What one set of shapes makes of some calls."""

    offsets: tuple[Array, ...]  # rows and columns of the argument table, and addends
    words: tuple[Array, ...]
    groups: list[int]
    costs: list[int]

    def arguments(self, blank: Array) -> Array:
        table = blank.copy()
        for dtype, (rows, columns, values) in ((np.int64, self.offsets), (np.int32, self.words)):
            cells: Array = table.view(dtype)
            cells[rows, columns] += values.astype(dtype)
        return table


class _OpenProgram(GpuProgram):
    """Its calls have 0 for all that is open. A run fills that in, in commands that all share."""

    def __init__(
        self, backend: GpuBackend, steps: Sequence[Step], places: Mapping[Buffer, Place]
    ) -> None:
        self._offsets, self._words = list[tuple[int, int, int]](), list[tuple[int, int, int]]()
        self._groups, self._costs = list[int](), list[int]()
        self._banks = {slot: Buffer(0) for slot, _ in places.values()}  # each is a whole memory
        self._real_places = places
        super().__init__(backend, steps, {x: Place(slot) for slot, x in self._banks.items()}, None)
        parts = [x for *_, x in self._offsets], [x for *_, x in self._words]
        every = [*parts[0], *parts[1], *self._groups, *self._costs]
        self.open_sizes = list(dict.fromkeys(every))
        numbers = {size: number for number, size in enumerate(self.open_sizes)}
        self._choices = np.array([numbers[size] for size in every], np.intp)
        self._cells = [
            np.array([cell[:2] for cell in cells], np.intp).reshape(-1, 2).T
            for cells in (self._offsets, self._words)
        ]
        self._ends = np.cumsum([*map(len, parts), len(self._groups)])
        self._sizing: Sizing | None = None

    def _calls_of(self, steps: Sequence[Step]) -> list[Call]:
        calls = []
        for row, step in enumerate(steps):
            groups, views, writes, words = StepFields.of(step)
            self._groups.append(groups)
            self._costs.append(step.cost)
            blanks = [self._blank(view, row, column) for column, view in enumerate(views)]
            start = 2 * len(views)
            self._words += ((row, n, x) for n, x in enumerate(words, start) if is_open([x]))
            fixed = [0 if is_open([word]) else word for word in words]
            bare = Step(step.kernel, (), {})
            calls.append(StepFields(1, blanks, writes, fixed).call(bare, [*map(is_aligned, views)]))
        return calls

    def _blank(self, view: View, row: int, column: int) -> View:
        buffer, offset = view.buffer, view.offset
        if view.is_constant:
            return view
        if buffer.constant is None:
            slot, start = self._real_places[buffer]
            buffer, offset = self._banks[slot], offset + start
        elif 2 * buffer.nbytes > self._backend.target.binding_bytes:
            raise NeedsNumber
        self._offsets.append((row, column, offset))
        return View(buffer, 0, (0,), (0,), view.dtype)

    def bound(self, values: Array) -> _OpenProgram:
        offsets, words, groups, costs = np.split(values.take(self._choices), self._ends)
        (places, fields), bound = self._cells, copy.copy(self)
        bound._sizing = Sizing(
            (*places, offsets), (*fields, words), groups.tolist(), costs.tolist()
        )
        return bound

    def _bind(self, calls: Sequence[Call]) -> process.Holder:
        return self._backend.bind(calls, None, is_open=True)

    def _commands(self, memories: Sequence[Span]) -> process.Holder:
        assert self._sizing is not None
        self._backend.resize(commands := super()._commands(memories), self._sizing)
        return commands
