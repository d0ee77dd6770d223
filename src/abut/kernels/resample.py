"""Nearest and linear resizing of channels-last images."""

from __future__ import annotations

from abut.kernels.strips import strips
from abut.lang import I32, INDEX, Builder, Value, fma, kernel, minimum, select


@kernel
def resample(k: Builder, lanes: int, is_ragged: bool, is_linear: bool) -> None:
    """Per target y and x, `cells` holds the two source cells, and `shares` the second's weight."""
    source, target = k.reads("source"), k.writes("target")
    cells = [k.reads(f"{axis}_cells", I32) for axis in "yx"]
    shares = [k.reads(f"{axis}_shares") for axis in "yx"]

    def blend(first: Value, second: Value, share: Value) -> Value:
        return fma(second, share, first * (1.0 - share))

    for image, y, x, part in k.tasks(4):
        sides = range(2 if is_linear else 1)
        ys = [cells[0].at(y)[side].cast(INDEX) for side in sides]
        xs = [cells[1].at(x)[side].cast(INDEX) for side in sides]
        corners = [source.at(image, row, column) for row in ys for column in xs]
        if is_linear:
            # With a share of 0 both cells are the same one. Half of each keeps an infinity, which
            # a product with 0 would turn into NaN.
            down, across = (
                select(share.equals(0.0), 0.5, share)
                for share in (shares[0].pointer[y], shares[1].pointer[x])
            )
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), target.extent(3))
        for strip in strips(k, start, stop, lanes, is_ragged):
            values = [strip.load(corner) for corner in corners]
            if is_linear:
                upper, lower = (
                    blend(values[0], values[1], across),
                    blend(values[2], values[3], across),
                )
                values = [blend(upper, lower, down)]
            strip.store(target.at(image, y, x), values[0])
