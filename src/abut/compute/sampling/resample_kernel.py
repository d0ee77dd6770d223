"""Nearest and linear resizing of channels-last images."""

from __future__ import annotations

from collections.abc import Callable

from abut.compute.map.functions import evaluate
from abut.compute.sampling.runs import pixel_runs
from abut.compute.strips import ChainForm, Strip, strips
from abut.lang import I32, INDEX, Builder, Expr, fma, kernel


@kernel
def resample(
    k: Builder, lanes: int, is_ragged: bool, is_linear: bool, before: ChainForm, after: ChainForm
) -> None:
    """A task is a `run` of pixels in a row, and a `span` of their channels.

    For each target y and x, `cells` holds the two source cells, and `shares` the second's weight.
    One lane is for images of one channel. `before` and `after` are at most casts.
    """
    source, target = k.reads("source", before.passing), k.writes("target", after.result.stored)

    def neighbours(axis: str, position: Expr) -> list[Expr]:
        cells = k.reads(f"{axis}_cells", I32).at(position)
        return [cells[side].cast(INDEX) for side in range(2 if is_linear else 1)]

    def blender(axis: str, position: Expr) -> Callable[..., Expr]:
        if not is_linear:
            return lambda only: only
        share = k.reads(f"{axis}_shares").pointer[position]
        rest = 1.0 - share
        return lambda first, second: fma(second, share, first * rest)

    for image, y, run, channels in pixel_runs(k, target):
        rows, down = [source.at(image, row) for row in neighbours("y", y)], blender("y", y)
        for x in k.range(*run):
            offsets = [column * source.stride(2) for column in neighbours("x", x)]
            across, lone = blender("x", x), Strip(k, k.constant(0, INDEX), 1)
            for strip in strips(k, *channels, lanes, is_ragged) if lanes > 1 else [lone]:
                cells = [[strip.load(row + one) for one in offsets] for row in rows]
                lines = (across(*(evaluate(before.formula, [x]) for x in row)) for row in cells)
                strip.store(target.at(image, y, x), evaluate(after.formula, [down(*lines)]))
