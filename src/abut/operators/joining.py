"""Operators that put pieces together. Placement deletes their moves where it can."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.joining import assembly, concatenation, normalize_axis
from abut.ir.move import Move
from abut.ir.spec import Array, Quant
from abut.ir.view import View
from abut.operators.checks import distinct_axes, expect_choice, integers, single
from abut.operators.limits import check_pieces
from abut.operators.registry import rule
from abut.operators.scope import Scope, scalar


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


def joined(
    scope: Scope,
    parts: Sequence[View],
    axis: int,
    quants: Sequence[tuple[Quant, Quant] | tuple[()]] | None = None,
) -> View:
    """`quants` has, for each part that must be requantised, its parameters and the result's."""
    layout = concatenation([part.shape for part in parts], axis)
    if len(parts) == 1 and not any(quants or ()):
        return parts[0]
    target = scope.new(layout.shape, scope.order_of(parts, layout.shape), parts[0].dtype)
    moves = [
        Move(part, target.window(origin, part.shape), *pair)
        for part, origin, pair in zip(
            parts, layout.origins, quants or [()] * len(parts), strict=True
        )
    ]
    return scope.fill(target, moves, placeable=True, axis=axis % len(layout.shape))


def padded(scope: Scope, x: View, before: Sequence[int], after: Sequence[int], fill: View) -> View:
    if not any(before) and not any(after):
        return x
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    target = scope.new(shape, x.order(), x.dtype)
    gaps = assembly([x.shape], [before], shape, allow_gaps=True).gaps()
    moves = [Move(fill.broadcast(size), target.window(origin, size)) for origin, size in gaps]
    return scope.fill(target, [Move(x, target.window(before, x.shape)), *moves], placeable=True)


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
        x, before[axis] = x.cut(axis, range(first, stop)), min(max(start, 0), extent)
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
            cells = np.pad(np.arange(x.shape[axis]), widths, mode)  # type: ignore[call-overload]
            x = taken(scope, x, axis, _runs(cells))
    return x


def taken(scope: Scope, x: View, axis: int, runs: Iterable[range]) -> View:
    """One run makes a view; several make a join."""
    return joined(scope, [x.cut(axis, run) for run in runs] or [x.cut(axis, range(0))], axis)


def few_runs(indices: Array, most: int) -> list[range] | None:
    runs = list(itertools.islice(_runs(indices.ravel()), most + 1))
    return runs if len(runs) <= most else None


def _runs(indices: Array) -> Iterator[range]:
    """The indices as stretches that are evenly spaced. A repeated one starts a new stretch."""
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
