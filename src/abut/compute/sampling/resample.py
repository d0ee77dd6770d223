"""Lowers resizing."""

from __future__ import annotations

from abut.compute.context import Context, chain_form, traffic
from abut.compute.sampling.resample_kernel import resample
from abut.compute.sampling.runs import cut_into_runs
from abut.ir.operations import Resample
from abut.ir.sizes import always, is_multiple
from abut.ir.step import Step

_CPU_PIXELS = 128  # in one task


def lower_resample(context: Context, work: Resample) -> None:
    source, target = context.contiguous(work.source), work.target
    channels = target.shape[3]
    lanes = 1 if always(channels, 1) else context.device.lanes
    grid, arguments = cut_into_runs(context, target, _CPU_PIXELS)
    arguments["source"] = source
    for axis, (cells, shares) in zip("yx", work.neighbours, strict=True):
        arguments |= {f"{axis}_cells": cells, f"{axis}_shares": shares}
    before, _ = chain_form("", work.before, passing=source.dtype)
    after, _ = chain_form("", work.after)
    kernel = resample(lanes, not is_multiple(channels, lanes), work.is_linear, before, after)
    context.steps.append(Step(kernel, grid, arguments, traffic(source, target, work.after)))
