"""Elementwise arithmetic, gathers and reductions, on views of any rank, strides and type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from abut.compute.map.functions import FUNCTIONS
from abut.compute.map.lookup import Indexer, Indexing
from abut.compute.strips import Access, ChainForm, KernelChain, Strip, nested, row_at, strips
from abut.lang import Builder, Expr, Type, Variable, kernel, minimum, select


class Axes(NamedTuple):
    """Views list their kept axes, then their reduced ones, then the one that the lanes follow."""

    kept: int
    reduced: int
    reduces_lanes: bool
    lanes: int


class MapForm(NamedTuple):
    axes: Axes
    is_ragged: bool  # the last axis may end within a vector
    reduction: str
    access: Access  # of the source
    indexing: Indexing
    before: ChainForm
    after: ChainForm


def neutral(reduction: str, type: Type) -> float:
    """What a reduction of nothing gives."""
    if reduction in ("add", "multiply"):
        return float(reduction == "multiply")
    low = -math.inf if type.kind == "float" else -(1 << type.bits - 1) * (type.kind == "int")
    high = math.inf if type.kind == "float" else low + (1 << type.bits) - 1
    return low if reduction == "maximum" else high


class MapOperands:
    """The operands of a map-reduce, inside a kernel."""

    def __init__(self, k: Builder, form: MapForm) -> None:
        self.k, self._form = k, form
        self.lane_axis = form.axes.kept + form.axes.reduced
        self.source = k.reads("source", form.access.stored)
        self._target = k.writes("target", form.after.result.stored)
        self._prologue = KernelChain(k, "before", form.before, self.lane_axis)
        self._epilogue = KernelChain(k, "after", form.after, self.lane_axis)
        self.indexer = Indexer(k, form.indexing, self.source, self.lane_axis)
        self.combine, self.total_type = FUNCTIONS[form.reduction], form.before.result.type
        self._neutral = neutral(form.reduction, self.total_type)

    def reduced(self, position: list[Expr], stop: int) -> Iterator[list[Expr]]:
        return nested(self.k, self.source, position, stop)

    def element(self, strip: Strip, position: list[Expr]) -> Expr:
        row, offset = self.source.at(*position), self.indexer.offset(strip, position)
        value = strip.load_as(row, self._form.access, self.source, self.lane_axis, offset)
        return self._prologue.on(strip)(value, row_at(*position))

    def new_total(self) -> Variable:
        return self.k.variable(self._neutral, self.total_type.vector(self._form.axes.lanes))

    def add(self, total: Variable, strip: Strip, position: list[Expr]) -> None:
        value = self.element(strip, position)
        if strip.mask is not None and self._form.axes.reduces_lanes:
            value = select(strip.mask, value, self._neutral)
        total.value = self.combine(total.value, value)

    def finish(self, strip: Strip, position: list[Expr], value: Expr) -> None:
        strip.store(self._target.at(*position), self._epilogue.on(strip)(value, row_at(*position)))


@kernel
def map_reduce(k: Builder, form: MapForm) -> None:
    """A task is one position on the kept axes and `span` elements of the last axis."""
    work, axes = MapOperands(k, form), form.axes
    for *kept, part in k.tasks(axes.kept + 1):
        work.indexer.start(axes.lanes)
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), work.source.extent(work.lane_axis))
        if axes.reduces_lanes:
            total = work.new_total()
            for position in work.reduced(kept, work.lane_axis):
                for strip in strips(k, start, stop, axes.lanes, form.is_ragged):
                    work.add(total, strip, position)
            work.finish(Strip(k, part, 1), kept, total.value.fold(work.combine))
        else:
            for strip in strips(k, start, stop, axes.lanes, form.is_ragged):
                if axes.reduced:
                    total = work.new_total()
                    for position in work.reduced(kept, work.lane_axis):
                        work.add(total, strip, position)
                work.finish(strip, kept, total.value if axes.reduced else work.element(strip, kept))
        work.indexer.report()
