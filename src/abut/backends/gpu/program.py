"""Steps for a GPU, with their arguments worked out and their memories still to be given."""

from __future__ import annotations

import functools
import math
import struct
import time
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from abut.backends.gpu import process
from abut.backends.gpu.memory import Span
from abut.backends.gpu.render import GROUP_SIZE, WIDEST_BYTES
from abut.backends.interface import Layout, Place, Timing
from abut.ir.errors import DeviceError
from abut.ir.spec import ceil_divide, round_up
from abut.ir.step import Kernel, Step
from abut.ir.view import ALIGNMENT, Buffer, Table, View
from abut.lang import Parameter, trace

if TYPE_CHECKING:
    from abut.backends.gpu.backend import GpuBackend, Transfer

LARGEST_INDEX = 2**31 - 1
_MOST_BOUND = 16  # sets of memories for which a program keeps its commands
_TIMED_SECONDS, _MOST_REPEATS = 1e-3, 20

recent_trace = functools.lru_cache(64)(trace)


class Call(NamedTuple):
    """A step, with the memory of each of its pointers."""

    step: Step
    groups: int
    views: list[View]
    aligned: tuple[bool, ...]
    writes: list[bool]
    words: bytes  # the arguments other than pointers
    # Where each view's buffer lies. None for a `Table` that travels with the launch.
    spans: Sequence[Span | None] = ()

    def arguments(self, offsets: Sequence[int]) -> bytes:
        """As the renderers expect them, for each pointer's offset in its memory."""
        return struct.pack(f"{len(offsets)}q", *offsets) + self.words + bytes(len(self.words) % 8)


class GpuProgram:
    def __init__(
        self,
        backend: GpuBackend,
        steps: Sequence[Step],
        places: Mapping[Buffer, Place],
        table: Table | None,
    ) -> None:
        self._backend, self._places, self._table = backend, places, table
        self._calls = [_call(step) for step in steps if 0 not in step.grid]
        self._steps, self._content = steps, b""
        carried = Table if "carried tables" in backend.target.features else ()
        self._constants = backend.resident(
            view.buffer
            for call in self._calls
            for view in call.views
            if view.buffer.constant is not None and not isinstance(view.buffer, carried)
        )
        self._bound: dict[Hashable, tuple[process.Holder, object]] = {}

    def run(
        self,
        memories: Sequence[Span],
        inbound: Sequence[Transfer] = (),
        outbound: Sequence[Transfer] = (),
        stream: int | None = None,
        table: bytes = b"",
    ) -> None:
        """See `GpuBackend.submit`. `table` is the content of the program's table this time."""
        process.check()
        with self._backend.lock:
            commands = self._commands(memories)
            if self._table is not None and self._calls and table != self._content:
                self._table.constant, self._content = np.frombuffer(table, np.uint8), table
                self._backend.update(self._table)
            self._backend.submit(commands, inbound, outbound, stream)

    def time(
        self,
        memories: Sequence[Span],
        inbound: Sequence[Transfer] = (),
        outbound: Sequence[Transfer] = (),
        stream: int | None = None,
    ) -> list[Timing]:
        """A short step is timed over several launches in a row, as it would run among others."""
        backend = self._backend

        def seconds(calls: list[Call]) -> float:
            commands = backend.bind(calls, None)
            backend.synchronize()
            start = time.perf_counter()
            backend.submit(commands)
            backend.synchronize()
            return time.perf_counter() - start

        def steady(call: Call) -> float:
            if (once := seconds([call])) > _TIMED_SECONDS:
                return once
            return (seconds([call] * (_MOST_REPEATS + 1)) - once) / _MOST_REPEATS

        self.run(memories, inbound, outbound, stream)
        with backend.lock:
            times = map(steady, self._placed(memories))
            return [Timing(0.0 if 0 in step.grid else next(times)) for step in self._steps]

    def _commands(self, memories: Sequence[Span]) -> process.Holder:
        key = tuple([(id(span.block), span.offset) for span in memories])
        if (found := self._bound.get(key)) is None:
            commands = self._backend.bind(self._placed(memories), self._table)
            if len(self._bound) >= _MOST_BOUND:
                self._bound.clear()
            forget = functools.partial(_forget, weakref.ref(self), key)
            watchers = [weakref.ref(span.block, forget) for span in memories]
            found = self._bound[key] = (commands, watchers)
        return found[0]

    def _placed(self, memories: Sequence[Span]) -> list[Call]:
        def span_of(buffer: Buffer) -> Span | None:
            if buffer.constant is not None:
                return self._constants.get(buffer)
            slot, offset = self._places[buffer]
            return memories[slot].part(offset, buffer.nbytes)

        return [
            call._replace(spans=[span_of(view.buffer) for view in call.views])
            for call in self._calls
        ]


class GpuExecutable:
    """The inputs and outputs are copied to the end of the arena, so every run binds one memory."""

    def __init__(self, backend: GpuBackend, steps: Sequence[Step], layout: Layout) -> None:
        self._backend, self._steps, self._inputs = backend, steps, len(layout.inputs)
        self._places = {buffer: Place(0, offset) for buffer, offset in layout.offsets.items()}
        self.arena_bytes, self._edges = layout.arena_bytes, list[tuple[int, int]]()
        for buffer in (*layout.inputs, *layout.outputs):
            self._edges.append((self.arena_bytes, buffer.nbytes))
            self._places[buffer] = Place(0, self.arena_bytes)
            self.arena_bytes += round_up(buffer.nbytes, ALIGNMENT)
        self._program: GpuProgram | None = None

    def run(self, arena: Span, arrays: Sequence[Any], stream: int | None) -> None:
        self._compiled().run([arena], *self._transfers(arena, arrays), stream)

    def time(self, arena: Span, arrays: Sequence[Any], stream: int | None) -> list[Timing]:
        return self._compiled().time([arena], *self._transfers(arena, arrays), stream)

    def _compiled(self) -> GpuProgram:
        self._program = self._program or self._backend.prepare(self._steps, self._places)
        return self._program

    def _transfers(
        self, arena: Span, arrays: Sequence[Any]
    ) -> tuple[list[Transfer], list[Transfer]]:
        pairs = [(x, arena.part(*edge)) for x, edge in zip(arrays, self._edges, strict=True)]
        return pairs[: self._inputs], pairs[self._inputs :]


def _forget(program: weakref.ref[GpuProgram], key: Hashable, _: object) -> None:
    if (alive := program()) is not None:
        alive._bound.pop(key, None)


@functools.cache
def _outline(kernel: Kernel) -> tuple[list[Parameter], int]:
    function = recent_trace(kernel)
    return list(function.parameters), function.group_size


def _call(step: Step) -> Call:
    parameters, group_size = _outline(step.kernel)
    pointers = [one for one in parameters if one.field == "pointer"]
    views: list[Any] = [step.arguments[one.name] for one in pointers]
    words = [one.word(step) for one in parameters if one.field != "pointer"]
    tasks = math.prod(step.grid)
    if (largest := max(tasks, *map(abs, words))) > LARGEST_INDEX:
        raise DeviceError(f"a step counts to {largest:,}; a GPU counts to {LARGEST_INDEX:,}")
    groups = tasks if group_size else ceil_divide(tasks, GROUP_SIZE)
    packed = struct.pack(f"{len(words)}i", *words)
    return Call(
        step,
        groups,
        views,
        tuple(map(is_aligned, views)),
        [one.writable for one in pointers],
        packed,
    )


def is_aligned(view: View) -> bool:
    """Whether every row starts on a vector. Kernels cut rows into vectors from their start."""
    rows = zip(view.shape[:-1], view.strides, strict=False)
    steps = [stride for extent, stride in rows if extent > 1]
    return math.gcd(view.offset, *steps) % WIDEST_BYTES == 0
