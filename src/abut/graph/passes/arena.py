"""Gives buffers addresses in one arena, so that those alive at once never overlap."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from abut.core.spec import round_up
from abut.core.step import Step
from abut.core.view import ALIGNMENT, Buffer, View

_STEPS_PER_BUCKET = 16  # a block is compared only with those near it in time


class Block(NamedTuple):
    """A buffer's place in the arena, from its first step to its last."""

    offset: int
    nbytes: int
    first: int
    last: int


def plan_arena(steps: Sequence[Step], outside: Collection[Buffer]) -> dict[Buffer, Block]:
    """The largest buffers go first, each into the tightest gap that holds it."""
    lives: dict[Buffer, list[int]] = {}
    for time, step in enumerate(steps):
        for argument in step.arguments.values():
            if isinstance(argument, View) and argument.buffer.constant is None:
                lives.setdefault(argument.buffer, [time, time])[1] = time
    blocks: dict[Buffer, Block] = {}
    buckets: dict[int, list[Block]] = defaultdict(list)
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        if buffer in outside:
            continue
        (first, last), nbytes = lives[buffer], round_up(buffer.nbytes, ALIGNMENT)
        spanned = [
            buckets[n] for n in range(first // _STEPS_PER_BUCKET, last // _STEPS_PER_BUCKET + 1)
        ]
        rivals = {
            block
            for bucket in spanned
            for block in bucket
            if block.first <= last and first <= block.last
        }
        gaps, end = [], 0
        for block in sorted(rivals):
            if block.offset - end >= nbytes:
                gaps.append((block.offset - end, end))
            end = max(end, block.offset + block.nbytes)
        blocks[buffer] = Block(min(gaps)[1] if gaps else end, nbytes, first, last)
        for bucket in spanned:
            bucket.append(blocks[buffer])
    return blocks


def arena_bytes(blocks: Collection[Block]) -> int:
    return max((block.offset + block.nbytes for block in blocks), default=0)


def live_bytes(blocks: Collection[Block]) -> int:
    """The most bytes alive at one step, which no arena can do with less than."""
    changes = [(b.first, b.nbytes) for b in blocks] + [(b.last + 1, -b.nbytes) for b in blocks]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
