"""Lowers the pooling of regions."""

from __future__ import annotations

from abut.compute.context import Context, look_up
from abut.compute.sampling.regions_kernel import pool_regions
from abut.ir.operations import RegionPool
from abut.ir.step import Step
from abut.lang import type_of

_VECTORS = 4  # of channels at a time, which share the work of finding their samples


def lower_region_pool(context: Context, work: RegionPool) -> None:
    target, lanes = work.target, context.device.lanes
    source = context.contiguous(work.source.transpose((3, 0, 1, 2))).transpose((1, 2, 3, 0))
    parts, span = context.spans(channels := target.shape[3])
    if span % (_VECTORS * lanes) == 0:
        lanes *= _VECTORS
    indexing, indices = look_up(work.lookup.map(lambda view: view.with_unit_axes([1])))
    samples = (work.samples or 2) ** 2
    context.steps.append(
        Step(
            pool_regions(
                type_of(target.dtype), lanes, channels % lanes > 0, work.is_maximum, indexing
            ),
            (*target.shape[:3], parts),
            {
                "source": source,
                "target": target,
                "regions": work.regions,
                "samples": work.samples,
                "span": span,
                **indices,
            },
            traffic=target.nbytes * (1 + samples),
            flops=8 * samples * target.size,
        )
    )
