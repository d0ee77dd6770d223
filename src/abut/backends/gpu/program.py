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
from abut.backends.gpu.memory import GRAIN, VECTOR_BYTES, Span
from abut.backends.gpu.render import GROUP_SIZE
from abut.backends.interface import Place, Timing
from abut.ir.errors import DeviceError
from abut.ir.sizes import at_hand, is_multiple, is_open
from abut.ir.spec import Array, ceil_divide, round_up
from abut.ir.step import Kernel, Step
from abut.ir.view import Buffer, Table, View
from abut.lang import Parameter, trace

if TYPE_CHECKING:
    from abut.backends.gpu.backend import GpuBackend, Transfer

LARGEST_INDEX = 2**31 - 1
_MOST_BOUND = 16  # sets of memories for which a program keeps its commands
_TIMED_SECONDS, _MOST_REPEATS, _TRIES = 1e-4, 20, 3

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


class _Bound(dict[Hashable, tuple[process.Holder, object]]):
    """Commands by their memories. Unlike a plain dictionary, it can be weakly referred to."""


class GpuProgram:
    def __init__(
        self,
        backend: GpuBackend,
        steps: Sequence[Step],
        places: Mapping[Buffer, Place],
        table: Table | None,
    ) -> None:
        self._backend, self._places, self._table = backend, places, table
        self._calls = self._calls_of([step for step in steps if 0 not in step.grid])
        self._steps, self._content = steps, b""
        carried = Table if "carried tables" in backend.target.features else ()
        self._constants = backend.resident(
            view.buffer
            for call in self._calls
            for view in call.views
            if view.buffer.constant is not None and not isinstance(view.buffer, carried)
        )
        self._bound = _Bound()

    def _calls_of(self, steps: Sequence[Step]) -> list[Call]:
        return [StepFields.of(step).call(step) for step in steps]

    def _bind(self, calls: Sequence[Call]) -> process.Holder:
        return self._backend.bind(calls, self._table)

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

        def timed(commands: process.Holder) -> float:
            backend.synchronize()
            start = time.perf_counter()
            backend.submit(commands)
            backend.synchronize()
            return time.perf_counter() - start

        def seconds(calls: list[Call]) -> float:
            commands = backend.bind(calls, None)
            return min(timed(commands) for _ in range(_TRIES))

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
            commands = self._bind(self._placed(memories))
            if len(self._bound) >= _MOST_BOUND:
                self._bound.clear()
            forget = functools.partial(_forget, weakref.ref(self._bound), key)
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


def _forget(bound: weakref.ref[_Bound], key: Hashable, _: object) -> None:
    if (alive := bound()) is not None:
        alive.pop(key, None)


@functools.cache
def _outline(kernel: Kernel) -> tuple[list[Parameter], int]:
    function = recent_trace(kernel)
    return list(function.parameters), function.group_size


class StepFields(NamedTuple):
    """What a step gives its kernel, in which sizes may still be open."""

    groups: int
    views: list[View]
    writes: list[bool]
    words: list[int]  # the arguments other than pointers

    @staticmethod
    def of(step: Step) -> StepFields:
        parameters, group_size = _outline(step.kernel)
        pointers = [one for one in parameters if one.field == "pointer"]
        views: list[Any] = [step.arguments[one.name] for one in pointers]
        words = [one.word(step) for one in parameters if one.field != "pointer"]
        tasks = math.prod(step.grid)
        for count in (tasks, *words):
            if not -LARGEST_INDEX <= count <= LARGEST_INDEX:
                raise DeviceError(
                    f"a step counts to {at_hand(count):,}; a GPU counts to {LARGEST_INDEX:,}"
                )
        groups = tasks if group_size else ceil_divide(tasks, GROUP_SIZE)
        return StepFields(groups, views, [one.writable for one in pointers], words)

    def call(self, step: Step, aligned: Sequence[bool] = ()) -> Call:
        packed = struct.pack(f"{len(self.words)}i", *self.words)
        flags = tuple(aligned or map(is_aligned, self.views))
        return Call(step, self.groups, self.views, flags, self.writes, packed)


def argument_table(arguments: Sequence[bytes]) -> Array:
    """A row for each call, each of which a device can bind."""
    pitch = round_up(max(map(len, arguments), default=1), GRAIN)
    content = bytearray().join(one.ljust(pitch, b"\0") for one in arguments or [b""])
    return np.frombuffer(content, np.uint8).reshape(-1, pitch)


def is_aligned(view: View) -> bool:
    """Whether every row starts on a vector. Kernels cut rows into vectors from their start."""
    rows = zip(view.shape[:-1], view.strides, strict=False)
    steps = [stride for extent, stride in rows if is_open([extent]) or extent > 1]
    return all(is_multiple(nbytes, VECTOR_BYTES) for nbytes in (view.offset, *steps))
