"""Lowers scatters."""

from __future__ import annotations

from abut.compute.context import Context, access, look_up
from abut.compute.map.axes import Axis, arrange, loop_axes, with_indexed_axes
from abut.compute.scatter.kernel import Scattering, scatter
from abut.ir.operations import Scatter
from abut.ir.step import Step


def lower_scatter(context: Context, work: Scatter) -> None:
    rank, itemsize = len(work.source.shape), work.source.dtype.itemsize
    views = [work.target.transpose(range(rank)), work.source, *work.lookup.indices]
    # Along an axis where only the indices move the target, two updates may hit one element.
    meeting = [axis for axis in range(rank) if views[0].strides[axis] == 0]
    parallel = loop_axes(views, [axis for axis in views[0].order() if axis not in meeting])
    serial = loop_axes(views, meeting)
    # One GPU thread is slow, and without a reduction any of the colliding updates may win.
    if not context.device.is_cpu and work.reduction is None and itemsize >= 4:
        parallel, serial = serial + parallel, []
    last, lanes = Axis(1, (itemsize, itemsize, *[0] * len(work.lookup.indices))), 1
    if parallel and parallel[-1].strides[0] == itemsize and not any(parallel[-1].strides[2:]):
        last, lanes = parallel.pop(), context.device.lanes
    target, source, *indices = arrange(views, [*parallel, *serial, last])
    indexing, arguments = look_up(work.lookup._replace(indices=tuple(indices)))
    parts, span = context.spans(last.extent)
    form = Scattering(
        len(parallel), len(serial), lanes, access(source, 0), work.reduction, indexing
    )
    target = with_indexed_axes(target, work.target, len(indices))
    context.steps.append(
        Step(
            scatter(form),
            (*(axis.extent for axis in parallel), parts),
            {"source": source, "target": target, "span": span, **arguments},
            traffic=2 * source.nbytes + sum(view.distinct_bytes for view in indices),
        )
    )
