"""Operators that put pieces together. Placement deletes their moves where it can."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.joining import assembly, concatenation, normalize_axis
from abut.ir.move import Move
from abut.ir.network import NeedsHost, Node
from abut.ir.spec import Array, Quant
from abut.ir.view import View
from abut.operators.limits import check_pieces, check_shape
from abut.operators.registry import cut, distinct_axes, integers, rule, single
from abut.operators.scope import Scope, scalar
from abut.operators.views import with_unit_axes

_MOST_RUNS = 1024  # of a Gather's indices. Each becomes a move; NumPy takes more than that


@rule("Concat", any_type=True)
def concat(scope: Scope, node: Node, *parts: View) -> View:
    return joined(scope, parts, node.attributes["axis"])


@rule(
    "ConcatFromSequence",
    any_type=True,
    limits="the sequence is built by SequenceConstruct, or by SequenceInsert at its end",
)
def concat_from_sequence(scope: Scope, node: Node, *parts: View) -> View:
    axis = node.attributes["axis"]
    if node.attributes.get("new_axis"):
        parts = tuple(with_unit_axes(part, [axis]) for part in parts)
    return joined(scope, parts, axis)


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
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    target = scope.new(shape, x.order(), x.dtype)
    gaps = assembly([x.shape], [before], shape, allow_gaps=True).gaps()
    moves = [Move(fill.broadcast(size), target.window(origin, size)) for origin, size in gaps]
    return scope.fill(target, [Move(x, target.window(before, x.shape)), *moves], placeable=True)


@rule("Pad", known=(1, 3), any_type=True)
def pad(
    scope: Scope,
    node: Node,
    x: View,
    pads: View,
    value: View | None = None,
    axes: View | None = None,
) -> View:
    rank, amounts, mode = len(x.shape), integers(pads), node.attributes.get("mode", "constant")
    chosen = distinct_axes(range(rank) if axes is None else integers(axes), rank)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"pads is {amounts}; expected two numbers for each of {len(chosen)} axes")
    before, after = [0] * rank, [0] * rank
    for axis, start, end in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        first, stop = max(-start, 0), x.shape[axis] - max(-end, 0)
        if (extent := start + x.shape[axis] + end) < 0:
            raise ShapeError(f"pads is {amounts}, which crops more than all of {x.shape}")
        x, before[axis] = cut(x, axis, range(first, stop)), min(max(start, 0), extent)
        after[axis] = extent - before[axis] - x.shape[axis]
    if not any(before + after):
        return x
    if mode == "constant":
        fill = (
            scalar(0, x.dtype) if value is None or value.size == 0 else single("the value", value)
        )
        return padded(scope, x, before, after, fill)
    if mode not in ("edge", "reflect", "wrap"):
        raise ModelError(f"mode is {mode!r}; expected constant, edge, reflect or wrap")
    for axis, widths in enumerate(zip(before, after, strict=True)):
        if any(widths):
            if x.shape[axis] == 0:
                raise ShapeError(f"axis {axis} is empty; expected values for mode {mode!r} to copy")
            check_pieces(sum(widths))
            x = _taken(scope, x, axis, _runs(np.pad(np.arange(x.shape[axis]), widths, mode)))
    return x


def _has_few_known_indices(node: Node) -> bool:
    indices, values = node.input(1), node.constant(1)
    is_known = indices is not None and indices.is_static
    return is_known and (values is None or _few_runs(values) is not None)


@rule(
    "Gather",
    known=(1,),
    any_type=True,
    accepts=_has_few_known_indices,
    limits=f"indices that are constant or follow from shapes, in up to {_MOST_RUNS} even runs",
)
def gather(scope: Scope, node: Node, x: View, indices: View) -> View:
    axis = normalize_axis(node.attributes.get("axis", 0), len(x.shape))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    check_shape(shape, x.dtype.itemsize)
    check_indices(indices.values(), x.shape[axis])
    positions = indices.values().astype(np.int64) % max(x.shape[axis], 1)
    if (runs := _few_runs(positions)) is not None:
        return _taken(scope, x, axis, runs).regroup(shape)
    if x.buffer.constant is not None:
        return View.over(x.values().take(positions, axis))
    raise NeedsHost(node)


def check_indices(indices: np.typing.NDArray[np.integer], extent: int) -> None:
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -extent <= index < extent:
            raise ShapeError(f"an index is {index}; expected one from {-extent} to {extent - 1}")


def _taken(scope: Scope, x: View, axis: int, runs: Iterable[range]) -> View:
    """One run makes a view; several make a join."""
    return joined(scope, [cut(x, axis, run) for run in runs] or [cut(x, axis, range(0))], axis)


def _few_runs(indices: Array) -> list[range] | None:
    runs = list(itertools.islice(_runs(indices.ravel()), _MOST_RUNS + 1))
    return runs if len(runs) <= _MOST_RUNS else None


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
