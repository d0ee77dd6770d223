"""What the layers above ask of a device."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from abut.ir.control import Block
from abut.ir.spec import Array
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import Buffer

Memory: TypeAlias = Any  # a device's own handle; a NumPy array on the CPU, a `Span` on a GPU


class Place(NamedTuple):
    """Where a buffer lies: `offset` bytes into one of the memories that a run is given."""

    slot: int
    offset: int = 0


class Timing(NamedTuple):
    """Of one step, over all the times that a run came to it."""

    seconds: float
    runs: int = 1


class Program(Protocol):
    """Compiled steps. It holds no state of a run, so threads may share it."""

    def run(self, memories: Sequence[Memory]) -> None: ...

    def time(self, memories: Sequence[Memory]) -> list[Timing]:
        """Runs the program, and times each step."""
        ...


class MemoryMap(NamedTuple):
    """Where the buffers of a network's steps lie."""

    offsets: Mapping[Buffer, int]  # in the arena
    arena_bytes: int
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    resident: Collection[Buffer] = ()  # inputs that lie on the device, and may be written to


class Executable(Protocol):
    """A network's steps, which are compiled at their first run.

    `arrays` has the dense memory of each input and then each output: a host array, or a `Memory` of
    the device. `stream` is a CUDA stream to work on, instead of the device's own queue.
    """

    arena_bytes: int

    def run(self, arena: Memory, arrays: Sequence[Any], stream: int | None) -> None: ...

    def time(self, arena: Memory, arrays: Sequence[Any], stream: int | None) -> list[Timing]: ...

    def open_sizes(self) -> list[int]:
        """What `bound` needs to know, if the steps have open sizes. This compiles them."""
        ...

    def bound(self, values: Array) -> Executable | None:
        """The executable for such values of `open_sizes`, unless they pass one of its limits."""
        ...


class Backend(Protocol):
    name: str

    @property
    def target(self) -> Target: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def prepare(self, steps: Sequence[Step], places: Mapping[Buffer, Place]) -> Program:
        """Compiles `steps`. Every buffer that they use has a place or holds a constant."""
        ...

    def link(self, steps: Block[Step], layout: MemoryMap) -> Executable:
        """There is control flow among the steps only if the target has that feature."""
        ...
