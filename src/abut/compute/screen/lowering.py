"""Lowers the screening of a convolution's input."""

from __future__ import annotations

from abut.compute.context import Context, access, chain_form
from abut.compute.map.axes import Axis, arrange, loop_axes
from abut.compute.screen.kernel import end_on_alarm, screen
from abut.ir.operations import Chain, Screen
from abut.ir.spec import ceil_divide
from abut.ir.step import Step

_CPU_VECTORS, _GPU_VECTORS = 256, 16  # in a task; enough to tell a marker from a bright spot


def lower_screen(context: Context, work: Screen) -> None:
    device, views = context.device, [work.source, *work.before.operands]
    axes = loop_axes(views, work.source.order())
    *outer, down, across = [Axis(1, (0,) * len(views))] * (2 - len(axes)) + axes
    source, *operands = arrange(views, [*outer, down, across])
    before, inputs = chain_form(
        "before", Chain(work.before.formula, tuple(operands)), len(outer) + 1, source.dtype
    )
    span = device.lanes * (_CPU_VECTORS if device.is_cpu else _GPU_VECTORS)
    # Tasks are about equal in size, since a small last one could not tell a marker from data.
    parts, bands = ceil_divide(across.extent, span), ceil_divide(down.extent * across.extent, span)
    span = device.lanes * ceil_divide(across.extent, parts * device.lanes)
    rows = ceil_divide(down.extent, bands)
    context.steps.append(
        Step(
            screen(len(outer), device.lanes, access(source, 0).spacing, before),
            (*(axis.extent for axis in outer), ceil_divide(down.extent, rows), parts),
            {"source": source, "alarm": work.target, "rows": rows, "span": span, **inputs},
            traffic=source.nbytes,
        )
    )
    context.alarm = work.target
    if device.is_cpu:
        context.steps.append(Step(end_on_alarm(), (1,), {"alarm": work.target}))
