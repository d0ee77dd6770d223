"""Lowers sampling at run-time positions."""

from __future__ import annotations

from abut.compute.context import Context
from abut.compute.sampling.sample_kernel import sample
from abut.ir.operations import Sample
from abut.ir.sizes import least
from abut.ir.spec import ceil_divide
from abut.ir.step import Step

_CPU_PIXELS = 64  # in one task


def lower_sample(context: Context, work: Sample) -> None:
    source, target, lanes = context.contiguous(work.source), work.target, context.device.lanes
    (images, height, width, channels), (ys, xs) = target.shape, work.positions
    parts, span = context.spans(channels)
    pixels = _CPU_PIXELS if context.device.is_cpu else 1
    read = least(source.distinct_bytes, target.nbytes * (4 if work.is_linear else 1))
    context.steps.append(
        Step(
            sample(lanes, channels % lanes > 0, work.is_linear),
            (images, height, ceil_divide(width, pixels), parts),
            {
                "source": source,
                "target": target,
                "ys": ys,
                "xs": xs,
                "span": span,
                "pixels": pixels,
            },
            traffic=read + target.nbytes + ys.nbytes + xs.nbytes,
            flops=8 * target.size * work.is_linear,
        )
    )
