"""Gives buffers addresses in one arena, so that those alive at once never overlap."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from abut.ir.spec import round_up
from abut.ir.step import Step
from abut.ir.view import ALIGNMENT, Buffer, View

_GOOD_ENOUGH = 1.05
_MOST_FITTED = 1000  # fitting takes quadratic time, so in a huge network the rest go without


class Block(NamedTuple):
    """A buffer's place in the arena, from its first step to its last."""

    offset: int
    nbytes: int
    first: int
    last: int


# Which blocks are placed first. The largest first is nearly always as good as can be.
_PRIORITIES: tuple[Callable[[Block], int], ...] = (
    lambda block: block.nbytes,
    lambda block: block.nbytes * (block.last - block.first + 1),
    lambda block: block.last - block.first,
)


def plan_arena(steps: Sequence[Step], outside: Collection[Buffer]) -> dict[Buffer, Block]:
    """The buffers in `outside` have memory of their own."""
    lives: dict[Buffer, list[int]] = {}
    for time, step in enumerate(steps):
        for argument in step.arguments.values():
            if isinstance(argument, View) and argument.buffer.constant is None:
                lives.setdefault(argument.buffer, [time, time])[1] = time
    wanted = {
        buffer: Block(0, round_up(buffer.nbytes, ALIGNMENT), *life)
        for buffer, life in lives.items()
        if buffer not in outside
    }
    least, attempts = live_bytes(wanted.values()), []
    for priority in _PRIORITIES:
        attempts.append(
            _arranged(dict(sorted(wanted.items(), key=lambda item: -priority(item[1]))))
        )
        if arena_bytes(attempts[-1].values()) <= least * _GOOD_ENOUGH:
            break
    return min(attempts, key=lambda blocks: arena_bytes(blocks.values()))


def _arranged(ranked: dict[Buffer, Block]) -> dict[Buffer, Block]:
    wanted = list(ranked.values())
    large = _fit(wanted[:_MOST_FITTED])
    return dict(
        zip(ranked, large + _recycle(wanted[_MOST_FITTED:], arena_bytes(large)), strict=True)
    )


def _fit(wanted: Sequence[Block]) -> list[Block]:
    """Puts each block in turn into the tightest gap that holds it."""
    blocks: list[Block] = []
    for _, nbytes, first, last in wanted:
        gaps, end = [], 0
        for rival in sorted(
            [block for block in blocks if block.first <= last and first <= block.last]
        ):
            if rival.offset - end >= nbytes:
                gaps.append((rival.offset - end, end))
            end = max(end, rival.offset + rival.nbytes)
        blocks.append(Block(min(gaps)[1] if gaps else end, nbytes, first, last))
    return blocks


def _recycle(wanted: Sequence[Block], end: int) -> list[Block]:
    """From `end` up, in order of time: each takes over a dead block of its size class, if any."""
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


def arena_bytes(blocks: Collection[Block]) -> int:
    return max((block.offset + block.nbytes for block in blocks), default=0)


def live_bytes(blocks: Collection[Block]) -> int:
    """The most bytes alive at one step, which no arena can do with less than."""
    changes = [(b.first, b.nbytes) for b in blocks] + [(b.last + 1, -b.nbytes) for b in blocks]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
