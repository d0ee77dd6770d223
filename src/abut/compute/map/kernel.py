"""Elementwise arithmetic, gathers and reductions, on views of any rank, strides and type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from abut.compute.map.functions import FUNCTIONS
from abut.compute.map.lookup import Indexer, Indexing
from abut.compute.strips import Access, Fused, Fusion, Strip, nested, row_at, strips
from abut.lang import Builder, Type, Value, Variable, kernel, minimum, select


class Axes(NamedTuple):
    """Views list their kept axes, then their reduced ones, then the one that the lanes follow."""

    kept: int
    reduced: int
    reduces_lanes: bool
    lanes: int


class Sweeping(NamedTuple):
    axes: Axes
    is_ragged: bool  # the last axis may end within a vector
    reduction: str
    access: Access  # of the source
    indexing: Indexing
    before: Fusion
    after: Fusion


def neutral(reduction: str, type: Type) -> float:
    """What a reduction of nothing gives."""
    if reduction in ("add", "multiply"):
        return float(reduction == "multiply")
    low = -math.inf if type.kind == "float" else -(1 << type.bits - 1) * (type.kind == "int")
    high = math.inf if type.kind == "float" else low + (1 << type.bits) - 1
    return low if reduction == "maximum" else high


class Sweeper:
    """The operands of a sweep, inside a kernel."""

    def __init__(self, k: Builder, sweeping: Sweeping) -> None:
        self.k, self._sweeping = k, sweeping
        self.lane_axis = sweeping.axes.kept + sweeping.axes.reduced
        self.source = k.reads("source", sweeping.access.stored)
        self._target = k.writes("target", sweeping.after.result.stored)
        self._prologue = Fused(k, "before", sweeping.before, self.lane_axis)
        self._epilogue = Fused(k, "after", sweeping.after, self.lane_axis)
        self.indexer = Indexer(k, sweeping.indexing, self.source, self.lane_axis)
        self.combine, self.total_type = FUNCTIONS[sweeping.reduction], sweeping.before.result.type
        self._neutral = neutral(sweeping.reduction, self.total_type)

    def reduced(self, position: list[Value], stop: int) -> Iterator[list[Value]]:
        return nested(self.k, self.source, position, stop)

    def element(self, strip: Strip, position: list[Value]) -> Value:
        row, offset = self.source.at(*position), self.indexer.offset(strip, position)
        value = strip.load_as(row, self._sweeping.access, self.source, self.lane_axis, offset)
        return self._prologue.on(strip)(value, row_at(*position))

    def new_total(self) -> Variable:
        return self.k.variable(self._neutral, self.total_type.vector(self._sweeping.axes.lanes))

    def add(self, total: Variable, strip: Strip, position: list[Value]) -> None:
        value = self.element(strip, position)
        if strip.mask is not None and self._sweeping.axes.reduces_lanes:
            value = select(strip.mask, value, self._neutral)
        total.value = self.combine(total.value, value)

    def finish(self, strip: Strip, position: list[Value], value: Value) -> None:
        strip.store(self._target.at(*position), self._epilogue.on(strip)(value, row_at(*position)))


@kernel
def sweep(k: Builder, sweeping: Sweeping) -> None:
    """A task is one position on the kept axes and `span` elements of the last axis."""
    work, axes = Sweeper(k, sweeping), sweeping.axes
    for *kept, part in k.tasks(axes.kept + 1):
        work.indexer.start(axes.lanes)
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), work.source.extent(work.lane_axis))
        if axes.reduces_lanes:
            total = work.new_total()
            for position in work.reduced(kept, work.lane_axis):
                for strip in strips(k, start, stop, axes.lanes, sweeping.is_ragged):
                    work.add(total, strip, position)
            work.finish(Strip(k, part, 1), kept, total.value.fold(work.combine))
        else:
            for strip in strips(k, start, stop, axes.lanes, sweeping.is_ragged):
                if axes.reduced:
                    total = work.new_total()
                    for position in work.reduced(kept, work.lane_axis):
                        work.add(total, strip, position)
                work.finish(strip, kept, total.value if axes.reduced else work.element(strip, kept))
        work.indexer.report()
