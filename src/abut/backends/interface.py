"""What the layers above ask of a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import Buffer

Memory: TypeAlias = Any  # a device's own handle; a NumPy array on the CPU, a `Span` on a GPU


class Place(NamedTuple):
    """Where a buffer lies: `offset` bytes into one of the memories that a run is given."""

    slot: int
    offset: int = 0


class Program(Protocol):
    """Compiled steps. It holds no state of a run, so threads may share it."""

    def run(self, memories: Sequence[Memory]) -> None: ...

    def time(self, memories: Sequence[Memory]) -> list[float]:
        """Runs the program and gives the seconds that each step took."""
        ...


class Backend(Protocol):
    name: str

    @property
    def target(self) -> Target: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def prepare(self, steps: Sequence[Step], places: Mapping[Buffer, Place]) -> Program:
        """Compiles `steps`. Every buffer that they use has a place or holds a constant."""
        ...
