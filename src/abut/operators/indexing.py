"""Gathers and scatters, whose indices may come from data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from abut.ir.errors import Error, ShapeError
from abut.ir.formula import Symbol, apply, select
from abut.ir.joining import normalize_axis
from abut.ir.move import Move
from abut.ir.operations import NO_CHAIN, Chain, Copy, MapReduce, Scatter
from abut.ir.spec import INT64, Shape
from abut.ir.view import Interval, View
from abut.operators.checks import bad_index, check_indices, expect_choice, expect_shape
from abut.operators.joining import few_runs, taken
from abut.operators.limits import check_shape
from abut.operators.registry import rule
from abut.operators.scope import Scope, positions, scalar

_MOST_RUNS = 16  # constant indices in at most this many runs become a join of views
_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def indexed(x: View, axes: Sequence[int], places: Sequence[int | None], shape: Shape) -> View:
    """`x` as a lookup takes it: with `shape`, and then the indexed `axes`.

    For each axis of `shape`, `places` has the axis of `x` that goes along with it, if one does.
    """
    strides = [0 if place is None else x.strides[place] for place in places]
    return x.restride(
        (*shape, *(x.shape[axis] for axis in axes)), (*strides, *(x.strides[axis] for axis in axes))
    )


def gathered(
    scope: Scope,
    source: View,
    indices: Sequence[View],
    order: Sequence[int] | None = None,
    after: Chain = NO_CHAIN,
    error: Callable[..., Error] = bad_index,
) -> View:
    """`source` comes from `indexed`, and the indices broadcast to its shape."""
    rank = len(source.shape) - len(indices)
    result, epilogue, rest = scope.output(source.shape[:rank], order, source.dtype, NO_CHAIN, after)
    lookup, target = scope.lookup(indices, source.shape[rank:], result.shape, error), result
    if epilogue == NO_CHAIN:  # moving words serves every type with a few kernels
        source, target = source.as_words(rank), target.as_words(rank)
        lookup = lookup.map(lambda view: view.with_unit_axes([rank]).broadcast(target.shape))
    work = MapReduce(target=target, source=source, lookup=lookup, before=epilogue)
    return scope.apply(rest, scope.make(result, work))


def within(scope: Scope, what: str, counts: View, most: int) -> View:
    """`counts` as int32, once each is known to lie from 0 to `most`."""

    def error(index: int, extent: int) -> ShapeError:
        found = index + extent if index < 0 else index
        return ShapeError(f"{what} is {found}; expected 0 to {extent - 1}")

    # A lookup would count a negative one from the end.
    extent = scalar(most + 1, counts.dtype)
    moved = scope.map(lambda x, extent: select(x < 0, x - extent, x), counts, extent)
    table = indexed(positions(most + 1, 0, 1), [0], [None] * len(counts.shape), counts.shape)
    return gathered(scope, table, [moved], error=error)


@rule("Gather", moves=True)
def gather(scope: Scope, x: View, indices: View, *, axis: int = 0, after: Chain = NO_CHAIN) -> View:
    axis, count = normalize_axis(axis, rank := len(x.shape)), len(indices.shape)
    check_shape(shape := (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype.itemsize)
    if indices.is_constant:
        check_indices(indices.values(), x.shape[axis])
        cells = indices.values().astype(INT64)
        is_from_end = cells.size and cells.max() < 0
        if not is_from_end and cells.size and cells.min() < 0:
            cells %= int(x.shape[axis])
        if (runs := few_runs(cells, 1 if x.is_constant else _MOST_RUNS)) is not None:
            origin = x.shape[axis] if is_from_end else 0
            spans = [Interval(origin + run.start, len(run), run.step) for run in runs]
            return scope.apply(after, taken(scope, x, axis, spans).regroup(shape))
    places = [*range(axis), *[None] * count, *range(axis + 1, rank)]
    own = {**{old: [new] for new, old in enumerate(places)}, axis: range(axis, axis + count)}
    order = [new for old in x.order() for new in own[old]]
    aligned = indices.with_unit_axes(range(count, len(shape) - axis))
    return gathered(scope, indexed(x, [axis], places, shape), [aligned], order, after)


def _elements(x: View, indices: View, axis: int) -> View:
    axis = normalize_axis(axis, rank := len(x.shape))
    places = [None if other == axis else other for other in range(rank)]
    if len(indices.shape) != rank or any(
        indices.shape[place] > x.shape[place] for place in places if place is not None
    ):
        raise ShapeError(
            f"the indices have shape {indices.shape}; expected no more than {x.shape}, but along "
            f"axis {axis}"
        )
    return indexed(x, [axis], places, indices.shape)


@rule("GatherElements", moves=True)
def gather_elements(scope: Scope, x: View, indices: View, *, axis: int = 0) -> View:
    return gathered(scope, _elements(x, indices, axis), [indices], x.order())


def _tuples(x: View, indices: View, shared: int = 0) -> tuple[View, list[View]]:
    """Each row of `indices` is a position on the axes of `x` after the first `shared`."""
    *outer, count = indices.shape or (0,)
    if not (
        0 <= shared <= len(outer)
        and 0 < count <= len(x.shape) - shared
        and x.shape[:shared] == indices.shape[:shared]
    ):
        raise ShapeError(
            f"the indices have shape {indices.shape}; expected positions in {x.shape}, with "
            f"{shared} axes in common"
        )
    inner = range(shared + count, len(x.shape))
    places = [*range(shared), *[None] * (len(outer) - shared), *inner]
    shape = (*outer, *x.shape[shared + count :])
    columns = [indices.at(len(outer), n) for n in range(count)]
    aligned = [column.with_unit_axes(range(len(outer), len(shape))) for column in columns]
    return indexed(x, range(shared, shared + count), places, shape), aligned


@rule("GatherND", moves=True)
def gather_tuples(scope: Scope, x: View, indices: View, *, batch_dims: int = 0) -> View:
    return gathered(scope, *_tuples(x, indices, batch_dims))


def scattered(
    scope: Scope,
    x: View,
    updates: View,
    address: Callable[[View], tuple[View, list[View]]],
    reduction: str = "none",
) -> View:
    """A copy of `x` with the updates in it. `address` gives that copy's `indexed` and indices."""
    if reduction == "mean":
        return _averaged(scope, x, updates, address)
    expect_choice("reduction", reduction, _REDUCTIONS)
    result = scope.new(x.shape, scope.order_of([x, updates], x.shape), x.dtype)
    target, indices = address(result)
    rank = len(target.shape) - len(indices)
    expect_shape("the update", updates, target.shape[:rank])
    lookup, how = scope.lookup(indices, target.shape[rank:], updates.shape), _REDUCTIONS[reduction]
    if how is None:
        updates, target = updates.as_words(rank), target.as_words(rank)
        lookup = lookup.map(lambda view: view.with_unit_axes([rank]).broadcast(updates.shape))
    elif x.dtype.kind == "b":
        how = "maximum" if how in ("add", "maximum") else "minimum"
    return scope.make(
        result,
        Copy(target=result, moves=[Move(x, result)]),
        Scatter(target=target, source=updates, lookup=lookup, reduction=how),
    )


def _averaged(
    scope: Scope, x: View, updates: View, address: Callable[[View], tuple[View, list[View]]]
) -> View:
    """Integers add up in int64, and their mean rounds down."""
    wide = x.dtype if x.dtype.kind == "f" else INT64
    first, added = (scope.map(lambda value: value.cast(wide), view) for view in (x, updates))
    total, one = scattered(scope, first, added, address, "add"), scalar(1, wide)
    count = scattered(scope, one.broadcast(x.shape), one.broadcast(updates.shape), address, "add")

    def mean(total: Symbol, count: Symbol) -> Symbol:
        exact = total if wide != INT64 else select(total < 0, total - (count - 1), total)
        return (exact / count).cast(x.dtype)

    return scope.map(mean, total, count)


@rule("ScatterElements")
def scatter_elements(
    scope: Scope, x: View, indices: View, updates: View, *, axis: int = 0, reduction: str = "none"
) -> View:
    def address(result: View) -> tuple[View, list[View]]:
        return _elements(result, indices, axis), [indices]

    return scattered(scope, x, updates, address, reduction)


@rule("ScatterND")
def scatter_tuples(
    scope: Scope, x: View, indices: View, updates: View, *, reduction: str = "none"
) -> View:
    return scattered(scope, x, updates, lambda result: _tuples(result, indices), reduction)


@rule("TensorScatter", moves=True)
def scatter_rows(
    scope: Scope,
    cache: View,
    update: View,
    starts: View | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> View:
    expect_choice("mode", mode, ("linear", "circular"))
    axis, rank = normalize_axis(axis, len(cache.shape)), len(cache.shape)
    if axis == 0 or len(update.shape) != rank:
        raise ShapeError(f"the update has shape {update.shape}; expected rows for {cache.shape}")
    rows = positions(update.shape[axis], axis, rank, INT64)
    if starts is not None:
        expect_shape("write_indices", starts, cache.shape[:1])
        if mode == "linear":
            starts = within(scope, "a write index", starts, cache.shape[axis])
        first = starts.with_unit_axes(range(1, rank))
        rows = scope.map(lambda row, first: row + first.cast(INT64), rows, first)
    if mode == "circular":
        extent = scalar(cache.shape[axis], INT64)
        rows = scope.map(lambda row, extent: apply("remainder", row, extent), rows, extent)
    indices = rows.broadcast(update.shape)
    return scatter_elements(scope, cache, indices, update, axis=axis)


@rule("ReverseSequence", moves=True)
def reverse_sequence(
    scope: Scope, x: View, lengths: View, *, batch_axis: int = 1, time_axis: int = 0
) -> View:
    if {batch_axis, time_axis} != {0, 1} or (rank := len(x.shape)) < 2:
        raise ShapeError(
            f"the input has shape {x.shape}; expected batch and time as its first axes"
        )
    expect_shape("sequence_lens", lengths, (x.shape[batch_axis],))
    lengths = within(scope, "a length", lengths, x.shape[time_axis])

    def source(time: Symbol, length: Symbol) -> Symbol:
        return select(time < length, length - 1 - time, time)

    aligned = lengths.with_unit_axes(axis for axis in range(rank) if axis != batch_axis)
    times = scope.map(source, positions(x.shape[time_axis], time_axis, rank), aligned)
    return gather_elements(scope, x, times.broadcast(x.shape), axis=time_axis)
