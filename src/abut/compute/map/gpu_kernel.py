"""Reductions on a GPU in which a team of threads shares each result, since one alone would wait."""

from __future__ import annotations

from abut.compute.digits import divide
from abut.compute.map.kernel import MapForm, MapOperands
from abut.compute.strips import Strip
from abut.lang import Builder, Expr, kernel, minimum

GROUP_SIZE = 128


@kernel
def reduce_in_teams(k: Builder, form: MapForm, team: int) -> None:
    """The grid is that of `map_reduce`, with a group for every few results along its last axis.

    If the lanes are reduced, that is the last kept axis, and a team shares out the lanes' axis.
    Otherwise it shares out the last reduced axis.
    """
    work, axes = MapOperands(k, form), form.axes
    lanes, results, source = axes.lanes, GROUP_SIZE // team, work.source
    shared, length = k.shared(work.total_type, GROUP_SIZE * lanes), source.extent(work.lane_axis)

    def strip_at(start: Expr) -> Strip:
        if form.is_ragged:
            return Strip.until(k, start, length, lanes)
        return Strip(k, start, lanes)

    for (*outer, last), thread in k.groups(axes.kept + (not axes.reduces_lanes), GROUP_SIZE):
        total = work.new_total()
        # Neighbours read neighbouring memory. A team past the end makes the last result again.
        if axes.reduces_lanes:
            own, member = divide(thread, team)
            kept = [*outer, minimum(last * results + own, source.extent(axes.kept - 1) - 1)]
            for position in work.reduced(kept, work.lane_axis):
                for start in k.range(member * lanes, length, team * lanes):
                    work.add(total, strip_at(start), position)
            strip, part = Strip(k, k.constant(0, length.type), 1), total.value.fold(work.combine)
        else:
            member, own = divide(thread, results)
            kept, shared_axis = outer, work.lane_axis - 1
            strip = strip_at(minimum((last * results + own) * lanes, (length - 1) & -lanes))
            for position in work.reduced(kept, shared_axis):
                for index in k.range(member, source.extent(shared_axis), team):
                    work.add(total, strip, [*position, index])
            part = total.value
        shared.store((member * results + own) * strip.lanes, part)
        k.barrier()
        with k.when(member.equals(0)):
            parts = [
                shared.load((n * results + own) * strip.lanes, strip.lanes) for n in range(team)
            ]
            while len(parts) > 1:
                parts = list(map(work.combine, parts[::2], parts[1::2]))
            work.finish(strip, kept, parts[0])
