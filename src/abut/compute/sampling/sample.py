"""Lowers sampling at run-time positions."""

from __future__ import annotations

from abut.compute.context import Context
from abut.compute.sampling.runs import cut_into_runs
from abut.compute.sampling.sample_kernel import sample
from abut.ir.operations import Sample
from abut.ir.sizes import least
from abut.ir.step import Step

_CPU_PIXELS = 64  # in one task


def lower_sample(context: Context, work: Sample) -> None:
    source, target, lanes = context.contiguous(work.source), work.target, context.device.lanes
    ys, xs = work.positions
    grid, arguments = cut_into_runs(context, target, _CPU_PIXELS)
    arguments |= {"source": source, "ys": ys, "xs": xs}
    read = least(source.distinct_bytes, target.nbytes * (4 if work.is_linear else 1))
    traffic = read + target.nbytes + ys.nbytes + xs.nbytes
    flops = 8 * target.size * work.is_linear
    kernel = sample(lanes, target.shape[3] % lanes > 0, work.is_linear)
    context.steps.append(Step(kernel, grid, arguments, traffic=traffic, flops=flops))
