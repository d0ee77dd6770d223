"""The transforms of Winograd convolution on a GPU. The products between them are a convolution.

A thread takes one channel of one patch. Images are (image, y, x, channel), and `points` is
(image, patch's row, patch's column, point, channel).
"""

from __future__ import annotations

import itertools

from abut.compute.strips import Fused, Fusion, Strip, row_at
from abut.compute.winograd.toom_cook import Patch, Transform
from abut.lang import Builder, Tensor, Value, kernel, maximum, minimum, select


@kernel
def spread(k: Builder, patch: Patch, before: Fusion) -> None:
    source, points = k.reads("source"), k.writes("points")
    prologue, (top, left) = Fused(k, "before", before, 3), k.sizes("padding", 2)
    for image, row, column, channel in k.tasks(4):
        strip = Strip(k, channel, 1)
        enter = prologue.on(strip)
        rows = _cells(source, 1, row * patch.down.outputs - top, patch.down)
        columns = _cells(source, 2, column * patch.across.outputs - left, patch.across)
        cells = [
            select(has_y & has_x, enter(strip.load(source.at(image, y, x)), Tensor.at), 0.0)
            for (y, has_y), (x, has_x) in itertools.product(rows, columns)
        ]
        values = itertools.chain.from_iterable(patch.apply(Transform.spread, cells.__getitem__))
        for point, value in enumerate(values):
            strip.store(points.at(image, row, column, point), value)


def _cells(
    source: Tensor, axis: int, first: Value, transform: Transform
) -> list[tuple[Value, Value]]:
    """Each position under a patch, and whether it is real. Padding stands on the nearest cell."""
    wanted = [first + step for step in range(transform.products)]
    nearest = [minimum(maximum(one, 0), source.extent(axis) - 1) for one in wanted]
    return [(near, near.equals(one)) for near, one in zip(nearest, wanted, strict=True)]


@kernel
def collect(k: Builder, patch: Patch, after: Fusion) -> None:
    points, target, epilogue = (
        k.reads("points"),
        k.writes("target", after.result.stored),
        Fused(k, "after", after, 3),
    )
    for image, row, column, channel in k.tasks(4):
        strip = Strip(k, channel, 1)
        leave = epilogue.on(strip)
        products = [strip.load(points.at(image, row, column, n)) for n in range(patch.points)]
        for down, values in enumerate(patch.apply(Transform.collect, products.__getitem__)):
            for across, value in enumerate(values):
                y, x = row * patch.down.outputs + down, column * patch.across.outputs + across
                with k.when((y < target.extent(1)) & (x < target.extent(2))):
                    strip.store(target.at(image, y, x), leave(value, row_at(image, y, x)))
