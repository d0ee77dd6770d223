"""The greedy choice of non-maximum suppression, which is serial and so too slow for NumPy."""

from __future__ import annotations

from abut.kernels.strips import strips
from abut.lang import F32, INDEX, U8, Builder, Value, kernel, maximum, minimum, select


@kernel
def suppress(k: Builder, lanes: int) -> None:
    """`boxes` is (low, low, high, high, area) by box, best first; `chosen` starts as zeros.

    The boxes that are kept move to the front, where each later one meets them a vector at a time.
    """
    boxes, chosen = k.writes("boxes"), k.writes("chosen", U8).pointer
    rows = [boxes.at(row) for row in range(5)]
    for _ in k.tasks(1):
        kept = k.variable(0)
        for number in k.range(boxes.extent(1)):
            k.leave(kept.value >= k.size("most"))
            box, worst = [row[number] for row in rows], k.variable(0.0, F32.vector(lanes))
            for strip in strips(k, k.constant(0, INDEX), kept.value, lanes, True):
                overlap = _overlap(box, [strip.load(row) for row in rows])
                overlap = overlap if strip.mask is None else select(strip.mask, overlap, 0.0)
                worst.value = maximum(worst.value, overlap)
            with k.when(worst.value.fold(maximum) <= k.number("threshold")):
                for row, value in zip(rows, box, strict=True):
                    row[kept.value] = value
                chosen[number] = 1
                kept.value += 1


def _overlap(one: list[Value], other: list[Value]) -> Value:
    """Intersection over union."""
    height, width = (
        maximum(minimum(one[axis + 2], other[axis + 2]) - maximum(one[axis], other[axis]), 0.0)
        for axis in (0, 1)
    )
    return height * width / (one[4] + other[4] - height * width)
