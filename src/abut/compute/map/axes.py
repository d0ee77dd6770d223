"""The loops of a kernel that walks several views of one shape together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from abut.ir.sizes import always
from abut.ir.spec import Shape
from abut.ir.view import View, merge_axes


class Axis(NamedTuple):
    extent: int
    strides: Shape  # one for each view


def loop_axes(views: Sequence[View], order: Sequence[int]) -> list[Axis]:
    """The axes in `order`, less unit ones, and with those that are evenly spaced made one."""
    ordered = [view.transpose(order) for view in views]
    shape, strides = ordered[0].shape, [view.strides for view in ordered]
    if 0 in shape:  # merging would lose an empty axis among its neighbours
        return [
            axis
            for axis in map(Axis, shape, zip(*strides, strict=True))
            if not always(axis.extent, 1)
        ]
    return [Axis(*axis) for axis in merge_axes(shape, strides)]


def arrange(views: Sequence[View], axes: Sequence[Axis]) -> list[View]:
    shape = [axis.extent for axis in axes]
    return [
        view.restride(shape, [axis.strides[number] for axis in axes])
        for number, view in enumerate(views)
    ]


def with_indexed_axes(view: View, whole: View, count: int) -> View:
    """`view`, followed by the last `count` axes of `whole`, on which a lookup picks positions."""
    first = len(whole.shape) - count
    return view.restride(view.shape + whole.shape[first:], view.strides + whole.strides[first:])
