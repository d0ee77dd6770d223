"""What all the networks of a model share on its devices: packed weights and idle arenas."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from abut.backends import registry
from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Backend, Memory
from abut.ir.view import View


class Arena(NamedTuple):
    nbytes: int
    memory: Memory


@dataclass(eq=False)
class Device:
    """It takes no locks: each change is one operation on a list or a dictionary."""

    backend: Backend
    is_listed: bool = True  # or else it is the CPU, for the types that the listed ones lack
    packed: dict[Hashable, View] = field(default_factory=dict)
    idle_arenas: list[Arena] = field(default_factory=list)

    def take_arena(self, nbytes: int) -> Arena:
        try:
            if (arena := self.idle_arenas.pop()).nbytes >= nbytes:
                return arena
            del arena  # freed before its successor is made
        except IndexError:
            pass
        return Arena(nbytes, self.backend.allocate(nbytes))


def open_devices(wanted: str | Sequence[str], threads: int | None) -> list[Device]:
    """In order of preference."""
    names = [one.name for one in registry.choose(wanted)]
    found = [Device(CpuBackend(threads) if x == "cpu" else registry.open_gpu(x)) for x in names]
    return found if "cpu" in names else [*found, Device(CpuBackend(threads), is_listed=False)]
