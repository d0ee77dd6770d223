"""The arenas of a model on one device. Each run in flight has its own."""

from __future__ import annotations

from typing import NamedTuple

from abut.backends.idle import IdleBlocks
from abut.backends.interface import Backend, Memory

# Larger arenas are freed once they lie idle. A GPU keeps more, since a new arena must be bound to
# the kernels again.
_KEPT_ON_CPU, _KEPT_ON_GPU = 64 << 20, 512 << 20
_MOST_EXCESS = 4  # a large arena is reused only if it is at most this many times what a run needs
_MOST_IDLE = 1024


class Arena(NamedTuple):
    nbytes: int
    memory: Memory


class Arenas:
    """A pool of arenas. It takes no locks, since each change is one operation on a list."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.small = backend, list[Arena]()
        self._most_kept = _KEPT_ON_CPU if backend.target.is_cpu else _KEPT_ON_GPU
        # Any large arena may serve any run, so all are kept under one size, which is 1.
        self._large: IdleBlocks[Arena] = IdleBlocks(_MOST_IDLE)

    def __del__(self) -> None:
        self._large.clear()

    def take(self, nbytes: int) -> Arena:
        try:
            arena = self.small.pop() if nbytes <= self._most_kept else self._large.take(1)
        except IndexError:
            arena = None
        if arena and nbytes <= arena.nbytes <= max(_MOST_EXCESS * nbytes, self._most_kept):
            return arena
        del arena  # freed before its successor is made
        return Arena(nbytes, self._backend.allocate(nbytes))

    def give(self, arena: Arena) -> None:
        if arena.nbytes <= self._most_kept:
            self.small.append(arena)
        else:
            self._large.give(1, arena)
