"""Gives buffers addresses in one arena, so that those alive at once never overlap."""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from abut.ir import control
from abut.ir.control import Repeat
from abut.ir.sizes import greatest, is_open, typical
from abut.ir.spec import round_up
from abut.ir.step import Step
from abut.ir.view import ALIGNMENT, Buffer, View

_GOOD_ENOUGH = 1.05
_MOST_FITTED = 1000  # blocks; fitting takes quadratic time, so `_recycle` places the rest


class Allocation(NamedTuple):
    """A buffer's place in the arena, from its first step to its last."""

    offset: int
    nbytes: int
    first: int
    last: int


# Which blocks are placed first. The largest first is nearly always as good as can be.
_PRIORITIES: tuple[Callable[[Allocation], int], ...] = (
    lambda block: block.nbytes,
    lambda block: block.nbytes * (block.last - block.first + 1),
    lambda block: block.last - block.first,
)


class _Lifetimes(dict[Buffer, list[int]]):
    """For each buffer, its first step and its last."""

    time = 0

    def note(self, view: View, first: int, last: int) -> None:
        life = self.setdefault(view.buffer, [first, last])
        life[:] = min(life[0], first), max(life[1], last)

    def follow(self, block: control.Block[Step]) -> set[Buffer]:
        """Notes the lifetimes in a block, and gives the buffers that it uses."""
        used: set[Buffer] = set()
        for item in block:
            first, views = (
                self.time,
                [view for view in item.views() if view.buffer.constant is None],
            )
            if isinstance(item, Step):
                self.time += 1
                inner = set[Buffer]()
            else:
                inner = {buffer for body in item.bodies for buffer in self.follow(body)}
            last = max(self.time - 1, first)
            for view in views:
                self.note(view, first, last)
            if isinstance(item, Repeat):
                for cursor in item.cursors:
                    inner.discard(cursor)
                    self.pop(cursor, None)
                # What was made before a loop is needed again in its next round.
                for buffer in inner:
                    if self[buffer][0] < first:
                        self[buffer][1] = last
            used.update(inner, (view.buffer for view in views))
        return used


def plan_arena(
    program: control.Block[Step], outside: Collection[Buffer]
) -> dict[Buffer, Allocation]:
    """The buffers in `outside` have memory of their own."""
    (lifetimes := _Lifetimes()).follow(program)
    wanted = {
        buffer: Allocation(0, round_up(typical(buffer.nbytes) or 1, ALIGNMENT), *life)
        for buffer, life in lifetimes.items()
        if buffer not in outside
    }
    least, attempts = live_bytes(wanted.values()), []
    for priority in _PRIORITIES:
        attempts.append(
            _arranged(dict(sorted(wanted.items(), key=lambda item: -priority(item[1]))))
        )
        if arena_bytes(attempts[-1].values()) <= least * _GOOD_ENOUGH:
            break
    best = min(attempts, key=lambda blocks: arena_bytes(blocks.values()))
    return _opened(best) if is_open(buffer.nbytes for buffer in best) else best


def _opened(blocks: dict[Buffer, Allocation]) -> dict[Buffer, Allocation]:
    """Makes the offsets valid for any sizes.

    Each block starts where the blocks end that lie under it at the typical sizes.
    """
    under: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in blocks}
    alive: list[Buffer] = []  # from the lowest up
    for buffer in sorted(blocks, key=lambda one: blocks[one].first):
        alive = [one for one in alive if blocks[one].last >= blocks[buffer].first]
        place = bisect.bisect(alive, blocks[buffer].offset, key=lambda one: blocks[one].offset)
        alive.insert(place, buffer)
        # Its two neighbours are enough, since they are in order with the rest already.
        under[buffer] += alive[place - 1 : place] if place else []
        for above in alive[place + 1 : place + 2]:
            under[above].append(buffer)
    found: dict[Buffer, Allocation] = {}
    for buffer in sorted(blocks, key=lambda one: blocks[one].offset):
        offset = arena_bytes([found[one] for one in under[buffer]])
        nbytes = round_up(buffer.nbytes, ALIGNMENT)
        found[buffer] = blocks[buffer]._replace(offset=offset, nbytes=nbytes)
    return found


def _arranged(ranked: dict[Buffer, Allocation]) -> dict[Buffer, Allocation]:
    wanted = list(ranked.values())
    large = _fit(wanted[:_MOST_FITTED])
    return dict(
        zip(ranked, large + _recycle(wanted[_MOST_FITTED:], arena_bytes(large)), strict=True)
    )


def _fit(wanted: Sequence[Allocation]) -> list[Allocation]:
    """Puts each block in turn into the tightest gap that holds it."""
    blocks: list[Allocation] = []
    for _, nbytes, first, last in wanted:
        gaps, end = [], 0
        for rival in sorted(
            [block for block in blocks if block.first <= last and first <= block.last]
        ):
            if rival.offset - end >= nbytes:
                gaps.append((rival.offset - end, end))
            end = max(end, rival.offset + rival.nbytes)
        blocks.append(Allocation(min(gaps)[1] if gaps else end, nbytes, first, last))
    return blocks


def _recycle(wanted: Sequence[Allocation], end: int) -> list[Allocation]:
    """Places blocks from `end` up, in order of time. Each reuses a dead one of its size class."""
    blocks, used = list(wanted), defaultdict[int, list[tuple[int, int]]](list)
    for number, block in sorted(enumerate(wanted), key=lambda pair: pair[1].first):
        size = 1 << (block.nbytes - 1).bit_length()
        if used[size] and used[size][0][0] < block.first:
            _, offset = heapq.heappop(used[size])
        else:
            offset, end = end, end + size
        heapq.heappush(used[size], (block.last, offset))
        blocks[number] = block._replace(offset=offset)
    return blocks


def arena_bytes(blocks: Collection[Allocation]) -> int:
    return functools.reduce(greatest, {x.offset + x.nbytes: None for x in blocks}, 0)


def live_bytes(blocks: Collection[Allocation]) -> int:
    """The most bytes alive at one step, which no arena can do with less than."""
    changes = [(b.first, b.nbytes) for b in blocks] + [(b.last + 1, -b.nbytes) for b in blocks]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
