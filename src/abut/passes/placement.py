"""Deletes the moves of joins, by giving each input an address inside the join's result.

Nothing is written to a buffer once anything has read it, so moving one can never change a result.
It only has to be possible: every view of the buffer must have strides in its new home. A loop does
write its buffers again, so a buffer moves only into a join in the body that makes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from abut.ir.control import Block, Repeat, blocks, walk
from abut.ir.derived import Derived
from abut.ir.move import Move
from abut.ir.operations import (
    Attend,
    BlockProduct,
    Convolution,
    Copy,
    Operation,
    Pool,
    RegionPool,
    Resample,
    Sample,
)
from abut.ir.sizes import all_always, always, holds, mean, whole_multiples
from abut.ir.view import Buffer, View, merge_axes


class Obstacle(NamedTuple):
    """Why a move stays."""

    label: str
    reason: str


def place(
    program: Block[Operation], given: Collection[Buffer], is_chosen: Callable[[Copy], bool]
) -> list[Obstacle]:
    """Rewrites the operations. `given` holds the caller's inputs, which stay where they are."""
    everything = list(walk(program))
    joins = [work for work in everything if isinstance(work, Copy) and work.placeable]
    chosen = dict.fromkeys(filter(is_chosen, joins))
    for block in blocks(program):
        _shorten([work for work in block if isinstance(work, Copy) and work in chosen])
    placer = _Placer(blocks(program), given)
    # Outer joins go first, so that each window is final when a buffer is moved into it.
    obstacles = [obstacle for join in reversed(chosen) for obstacle in placer.place_inputs(join)]
    for work in everything:
        work.relocate(placer.final)
    skipped = (join for join in joins if join not in chosen)
    return obstacles + [Obstacle(join.label, "elide leaves it out") for join in skipped]


def _shorten(joins: Sequence[Copy]) -> None:
    """Makes one input of several that already lie side by side."""
    earlier: dict[tuple[int, View], tuple[list[View], View]] = {}  # by axis and first input
    for join in joins:
        if join.axis is None:
            continue
        sources, shorter, position = join.sources(), list[Move](), 0
        while position < len(sources):
            move = join.moves[position]
            # A join that lists all of an earlier join's inputs again takes that join instead.
            parts, whole = earlier.get((join.axis, move.source), ([], move.source))
            if parts and sources[position : position + len(parts)] == parts:
                move = Move(whole, move.target._replace(shape=whole.shape))
                position += len(parts)
            else:
                position += 1
            if shorter and (merged := _merged(shorter[-1], move, join.axis)) is not None:
                shorter[-1] = merged
            else:
                shorter.append(move)
        if len(sources) > 1:
            earlier[join.axis, sources[0]] = (sources, join.target)
        join.moves = shorter


def _merged(first: Move, second: Move, axis: int) -> Move | None:
    """One move for two whose sources are neighbours, as the parts of a split are."""
    one, other = first.source, second.source
    is_alike = one.buffer is other.buffer and all_always(one.strides, other.strides)
    length = one.shape[axis] * one.strides[axis]
    if not (is_alike and length and always(other.offset, one.offset + length)):
        return None
    shape = (*one.shape[:axis], one.shape[axis] + other.shape[axis], *one.shape[axis + 1 :])
    return Move(one._replace(shape=shape), first.target._replace(shape=shape))


class _Placer:
    def __init__(self, blocks: Sequence[Block[Operation]], given: Collection[Buffer]) -> None:
        self.given = given
        self.placed: set[Buffer] = set()
        self.moved: dict[View, View] = {}
        self.views: dict[Buffer, set[View]] = defaultdict(set)
        self.writers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.block_of: dict[object, int] = {}
        self.homes: dict[Buffer, set[int]] = defaultdict(set)  # the blocks that write it
        self.stepped: set[Buffer] = set()  # through which a loop's cursor steps
        for number, block in enumerate(blocks):
            for work in block:
                self.block_of[work] = number
                for view in work.views():
                    self.views[view.buffer].add(view)
                if isinstance(work, Operation):
                    self.writers[work.target.buffer].append(work)
                    self.homes[work.target.buffer].add(number)
                for whole in work.cursors.values() if isinstance(work, Repeat) else ():
                    self.stepped.add(whole.buffer)
                    self.homes[whole.buffer].add(number)

    def final(self, view: View) -> View:
        return self.moved[view] if view.buffer in self.placed else view

    def place_inputs(self, join: Copy) -> list[Obstacle]:
        reasons = [(move, self.try_placing(move, self.block_of[join])) for move in join.moves]
        join.moves = [move for move, reason in reasons if reason]
        return [Obstacle(join.label, reason) for move, reason in reasons if reason]

    def try_placing(self, move: Move, block: int) -> str:
        """Places the move's source, or says why not."""
        source, window, buffer = move.source, self.final(move.target), move.source.buffer
        if buffer.constant is not None or isinstance(buffer, Derived):
            return "an input is a constant"
        if buffer in self.given:
            return "an input is the caller's own array"
        if self.homes[buffer] != {block}:
            return "an input is made outside the join's loop or branch, or is carried"
        if buffer in self.placed:
            is_here = self.moved[source].buffer is window.buffer
            return "an input is repeated" if is_here else "an input already lies in another tensor"
        order = source.order()
        ordered = source.transpose(order)
        runs = merge_axes(ordered.shape, [ordered.strides, window.transpose(order).strides])
        if not _is_whole(source, runs):
            return "an input is a part or a broadcast of another tensor"
        views = self.views[buffer]
        moved: dict[View, View | None] = dict.fromkeys(views)
        if all(always(old, new) for _, (old, new) in runs):
            shift = window.offset - source.offset
            moved = {x: x._replace(buffer=window.buffer, offset=x.offset + shift) for x in views}
        elif buffer not in self.stepped and len({view.dtype.itemsize for view in views}) == 1:
            moved = {view: _translated(view, runs, window) for view in views}
        usable = {view: new for view, new in moved.items() if new is not None}
        if len(usable) < len(moved):
            return "an input is also read in a shape that needs it dense"
        if not all(_can_write(work, usable[work.target]) for work in self.writers[buffer]):
            return "an input is made in another memory order"
        self.placed.add(buffer)
        self.moved.update(usable)
        return ""


_Runs = list[tuple[int, tuple[int, ...]]]  # per run of axes: extent, then the old and new stride


def _is_whole(view: View, runs: _Runs) -> bool:
    size = view.dtype.itemsize
    for extent, (stride, _) in reversed(runs):
        if not always(stride, size):
            return False
        size *= extent
    return always(size, view.buffer.nbytes)


def _translated(view: View, runs: _Runs, window: View) -> View | None:
    """The view in the buffer's new home, or None if one of its axes crosses a seam between runs."""
    if 0 in view.shape:
        return view._replace(buffer=window.buffer, offset=window.offset)
    # Offsets and strides are numbers with a digit for each run. No digit may carry.
    starts, steps = _digits(view.offset, runs), [_digits(stride, runs) for stride in view.strides]
    for (extent, _), start, *column in zip(runs, starts, *steps, strict=True):
        reaches = [step * (n - 1) for step, n in zip(column, view.shape, strict=True)]
        low = start + sum(reach for reach, step in zip(reaches, column, strict=True) if step < 0)
        high = start + sum(reaches) + start - low
        if not (holds(low, 0) and holds(extent - 1, high)):
            return None

    def moved(digits: Sequence[int]) -> int:
        return sum(digit * new for digit, (_, (_, new)) in zip(digits, runs, strict=True))

    offset, strides = window.offset + moved(starts), tuple(map(moved, steps))
    return View(window.buffer, offset, view.shape, strides, view.dtype)


def _digits(nbytes: int, runs: _Runs) -> list[int]:
    """They have the number's sign."""
    rest, digits = abs(nbytes), []
    for _, (old, _) in runs:
        digits.append(whole_multiples(rest, old))
        rest -= digits[-1] * old
    return digits if nbytes >= 0 else [-digit for digit in digits]


def _can_write(work: Operation, target: View) -> bool:
    """Kernels store whole vectors, so the axis that their lanes follow must stay dense."""
    if isinstance(work, BlockProduct):
        return target.is_contiguous_along(4)
    if isinstance(work, Convolution):
        return target.is_contiguous_along(4 if mean(target.shape[4]) > 1 else 3)
    if isinstance(work, Attend):
        return target.is_contiguous_along(4)
    if isinstance(work, Pool | RegionPool | Resample | Sample):
        return target.is_contiguous_along(3)
    axes = [axis for axis in work.target.order() if mean(target.shape[axis]) > 1]
    return not axes or target.is_contiguous_along(axes[-1])
