"""Elementwise arithmetic and reductions, on views of any rank and strides."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from abut.kernels.functions import FUNCTIONS
from abut.kernels.strips import Access, Fused, Fusion, Strip, row_at, strips
from abut.lang import F32, Builder, Type, Value, kernel, minimum, select

NEUTRAL = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}


class Axes(NamedTuple):
    """Views list their kept axes, then their reduced ones, then the one that the lanes follow."""

    kept: int
    reduced: int
    reduces_lanes: bool
    lanes: int


@kernel
def sweep(
    k: Builder,
    axes: Axes,
    reduction: str,
    access: Access,
    result: Type,
    before: Fusion,
    after: Fusion,
) -> None:
    """A task is one position on the kept axes and `span` elements of the last axis."""
    lane_axis = axes.kept + axes.reduced
    source, target = k.reads("source", access.type), k.writes("target", result)
    prologue, epilogue = Fused(k, "before", before, lane_axis), Fused(k, "after", after, lane_axis)
    combine, neutral = FUNCTIONS[reduction], NEUTRAL[reduction]

    def element(strip: Strip, position: list[Value]) -> Value:
        row = source.at(*position)
        value = strip.load_spaced(row, access.spacing, lambda: source.stride(lane_axis))
        return prologue.on(strip)(value, row_at(*position))

    def reduced(position: list[Value]) -> Iterator[list[Value]]:
        if len(position) == lane_axis:
            yield position
            return
        for index in k.range(source.extent(len(position))):
            yield from reduced([*position, index])

    def finish(strip: Strip, position: list[Value], value: Value) -> None:
        strip.store(target.at(*position), epilogue.on(strip)(value, row_at(*position)))

    for *kept, part in k.tasks(axes.kept + 1):
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), source.extent(lane_axis))
        if axes.reduces_lanes:
            total = k.variable(neutral, F32.vector(axes.lanes))
            for position in reduced(kept):
                for strip in strips(k, start, stop, axes.lanes, axes.lanes > 1):
                    value = element(strip, position)
                    value = value if strip.mask is None else select(strip.mask, value, neutral)
                    total.value = combine(total.value, value)
            finish(Strip(k, part, 1), kept, total.value.fold(combine))
            continue
        for strip in strips(k, start, stop, axes.lanes, axes.lanes > 1):
            if axes.reduced:
                total = k.variable(neutral, F32.vector(axes.lanes))
                for position in reduced(kept):
                    total.value = combine(total.value, element(strip, position))
            finish(strip, kept, total.value if axes.reduced else element(strip, kept))
