"""Elementwise arithmetic and reductions, on views of any rank and strides."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from abut.compute.map.functions import FUNCTIONS
from abut.compute.strips import Access, Fused, Fusion, Strip, row_at, strips
from abut.lang import F32, Builder, Type, Value, Variable, kernel, minimum, select

NEUTRAL = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}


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
    result: Type
    before: Fusion
    after: Fusion


class Sweeper:
    """The operands of a sweep, inside a kernel."""

    def __init__(self, k: Builder, sweeping: Sweeping) -> None:
        self.k, self._sweeping = k, sweeping
        self.lane_axis = sweeping.axes.kept + sweeping.axes.reduced
        self.source = k.reads("source", sweeping.access.type)
        self._target = k.writes("target", sweeping.result)
        self._prologue = Fused(k, "before", sweeping.before, self.lane_axis)
        self._epilogue = Fused(k, "after", sweeping.after, self.lane_axis)
        self.combine, self._neutral = FUNCTIONS[sweeping.reduction], NEUTRAL[sweeping.reduction]

    def reduced(self, position: list[Value], stop: int) -> Iterator[list[Value]]:
        """Loops over the axes from those of `position` up to `stop`."""
        if len(position) == stop:
            yield position
            return
        for index in self.k.range(self.source.extent(len(position))):
            yield from self.reduced([*position, index], stop)

    def element(self, strip: Strip, position: list[Value]) -> Value:
        row, spacing = self.source.at(*position), self._sweeping.access.spacing
        value = strip.load_spaced(row, spacing, lambda: self.source.stride(self.lane_axis))
        return self._prologue.on(strip)(value, row_at(*position))

    def new_total(self) -> Variable:
        return self.k.variable(self._neutral, F32.vector(self._sweeping.axes.lanes))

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
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), work.source.extent(work.lane_axis))
        if axes.reduces_lanes:
            total = work.new_total()
            for position in work.reduced(kept, work.lane_axis):
                for strip in strips(k, start, stop, axes.lanes, sweeping.is_ragged):
                    work.add(total, strip, position)
            work.finish(Strip(k, part, 1), kept, total.value.fold(work.combine))
            continue
        for strip in strips(k, start, stop, axes.lanes, sweeping.is_ragged):
            if axes.reduced:
                total = work.new_total()
                for position in work.reduced(kept, work.lane_axis):
                    work.add(total, strip, position)
            work.finish(strip, kept, total.value if axes.reduced else work.element(strip, kept))
