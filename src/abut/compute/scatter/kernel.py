"""Scatters. Elements that may meet in the target are written by one task, in their own order."""

from __future__ import annotations

from typing import NamedTuple

from abut.compute.map.functions import FUNCTIONS
from abut.compute.map.lookup import Indexer, Indexing
from abut.compute.strips import Access, nested, strips
from abut.lang import Builder, kernel, minimum


class Scattering(NamedTuple):
    """Views list their parallel axes, their serial ones, and the one that the lanes follow."""

    parallel: int
    serial: int
    lanes: int
    access: Access  # of the source
    reduction: str | None
    indexing: Indexing


@kernel
def scatter(k: Builder, form: Scattering) -> None:
    """A task is one position on the parallel axes and `span` elements of the last axis."""
    source, target = k.reads("source", form.access.stored), k.writes("target", form.access.stored)
    lane_axis = form.parallel + form.serial
    indexer, dense = Indexer(k, form.indexing, target, lane_axis), Access(form.access.type)
    for *outer, part in k.tasks(form.parallel + 1):
        indexer.start(form.lanes)
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), source.extent(lane_axis))
        for position in nested(k, source, outer, lane_axis):
            for strip in strips(k, start, stop, form.lanes, form.lanes > 1):
                row = target.at(*position) + indexer.offset(strip, position)
                value = strip.load_as(source.at(*position), form.access, source, lane_axis)
                if form.reduction is not None:
                    value = FUNCTIONS[form.reduction](
                        strip.load_as(row, dense, target, lane_axis), value
                    )
                strip.store(row, value)
        indexer.report()
