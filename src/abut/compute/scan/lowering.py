"""Lowers running totals."""

from __future__ import annotations

from abut.compute.context import Context, access
from abut.compute.map.axes import Axis, arrange, loop_axes
from abut.compute.scan.kernel import scan
from abut.ir.operations import Scan
from abut.ir.sizes import always
from abut.ir.spec import ceil_divide
from abut.ir.step import Step


def lower_scan(context: Context, work: Scan) -> None:
    views, itemsize = [work.target, work.source], work.target.dtype.itemsize
    outer = loop_axes(views, [axis for axis in work.target.order() if axis != 0])
    along = Axis(work.target.shape[0], (work.target.strides[0], work.source.strides[0]))
    last, lanes = Axis(1, (itemsize, itemsize)), 1
    if outer and always(outer[-1].strides[0], itemsize):
        last, lanes = outer.pop(), context.device.lanes
    target, source = arrange(views, [*outer, along, last])
    context.steps.append(
        Step(
            scan(len(outer), lanes, access(source, 0), work.reduction, work.is_exclusive),
            (*(axis.extent for axis in outer), ceil_divide(last.extent, lanes)),
            {"source": source, "target": target, "span": lanes},
            traffic=2 * target.nbytes,
            flops=target.size * context.device.lanes // lanes,
        )
    )
