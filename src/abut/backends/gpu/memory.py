"""Device memory: a driver's blocks, spans of them, and the pool that device arrays come from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from abut.backends.gpu.process import Holder
from abut.ir.spec import round_up, size_class

GRAIN = 256  # the size of every block, and the start of every array, is a multiple
KEPT_STAGING_BYTES = 64 << 20
_FIRST_SLAB_BYTES, _LARGEST_SLAB_BYTES = 16 << 20, 256 << 20
_MOST_IN_SLAB = 4 << 20


class Block(Holder):
    """One allocation of a driver's. `release` is called with the handle when the block has gone."""

    def __init__(self, handle: Any, nbytes: int, release: Callable[[Any], object] | None = None):
        self.handle, self.nbytes, self._release = handle, nbytes, release

    def __del__(self) -> None:
        if self._release is not None:
            self._release(self.handle)


ADDRESS_SPACE = Block(0, 1 << 63)  # where a handle is an address, this block holds all others


class Span(NamedTuple):
    block: Block
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> Span:
        return Span(self.block, self.offset + offset, nbytes)


ALL_MEMORY = Span(ADDRESS_SPACE, 0, 0)


class Lease:
    """An array's memory. Each view of the array keeps it alive, and its end frees the span."""

    __slots__ = ("_pool", "span")

    def __init__(self, pool: DevicePool, span: Span) -> None:
        self._pool, self.span = pool, span

    def __del__(self) -> None:
        self._pool.give(self.span)


class DevicePool:
    """Small arrays share slabs, so that one binding reaches many. Freed spans are kept for reuse.

    A span may be reused while work on it is still queued, since the queue keeps its order. Spans
    return in any thread at any time, so each change is one operation on a list or a dictionary.
    """

    def __init__(self, allocate: Callable[[int], Span], largest: int, idle_limit: int) -> None:
        self._allocate, self._largest, self._idle_limit = allocate, largest, idle_limit
        self._idle: dict[int, list[Span]] = {}
        self._idle_bytes = 0
        self._spare: list[Span] = []  # what is left of the newest slab
        self._slab_bytes = _FIRST_SLAB_BYTES

    def lease(self, nbytes: int) -> Lease:
        capacity = max(min(round_up(size_class(nbytes or 1), GRAIN), self._largest), nbytes)
        try:
            span = self._idle[capacity].pop()
            self._idle_bytes -= capacity
        except LookupError:
            span = self._carve(capacity)
        return Lease(self, span)

    def give(self, span: Span) -> None:
        if span.nbytes > self._idle_limit:
            return
        if self._idle_bytes + span.nbytes > self._idle_limit:
            self.release()
        self._idle.setdefault(span.nbytes, []).append(span)
        self._idle_bytes += span.nbytes

    def release(self) -> None:
        self._idle, self._idle_bytes, self._spare = {}, 0, []
        self._slab_bytes = _FIRST_SLAB_BYTES

    def _carve(self, capacity: int) -> Span:
        if capacity > _MOST_IN_SLAB:
            return self._allocate(capacity)
        try:
            rest = self._spare.pop()
        except IndexError:
            rest = None
        if rest is None or rest.nbytes < capacity:
            rest = self._allocate(self._slab_bytes)
            if 2 * self._slab_bytes <= min(_LARGEST_SLAB_BYTES, self._idle_limit):
                self._slab_bytes *= 2
        self._spare = [rest.part(capacity, rest.nbytes - capacity)]
        return rest.part(0, capacity)


def in_batches(sizes: Sequence[int], limit: int) -> list[slice]:
    """Runs of neighbours that together stay within `limit`, unless one alone exceeds it."""
    starts, total = [], limit + 1
    for index, size in enumerate(sizes):
        total += round_up(size, GRAIN)
        if total > limit:
            starts.append(index)
            total = round_up(size, GRAIN)
    return list(map(slice, starts, [*starts[1:], len(sizes)]))


def laid_out(allocate: Callable[[int], Span], sizes: Sequence[int]) -> list[Span]:
    """Spans of those sizes, in one allocation."""
    starts, total = [], 0
    for size in sizes:
        starts.append(total)
        total += round_up(size, GRAIN)
    return list(map(allocate(total).part, starts, sizes))
