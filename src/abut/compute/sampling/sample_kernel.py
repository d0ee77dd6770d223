"""Reads channels-last images at positions that are known only at run time."""

from __future__ import annotations

from typing import NamedTuple

from abut.compute.sampling.runs import pixel_runs
from abut.compute.strips import strips
from abut.lang import F32, INDEX, Builder, Expr, fma, kernel, maximum, minimum, select


class _Cell(NamedTuple):
    place: Expr  # always inside the image, so that it is safe to read
    is_inside: Expr  # or else what is read there counts as zero
    share: Expr


def _cells(position: Expr, extent: Expr) -> list[_Cell]:
    """The two cells that a position lies between."""
    # NaN fails the comparison, so only numbers that an index can hold are converted.
    position = select(position > -2.0, minimum(position, extent.cast(F32)), -2.0)
    floor = position.apply("floor")
    first, share = floor.cast(INDEX), position - floor
    cells = []
    for index, weight in ((first, 1.0 - share), (first + 1, share)):
        safe = minimum(maximum(index, 0), extent - 1)
        cells.append(_Cell(safe, safe.equals(index), weight))
    return cells


@kernel
def sample(k: Builder, lanes: int, is_ragged: bool, is_linear: bool) -> None:
    """A task is `pixels` neighbours in a row of the target, and `span` of their channels."""
    source, target = k.reads("source"), k.writes("target")
    ys, xs, sides = k.reads("ys"), k.reads("xs"), 2 if is_linear else 1
    for image, y, run, channels in pixel_runs(k, target):
        for x in k.range(*run):
            rows = _cells(ys.at(image, y, x)[0], source.extent(1))[:sides]
            columns = _cells(xs.at(image, y, x)[0], source.extent(2))[:sides]
            corners = [
                (
                    source.at(image, row.place, column.place),
                    row.is_inside & column.is_inside,
                    row.share * column.share,
                )
                for row in rows
                for column in columns
            ]
            for strip in strips(k, *channels, lanes, is_ragged):
                total = None
                for address, is_inside, share in corners:
                    value = select(is_inside, strip.load(address), 0.0)
                    total = value * share if total is None else fma(value, share, total)
                assert total is not None
                strip.store(target.at(image, y, x), total)
