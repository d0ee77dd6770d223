"""Device memory: a driver's blocks, spans of them, and the pool that device arrays come from."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from abut.backends.gpu.process import Holder
from abut.backends.idle import IdleBlocks
from abut.ir.spec import round_up, size_class

GRAIN = 256  # the size of every block, and the start of every array, is a multiple
VECTOR_BYTES = 16  # the most that one thread reads or writes at once
KEPT_STAGING_BYTES = 64 << 20
_FIRST_SLAB_BYTES, _LARGEST_SLAB_BYTES = 16 << 20, 256 << 20
_MOST_IN_SLAB = 4 << 20


class DeviceBlock(Holder):
    """One allocation of a driver's. `release` is called with the handle when the block has gone."""

    def __init__(self, handle: Any, nbytes: int, release: Callable[[Any], object] | None = None):
        self.handle, self.nbytes, self._release = handle, nbytes, release

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At the interpreter's end a driver's module may be gone, and the system frees everything.
        if self._release is not None and not is_finalizing():
            self._release(self.handle)


ADDRESS_SPACE = DeviceBlock(0, 1 << 63)  # where a handle is an address, this block holds all others


class Span(NamedTuple):
    block: DeviceBlock
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> Span:
        return Span(self.block, self.offset + offset, nbytes)


ALL_MEMORY = Span(ADDRESS_SPACE, 0, 0)


class Lease:
    """An array's memory. Each view of the array keeps it alive, and its end frees the span."""

    __slots__ = ("_lender", "span")

    def __init__(self, lender: _Slab | DevicePool, span: Span) -> None:
        self._lender, self.span = lender, span

    def __del__(self) -> None:
        self._lender.give(self.span.nbytes, self.span)


class _Slab:
    """A block that small arrays share. Only their leases keep it alive.

    A driver cannot take part of a block back, so freed spans serve again until the slab ends.
    """

    def __init__(self, whole: Lease) -> None:
        self._whole, self._rest = whole, [whole.span]
        self._idle: defaultdict[int, list[Span]] = defaultdict(list)

    def take(self, capacity: int) -> Span | None:
        try:
            return self._idle[capacity].pop()
        except IndexError:
            return None

    def carve(self, capacity: int) -> Span | None:
        try:
            rest = self._rest.pop()
        except IndexError:  # another thread is carving
            return None
        fits = capacity <= rest.nbytes
        self._rest.append(rest.part(capacity, rest.nbytes - capacity) if fits else rest)
        return rest.part(0, capacity) if fits else None

    def give(self, capacity: int, span: Span) -> None:
        self._idle[capacity].append(span)


class DevicePool:
    """Small arrays share slabs, so that one binding reaches many. Freed blocks are kept a while.

    A span may be reused while work on it is still queued, since the queue keeps its order. Spans
    return in any thread at any time, so each change is one operation on a list or a dictionary.
    """

    def __init__(self, allocate: Callable[[int], Span], largest: int, idle_limit: int) -> None:
        self._allocate, self._largest = allocate, largest
        self._largest_slab = max(min(_LARGEST_SLAB_BYTES, idle_limit), _FIRST_SLAB_BYTES)
        self._idle: IdleBlocks[Span] = IdleBlocks(idle_limit)
        self._slabs: list[weakref.ref[_Slab]] = []
        # If only a lease held a block, the cycle collector could free it as it is given back.
        self._lent: set[DeviceBlock] = set()

    def lease(self, nbytes: int) -> Lease:
        capacity = max(min(round_up(size_class(nbytes or 1), GRAIN), self._largest), nbytes)
        if capacity > _MOST_IN_SLAB:
            return self._lease_block(capacity)
        for find in (_Slab.take, _Slab.carve):
            for reference in self._slabs:
                if (slab := reference()) and (span := find(slab, capacity)):
                    return Lease(slab, span)
        living = [reference for reference in self._slabs if reference()]
        slab = _Slab(self._lease_block(min(_FIRST_SLAB_BYTES << len(living), self._largest_slab)))
        self._slabs = [*living, weakref.ref(slab)]
        return self.lease(nbytes)

    def give(self, capacity: int, span: Span) -> None:
        self._lent.discard(span.block)
        self._idle.give(capacity, span)

    def _lease_block(self, capacity: int) -> Lease:
        span = self._idle.take(capacity) or self._allocate(capacity)
        self._lent.add(span.block)
        return Lease(self, span)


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
