"""Lowers resizing."""

from __future__ import annotations

from abut.compute.context import Context, chain_form, traffic
from abut.compute.sampling.resample_kernel import resample
from abut.ir.operations import Resample
from abut.ir.sizes import always, is_multiple
from abut.ir.spec import ceil_divide
from abut.ir.step import Argument, Step

_RUN = 128  # pixels of a row in one CPU task


def lower_resample(context: Context, work: Resample) -> None:
    source, target = context.contiguous(work.source), work.target
    images, height, width, channels = target.shape
    lanes, run = (
        1 if always(channels, 1) else context.device.lanes,
        _RUN if context.device.is_cpu else 1,
    )
    parts, span = context.spans(channels)
    arguments: dict[str, Argument] = {"source": source, "target": target, "span": span, "run": run}
    for axis, (cells, shares) in zip("yx", work.neighbours, strict=True):
        arguments |= {f"{axis}_cells": cells, f"{axis}_shares": shares}
    (before, _), (after, _) = (
        chain_form("", work.before, passing=source.dtype),
        chain_form("", work.after),
    )
    kernel = resample(lanes, not is_multiple(channels, lanes), work.is_linear, before, after)
    grid = (images, height, ceil_divide(width, run), parts)
    context.steps.append(Step(kernel, grid, arguments, traffic(source, target, work.after)))
