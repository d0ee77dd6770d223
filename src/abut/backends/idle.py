"""Which freed blocks a pool keeps for later results, and for how long.

A block returns in a finaliser: in any thread, and in the middle of any function here. So there are
no locks, and each change is one operation on a container. A race can only drop a block early.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
import weakref
from collections import defaultdict, deque
from typing import Any, Generic, TypeVar

Block = TypeVar("Block")

SWEEP_SECONDS = 1.0  # a block goes at the second sweep that finds it idle
TRIAL_BYTES = 32 << 20  # may wait beside fresh blocks, in sizes that have not been missed yet
_REMEMBERED_SIZES = 8  # two doublings; a result that keeps growing passes through more


class IdleBlocks(Generic[Block]):
    """Blocks by capacity, each of which frees its memory when it is dropped.

    When no block fits a request, those of other sizes are dropped, since the program has probably
    moved on from them. A size that is soon missed after that is spared for as long as it is in use.
    """

    _is_finalizing = staticmethod(sys.is_finalizing)  # by then, globals may be gone

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.reset()
        _all.add(weakref.ref(self, _all.discard))

    def reset(self) -> None:
        """With no blocks and no sweeping thread, as a forked child has to."""
        self._is_swept, self._unchecked_bytes = False, 0
        self.clear()

    def clear(self) -> None:
        self._dropped: deque[int] = deque(maxlen=_REMEMBERED_SIZES)
        self._spared: set[int] = set()
        self._recent: defaultdict[int, list[Block]] = defaultdict(list)  # since the last sweep
        self._stale: defaultdict[int, list[Block]] = defaultdict(list)
        self.nbytes = self.latest = 0  # the capacity of the block that came back last

    def set_limit(self, limit: int) -> None:
        if limit != self._limit:
            self._limit = limit
            self._enforce_limit()

    def take(self, capacity: int) -> Block | None:
        """None tells the caller to get fresh memory, for which room has then been made."""
        try:
            block = (self._recent.get(capacity) or self._stale.get(capacity) or []).pop()
        except IndexError:
            self._make_room(capacity)
            return None
        self.nbytes -= capacity
        self.latest = 0
        return block

    def has(self, capacity: int) -> bool:
        return bool(self._recent.get(capacity) or self._stale.get(capacity))

    def give(self, capacity: int, block: Block) -> None:
        self._recent[capacity].append(block)
        self.nbytes += capacity
        self.latest = capacity
        if self.nbytes > self._unchecked_bytes:
            self._enforce_limit()

    def _make_room(self, capacity: int) -> None:
        if capacity in self._dropped:
            self._spared.add(capacity)
        if self.nbytes <= TRIAL_BYTES:
            return
        on_trial = [
            (size, blocks) for size, blocks in self._free_lists() if size not in self._spared
        ]
        if _bytes_of(on_trial) > TRIAL_BYTES:
            for size, blocks in on_trial:
                blocks.clear()
                self._dropped.append(size)
            self.nbytes = _bytes_of(self._free_lists())

    def _enforce_limit(self) -> None:
        """Keeps to the limit, and sees to it that whatever is left will be swept."""
        if self._is_finalizing():
            return
        free_lists = self._free_lists()
        self.nbytes = _bytes_of(free_lists)
        for size, blocks in reversed(free_lists):
            while blocks and self.nbytes > self._limit:
                del blocks[:1]
                self.nbytes -= size
        if self.nbytes > 0 and not self._is_swept:
            self._is_swept = True
            try:
                # `threading` would take locks and wait, which a finaliser must not.
                _thread.start_new_thread(self._sweep, ())
            except RuntimeError:
                self.reset()
        self._unchecked_bytes = self._limit if self._is_swept else 0

    def _sweep(self) -> None:
        """Runs for as long as blocks keep returning."""
        while self._recent or self._stale:
            time.sleep(SWEEP_SECONDS)
            self._stale, self._recent = self._recent, defaultdict(list)
            self._spared = self._spared.intersection(list(self._stale))
            self.nbytes = _bytes_of(self._free_lists())
        self.reset()

    def _free_lists(self) -> list[tuple[int, list[Block]]]:
        """Each capacity that has blocks, and those. The smallest comes first."""
        free_lists = [*self._recent.copy().items(), *self._stale.copy().items()]
        return sorted((entry for entry in free_lists if entry[1]), key=lambda entry: entry[0])


def _bytes_of(free_lists: list[tuple[int, list[Block]]]) -> int:
    return sum(size * len(blocks) for size, blocks in free_lists)


def release_all() -> None:
    """Drops the idle blocks of every pool."""
    for pool in _living():
        pool.clear()


def _living() -> list[IdleBlocks[Any]]:
    return [pool for reference in _all.copy() if (pool := reference())]


def _after_fork() -> None:
    """A child would have to copy every page of an inherited block before writing over it."""
    for pool in _living():
        pool.reset()


_all: set[weakref.ref[IdleBlocks[Any]]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
