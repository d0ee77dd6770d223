"""Lowers elementwise work and reductions."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, access, fuse
from abut.compute.map.gpu_kernel import GROUP_SIZE, reduce_in_teams
from abut.compute.map.kernel import Axes, Sweeping, sweep
from abut.ir.operations import Chain, Sweep
from abut.ir.spec import FLOAT32, Shape, ceil_divide
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import View, merge_axes
from abut.lang import type_of

# Longer reductions are done in two rounds, for the sake of rounding and of parallel work.
_LONGEST_CPU_REDUCTION, _LONGEST_GPU_REDUCTION = 2048, 32  # the latter for each thread of a team
_TEAMS = (32, 16, 8, 4)
_Axis = tuple[int, Shape]  # an extent, and a stride for each view


def lower_sweep(context: Context, work: Sweep) -> None:
    shape = work.source.shape
    target, after = work.target.broadcast(shape), work.after.map(lambda view: view.broadcast(shape))
    views = [target, work.source, *work.before.operands, *after.operands]
    lead = 1 if work.target.shape != shape else 0  # whose memory order the loops follow
    order = views[lead].order()
    axes = merge_axes(
        tuple(shape[axis] for axis in order), [view.transpose(order).strides for view in views]
    )
    if 0 in shape:  # a reduction of nothing, which merging would lose among its neighbours
        axes = [(shape[axis], tuple(view.strides[axis] for view in views)) for axis in order]
        axes = [axis for axis in axes if axis[0] != 1]
    longest = _LONGEST_CPU_REDUCTION
    if not context.device.is_cpu:
        longest = _LONGEST_GPU_REDUCTION * _team(axes, context.device)
    if math.prod(extent for extent, strides in axes if strides[0] == 0) > longest:
        for number, (extent, strides) in enumerate(axes):
            if strides[0] == 0 and (parts := _first_round(axes, extent)) > 1:
                _reduce_twice(context, work, views, axes, number, parts)
                return
    _emit(context, work, views, axes)


def _team(axes: list[_Axis], device: Target) -> int:
    """How many threads of a GPU share a result, by sharing out the innermost reduced axis."""
    extent = next((extent for extent, strides in reversed(axes) if strides[0] == 0), 1)
    if axes and axes[-1][1][0] == 0:
        extent = ceil_divide(extent, device.lanes)
    return next((team for team in _TEAMS if 2 * team <= extent), 1)


def _first_round(axes: list[_Axis], extent: int) -> int:
    """The largest divisor of `extent` that is at most the root of the whole reduction."""
    root = math.isqrt(math.prod(extent for extent, strides in axes if strides[0] == 0))
    return next(parts for parts in range(min(root, extent), 0, -1) if extent % parts == 0)


def _reduce_twice(
    context: Context, work: Sweep, views: list[View], axes: list[_Axis], number: int, parts: int
) -> None:
    extent, strides = axes[number]
    outer = (parts, tuple(stride * (extent // parts) for stride in strides))
    axes = [*axes[:number], outer, (extent // parts, strides), *axes[number + 1 :]]
    whole = [_arrange(view, axes, position) for position, view in enumerate(views)]
    kept = tuple(extent if strides[0] else 1 for extent, strides in axes)
    partial = View.dense((*kept[:number], parts, *kept[number + 1 :]), FLOAT32)
    target, *others = (
        view._replace(shape=kept) for view in [whole[0], *whole[2 + len(work.before.operands) :]]
    )
    before = Chain(work.before.formula, tuple(whole[2 : 2 + len(work.before.operands)]))
    lower_sweep(
        context, replace(work, source=whole[1], target=partial, before=before, after=Chain())
    )
    after = Chain(work.after.formula, tuple(others))
    lower_sweep(context, replace(work, source=partial, target=target, before=Chain(), after=after))


def _arrange(view: View, axes: list[_Axis], position: int) -> View:
    return view.restride([extent for extent, _ in axes], [strides[position] for _, strides in axes])


def _emit(context: Context, work: Sweep, views: list[View], axes: list[_Axis]) -> None:
    team = 1 if context.device.is_cpu else _team(axes, context.device)
    # Lanes follow the innermost axis, unless the target is spaced out along it.
    if axes and axes[-1][1][0] in (0, work.target.dtype.itemsize):
        lanes, last = context.device.lanes, axes.pop()
    else:
        lanes, last = 1, (1, tuple(view.dtype.itemsize for view in views))
    kept = [axis for axis in axes if axis[1][0] != 0]
    reduced = [axis for axis in axes if axis[1][0] == 0]
    if team > 1 and not kept:
        kept = [(1, (0,) * len(views))]
    layout = Axes(len(kept), len(reduced), last[1][0] == 0, lanes)
    parts, span = (1, last[0]) if layout.reduces_lanes else context.spans(last[0])
    if reduced and not kept and not layout.reduces_lanes:
        # A few lines from each row, and four sums in flight.
        if context.device.is_cpu and last[0] % (4 * lanes) == 0 and lanes > 1:
            layout = layout._replace(lanes=4 * lanes)
        parts, span = ceil_divide(last[0], layout.lanes), layout.lanes

    arranged = [_arrange(view, [*kept, *reduced, last], n) for n, view in enumerate(views)]
    target, source, *operands = arranged
    count, outer_axes = len(work.before.operands), len(kept) + len(reduced)
    before, inputs = fuse("before", Chain(work.before.formula, tuple(operands[:count])), outer_axes)
    after, outputs = fuse("after", Chain(work.after.formula, tuple(operands[count:])), outer_axes)
    # `sweep` masks only its last vector, but a team masks all or none.
    is_ragged = lanes > 1 and (team == 1 or last[0] % lanes > 0)
    sweeping = Sweeping(
        layout, is_ragged, work.reduction, access(source, 0), type_of(target.dtype), before, after
    )
    kernel, grid = sweep(sweeping), (*(extent for extent, _ in kept), parts)
    if team > 1:
        *outer, results = grid[:-1] if layout.reduces_lanes else grid
        kernel, grid = (
            reduce_in_teams(sweeping, team),
            (*outer, ceil_divide(results * team, GROUP_SIZE)),
        )
    context.steps.append(
        Step(
            kernel,
            grid,
            {"source": source, "target": target, "span": span, **inputs, **outputs},
            traffic=sum(view.distinct_bytes for view in views),
            flops=source.size * (len(work.before.formula.terms) + 1),
        )
    )
