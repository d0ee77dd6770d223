"""The greedy choice of non-maximum suppression, which is serial and so too slow for NumPy."""

from __future__ import annotations

from abut.compute.strips import strips
from abut.lang import F32, I64, INDEX, U8, Builder, Expr, kernel, maximum, minimum, select


@kernel
def suppress(k: Builder, lanes: int) -> None:
    """A task takes the rows of `boxes` that `ranked` lists between two `bounds`, best first.

    A row is (low, low, high, high, area). Those that are chosen become columns of `kept`, until it
    is full, where each later one meets them a vector at a time. `chosen` starts as zeros.
    """
    boxes, columns = k.reads("boxes"), k.writes("kept")
    ranked, bounds = k.reads("ranked", I64).pointer, k.reads("bounds", I64).pointer
    chosen = k.writes("chosen", U8).pointer
    rows = [columns.at(row) for row in range(5)]
    for (task,) in k.tasks(1):
        first, stop = bounds[task].cast(INDEX), bounds[task + 1].cast(INDEX)
        kept = k.variable(0)
        for place in k.range(stop - first):
            k.leave(kept.value >= columns.extent(1))
            fields = boxes.at(ranked[first + place].cast(INDEX))
            box, worst = [fields[row] for row in range(5)], k.variable(0.0, F32.vector(lanes))
            for strip in strips(k, k.constant(0, INDEX), kept.value, lanes, True):
                overlap = _overlap(box, [strip.load(row) for row in rows])
                overlap = overlap if strip.mask is None else select(strip.mask, overlap, 0.0)
                worst.value = maximum(worst.value, overlap)
            with k.when(worst.value.fold(maximum) <= k.number("threshold")):
                for row, value in zip(rows, box, strict=True):
                    row[kept.value] = value
                chosen[first + place] = 1
                kept.value += 1


def _overlap(one: list[Expr], other: list[Expr]) -> Expr:
    """Intersection over union."""
    height, width = (
        maximum(minimum(one[axis + 2], other[axis + 2]) - maximum(one[axis], other[axis]), 0.0)
        for axis in (0, 1)
    )
    return height * width / (one[4] + other[4] - height * width)
