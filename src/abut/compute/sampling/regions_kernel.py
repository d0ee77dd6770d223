"""Pools bilinear samples from the bins of regions, as RoiAlign does."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from abut.compute.map.functions import FUNCTIONS
from abut.compute.map.lookup import Indexer, Indexing
from abut.compute.strips import Strip, strips
from abut.lang import INDEX, Builder, Expr, Type, fma, kernel, maximum, minimum, select

_MOST_SAMPLES = 1 << 20  # along a side of a bin. Only a region far beyond any image has more


class _Samples(NamedTuple):
    """The samples of one bin along one axis."""

    first: Expr  # the position of sample 0
    step: Expr
    samples: Expr
    start: Expr  # the samples from here
    stop: Expr  # up to here may be near enough to the image to count


def _bin_samples(
    k: Builder, origin: Expr, size: Expr, bins: Expr, number: Expr, extent: Expr
) -> _Samples:
    def to_index(x: Expr, most: Expr | int) -> Expr:
        """NaN fails the comparison, so only numbers that an index can hold are converted."""
        bound = most.cast(x.type) if isinstance(most, Expr) else float(most)
        return select(x > 0.0, minimum(x, bound), 0.0).cast(INDEX)

    length, samples = size / bins.cast(size.type), k.size("samples")
    count = select(samples > 0, samples, to_index(length.apply("ceil"), _MOST_SAMPLES))
    step = length / count.cast(size.type)
    first = origin + number.cast(size.type) * length + step * 0.5
    # The time must not grow with a region that lies mostly outside the image.
    start = select(step > 0.0, to_index((-2.0 - first) / step, count), 0)
    stop = select(step > 0.0, to_index((extent.cast(size.type) - first) / step + 2.0, count), count)
    return _Samples(first, step, count, start, stop)


def _cells(side: _Samples, sample: Expr, extent: Expr) -> tuple[Expr, list[tuple[Expr, Expr]]]:
    """Whether a sample counts, and the two cells that it lies between, each with its weight."""
    position = side.first + sample.cast(side.step.type) * side.step
    is_near = (position >= -1.0) & (position <= extent.cast(position.type))
    inside = select(position > 0.0, minimum(position, (extent - 1).cast(position.type)), 0.0)
    low = minimum(inside.cast(INDEX), extent - 1)
    share = inside - low.cast(position.type)
    return is_near, [(low, 1.0 - share), (minimum(low + 1, extent - 1), share)]


@kernel
def pool_regions(
    k: Builder, type: Type, lanes: int, is_ragged: bool, is_maximum: bool, indexing: Indexing
) -> None:
    """A task is one bin of one region, and `span` of its channels.

    The maximum is that of the weighted cells, not of the samples that they add up to.
    """
    source, target = k.reads("source", type), k.writes("target", type)
    regions, larger = k.reads("regions", type), FUNCTIONS["maximum"]
    indexer = Indexer(k, indexing, source, 2)
    for region, y, x, part in k.tasks(4):
        indexer.start(1)
        image = indexer.offset(Strip(k, k.constant(0, INDEX), 1), [region])
        left, top, width, height = (regions.at(region, field)[0] for field in range(4))
        down = _bin_samples(k, top, height, target.extent(1), y, source.extent(0))
        across = _bin_samples(k, left, width, target.extent(2), x, source.extent(1))
        samples = down.samples.cast(type) * across.samples.cast(type)
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), target.extent(3))
        for strip in strips(k, start, stop, lanes, is_ragged):
            total = k.variable(-math.inf if is_maximum else 0.0, type.vector(lanes))
            taken = k.variable(0.0, type)
            for row in k.range(down.start, down.stop):
                has_row, rows = _cells(down, row, source.extent(0))
                for column in k.range(across.start, across.stop):
                    has_column, columns = _cells(across, column, source.extent(1))
                    with k.when(has_row & has_column):
                        taken.value += 1.0
                        for (cell_y, weight), (cell_x, other) in itertools.product(rows, columns):
                            value = strip.load(source.at(cell_y, cell_x) + image)
                            if is_maximum:
                                total.value = larger(total.value, value * (weight * other))
                            else:
                                total.value = fma(value, weight * other, total.value)
            if is_maximum:  # a sample that does not count is 0
                is_whole = (taken.value >= samples) & (samples > 0.0)
                result = select(is_whole, total.value, maximum(total.value, 0.0))
            else:
                result = total.value * (1.0 / maximum(samples, 1.0))
            strip.store(target.at(region, y, x), result)
        indexer.report()
