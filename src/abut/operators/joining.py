"""Operators that put pieces together. Placement deletes their moves where it can."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.joining import concatenation, normalize_axis
from abut.ir.move import Move
from abut.ir.operations import Copy
from abut.ir.sizes import at_hand
from abut.ir.spec import Array, Shape
from abut.ir.view import Interval, View
from abut.operators.checks import distinct_axes, expect_choice, expect_shape, integers, single
from abut.operators.limits import check_pieces, check_shape
from abut.operators.registry import rule
from abut.operators.scope import NeedsRoom, Scope, scalar


@rule("Concat", moves=True)
def concat(scope: Scope, *parts: View, axis: int) -> View:
    if len({len(part.shape) for part in parts}) > 1:
        # PyTorch lets an empty vector stand beside any shape, and so does ONNX Runtime.
        parts = tuple(part for part in parts if part.shape != (0,))
    return joined(scope, parts, axis)


@rule("Stack", moves=True)
def stack(scope: Scope, *parts: View, axis: int) -> View:
    axis = normalize_axis(axis, len(parts[0].shape) + 1)
    if odd := [part.shape for part in parts if part.shape != parts[0].shape]:
        raise ShapeError(f"the parts have shapes {parts[0].shape} and {odd[0]}; expected one shape")
    return joined(scope, [part.with_unit_axes([axis]) for part in parts], axis)


def joined(scope: Scope, parts: Sequence[View], axis: int) -> View:
    concatenation([list(map(at_hand, part.shape)) for part in parts], axis)  # for its errors
    if len(parts) == 1:
        return parts[0]
    axis, first = axis % len(parts[0].shape), parts[0].shape
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    shape = (*first[:axis], starts[-1], *first[axis + 1 :])
    grown = _in_spare_room(scope, parts[0], axis, shape)
    target, moves = grown or scope.new(shape, scope.order_of(parts, shape), parts[0].dtype), []
    for part, start in zip(parts, starts, strict=False):
        window = target.cut(axis, Interval(start, part.shape[axis]))
        expect_shape("a part", part, window.shape)
        moves.append(Move(part, window))
    if grown is None:
        return scope.fill(target, moves, placeable=True, axis=axis)
    moves = [move for move in moves[1:] if 0 not in move.target.shape]
    scope.record(Copy(target=target, moves=moves, placeable=True, axis=axis))
    return target


def _in_spare_room(scope: Scope, first: View, axis: int, shape: Shape) -> View | None:
    """The place for a join that leaves its first part where it lies. Only one join gets it."""
    if (room := scope.rooms.get(first)) is None or room.axis != axis:
        return None
    check_shape(shape, first.dtype.itemsize)
    if shape[axis] > room.storage.shape[axis]:
        raise NeedsRoom(at_hand(shape[axis] - room.length))
    scope.rooms[grown := first._replace(shape=shape)] = scope.rooms.pop(first)
    return grown


def padded(scope: Scope, x: View, before: Sequence[int], after: Sequence[int], fill: View) -> View:
    if not any(before) and not any(after):
        return x
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    target = scope.new(shape, x.order(), x.dtype)
    inner, gaps = target, list[View]()
    for axis, (start, extent, end) in enumerate(zip(before, x.shape, after, strict=True)):
        gaps += (
            inner.cut(axis, side) for side in (Interval(0, start), Interval(start + extent, end))
        )
        inner = inner.cut(axis, Interval(start, extent))
    moves = [Move(x, inner), *(Move(fill.broadcast(gap.shape), gap) for gap in gaps)]
    return scope.fill(target, moves, placeable=True)


@rule("Pad", known=(1, 3), moves=True)
def pad(
    scope: Scope,
    x: View,
    pads: View,
    value: View | None = None,
    axes: View | None = None,
    *,
    mode: str = "constant",
) -> View:
    expect_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    rank, amounts = len(x.shape), integers(pads)
    chosen = distinct_axes(range(rank) if axes is None else integers(axes), rank)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"pads is {amounts}; expected two numbers for each of {len(chosen)} axes")
    before, after = [0] * rank, [0] * rank
    for axis, start, end in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        first, stop = max(-start, 0), x.shape[axis] - max(-end, 0)
        if (extent := start + x.shape[axis] + end) < 0:
            raise ShapeError(f"pads is {amounts}, which crops more than all of {x.shape}")
        x, before[axis] = x.cut(axis, Interval.of(first, stop)), min(max(start, 0), extent)
        after[axis] = extent - before[axis] - x.shape[axis]
    if mode == "constant":
        is_zero = value is None or value.size == 0
        fill = scalar(0, x.dtype) if value is None or is_zero else single("the value", value)
        return padded(scope, x, before, after, fill)
    for axis, widths in enumerate(zip(before, after, strict=True)):
        if any(widths):
            if x.shape[axis] == 0:
                raise ShapeError(f"axis {axis} is empty; expected values for mode {mode!r} to copy")
            check_pieces(sum(widths))
            x = taken(scope, x, axis, _padding_runs(x.shape[axis], *widths, mode))
    return x


def _padding_runs(extent: int, before: int, after: int, mode: str) -> Iterable[range | Interval]:
    whole = Interval(0, extent)
    if mode == "edge":
        return [Interval(0, before, 0), whole, Interval(extent - 1, after, 0)]
    if before >= extent or after >= extent:
        return _runs(np.pad(np.arange(int(extent)), (int(before), int(after)), mode))  # type: ignore[call-overload]
    if mode == "wrap":
        return [Interval(extent - before, before), whole, Interval(0, after)]
    return [Interval(before, before, -1), whole, Interval(extent - 2, after, -1)]


def taken(scope: Scope, x: View, axis: int, runs: Iterable[range | Interval]) -> View:
    """One run makes a view; several make a join."""
    return joined(scope, [x.cut(axis, run) for run in runs] or [x.cut(axis, range(0))], axis)


def few_runs(indices: Array, most: int) -> list[range] | None:
    runs = list(itertools.islice(_runs(indices.ravel()), most + 1))
    return runs if len(runs) <= most else None


def _runs(indices: Array) -> Iterator[range]:
    """The indices as runs that are evenly spaced. A repeated one starts a new run."""
    steps = indices[1:] - indices[:-1]
    turns = np.flatnonzero(steps[1:] != steps[:-1]) + 1  # where one spacing ends
    start = 0
    while start < len(indices):
        first, step = int(indices[start]), int(steps[start]) if start < len(steps) else 0
        if step == 0:
            run = range(first, first + 1)
        else:
            turn = turns.searchsorted(start, "right")
            last = int(turns[turn]) if turn < len(turns) else len(steps)
            run = range(first, first + step * (last - start + 1), step)
        yield run
        start += len(run)
