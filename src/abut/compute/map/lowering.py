"""Lowers elementwise work, gathers and reductions."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, access, chain_form, look_up
from abut.compute.map.axes import Axis, arrange, loop_axes, with_indexed_axes
from abut.compute.map.gpu_kernel import GROUP_SIZE, reduce_in_teams
from abut.compute.map.kernel import Axes, MapForm, map_reduce
from abut.ir.operations import NO_CHAIN, Chain, MapReduce
from abut.ir.sizes import all_always, always, derived, is_multiple, is_open, mean
from abut.ir.spec import TRANSLATION, ceil_divide
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import View

# Longer reductions are done in two rounds, for the sake of rounding and of parallel work.
_LONGEST_CPU_REDUCTION, _LONGEST_GPU_REDUCTION = 2048, 32  # the latter for each thread of a team
_TEAMS = (32, 16, 8, 4)
_SUMS_IN_FLIGHT = 4


def lower_map_reduce(context: Context, work: MapReduce, may_split: bool = True) -> None:
    work = _with_dense_operands(context, work)
    source = work.source.transpose(range(len(work.source.shape) - len(work.lookup.indices)))
    target, *others = (view.broadcast(source.shape) for view in (work.target, *work.after.operands))
    views = [target, source, *work.before.operands, *others, *work.lookup.indices]
    axes = loop_axes(views, _leader(work, views).order())
    longest = _LONGEST_CPU_REDUCTION
    if not context.device.is_cpu:
        longest = _LONGEST_GPU_REDUCTION * _team(work, axes, context.device)
    reduced = math.prod(extent for extent, strides in axes if strides[0] == 0)
    if mean(reduced) > longest and not work.lookup.indices and may_split:
        for number, (extent, strides) in enumerate(axes):
            if strides[0] == 0 and mean(parts := derived(_first_round, reduced, extent, low=1)) > 1:
                _reduce_twice(context, work, views, axes, number, parts)
                return
    _emit(context, work, views, axes)


def _with_dense_operands(context: Context, work: MapReduce) -> MapReduce:
    """Copies an operand that is read repeatedly into the target's memory order.

    A rotary embedding's table is such an operand.
    """
    target = work.target
    if not work.before.operands or not all_always(work.source.shape, target.shape):
        return work
    if (axis := next((x for x in target.order()[::-1] if mean(target.shape[x]) > 1), None)) is None:
        return work

    def dense(operand: View) -> View:
        is_reread = 2 * mean(operand.distinct_bytes) <= mean(operand.nbytes)
        return context.dense_along(operand, axis) if is_reread else operand

    return replace(work, before=work.before.map(dense))


def _leader(work: MapReduce, views: list[View]) -> View:
    """The view whose memory order the loops follow: in a reduction, the largest that is read."""
    if all_always(work.target.shape, views[0].shape) or work.lookup.indices:
        return views[0]
    return max(views[1 : 2 + len(work.before.operands)], key=lambda view: mean(view.distinct_bytes))


def _team(work: MapReduce, axes: list[Axis], device: Target) -> int:
    """How many threads of a GPU share a result, by sharing out the innermost reduced axis."""
    # Shared memory is reached by words.
    if device.is_cpu or work.lookup.indices or work.before.dtype(work.source.dtype).itemsize != 4:
        return 1
    extent = next((extent for extent, strides in reversed(axes) if strides[0] == 0), 1)
    if axes and axes[-1].strides[0] == 0:
        extent = ceil_divide(extent, device.lanes)
    return next((team for team in _TEAMS if 2 * team <= mean(extent)), 1)


def _first_round(reduced: int, extent: int) -> int:
    """The largest divisor of `extent` that is at most the root of the whole reduction."""
    most = min(math.isqrt(reduced), extent)
    return next(parts for parts in range(most, 0, -1) if extent % parts == 0)


def _reduce_twice(
    context: Context, work: MapReduce, views: list[View], axes: list[Axis], number: int, parts: int
) -> None:
    extent, strides = axes[number]
    outer = Axis(parts, tuple(stride * (extent // parts) for stride in strides))
    axes = [*axes[:number], outer, Axis(extent // parts, strides), *axes[number + 1 :]]
    target, source, *operands = arrange(views, axes)
    count = len(work.before.operands)
    before = Chain(work.before.formula, tuple(operands[:count]))
    kept = tuple(extent if strides[0] else 1 for extent, strides in axes)
    partial = View.dense((*kept[:number], parts, *kept[number + 1 :]), before.dtype(source.dtype))
    target, *others = (view._replace(shape=kept) for view in [target, *operands[count:]])
    after = Chain(work.after.formula, tuple(others))
    first = replace(work, source=source, target=partial, before=before, after=NO_CHAIN)
    second = replace(work, source=partial, target=target, before=NO_CHAIN, after=after)
    for one in (first, second):
        lower_map_reduce(context, one, may_split=not is_open([parts]))


def _byte_vectors(work: MapReduce, last: Axis, device: Target) -> int:
    """How many vectors' worth of lanes to take. A table lookup of dense bytes fits four."""
    is_table = work.before.operands and all(x.dtype == TRANSLATION for x in work.before.operands)
    is_dense = work.target.dtype.itemsize == 1 and all_always(last.strides[:2], (1, 1))
    if not (is_table and is_dense and device.is_cpu) or work.after.operands:
        return 1
    return next((count for count in (4, 2) if mean(last.extent) > count // 2 * device.lanes), 1)


def _emit(context: Context, work: MapReduce, views: list[View], axes: list[Axis]) -> None:
    team = _team(work, axes, context.device)
    # Lanes follow the innermost axis, unless the target is spaced out along it.
    if axes and any(always(axes[-1].strides[0], n) for n in (0, work.target.dtype.itemsize)):
        lanes, last = context.device.lanes, axes.pop()
        lanes *= _byte_vectors(work, last, context.device)
    else:
        lanes, last = 1, Axis(1, tuple(view.dtype.itemsize for view in views))
    kept = [axis for axis in axes if axis.strides[0] != 0]
    reduced = [axis for axis in axes if axis.strides[0] == 0]
    if team > 1 and not kept:
        kept = [Axis(1, (0,) * len(views))]
    layout = Axes(len(kept), len(reduced), last.strides[0] == 0, lanes)
    parts, span = (1, last.extent) if layout.reduces_lanes else context.spans(last.extent)
    if reduced and not layout.reduces_lanes:
        # A few lines from each row, and a few sums in flight.
        if (
            context.device.is_cpu
            and is_multiple(last.extent, _SUMS_IN_FLIGHT * lanes)
            and lanes > 1
        ):
            layout = layout._replace(lanes=_SUMS_IN_FLIGHT * lanes)
            span = max(span - span % layout.lanes, layout.lanes)
        if not kept:
            span = layout.lanes
        parts = ceil_divide(last.extent, span)

    target, source, *others = arrange(views, [*kept, *reduced, last])
    operands, outer_axes = iter(others), len(kept) + len(reduced)
    first, second = (chain.map(lambda _: next(operands)) for chain in (work.before, work.after))
    before, inputs = chain_form("before", first, outer_axes, source.dtype)
    after, outputs = chain_form("after", second, outer_axes, first.dtype(source.dtype))
    indexing, indices = look_up(work.lookup.map(lambda _: next(operands)))
    # `map_reduce` masks only its last vector, but a team masks all or none.
    is_ragged = lanes > 1 and (team == 1 or not is_multiple(last.extent, lanes))
    form = MapForm(layout, is_ragged, work.reduction, access(source, 0), indexing, before, after)
    kernel, grid = map_reduce(form), (*(axis.extent for axis in kept), parts)
    if team > 1:
        *outer, results = grid[:-1] if layout.reduces_lanes else grid
        kernel = reduce_in_teams(form, team)
        grid = (*outer, ceil_divide(results * team, GROUP_SIZE))
    whole = with_indexed_axes(source, work.source, len(indexing.accesses))
    context.steps.append(
        Step(
            kernel,
            grid,
            {"source": whole, "target": target, "span": span, **inputs, **outputs, **indices},
            traffic=sum(view.distinct_bytes for view in views) + source.nbytes * bool(indices),
            flops=source.size * (len(work.before.formula.terms) + 1),
        )
    )
