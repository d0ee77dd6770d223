"""Operators that read an image at positions that come from data, and what makes them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from abut.ir.errors import ShapeError, UnsupportedError
from abut.ir.formula import Symbol, apply, clamp, select
from abut.ir.operations import Chain, Lookup, MapReduce, Sample, Window
from abut.ir.sizes import derived, greatest
from abut.ir.spec import FLOAT32, INT32
from abut.ir.view import View
from abut.operators.checks import along, expect_choice, expect_rank, expect_shape, integers
from abut.operators.convolution import convolution
from abut.operators.indexing import indexed
from abut.operators.limits import check_pieces, check_shape
from abut.operators.registry import rule
from abut.operators.scope import Scope, channels_last, scalar
from abut.operators.windows import Geometry, pixels_first

_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_CUBIC_SLOPE = -0.75


class _Axis(NamedTuple):
    """One axis of an image that a grid samples."""

    extent: int
    margin: float  # how far the image's edges lie beyond the centres of its outermost pixels
    padding: str
    is_nearest: bool

    def sizes(self, like: View) -> list[View]:
        """The operands `half`, `period` and `last`, which the methods below take."""
        length = self.extent - 1 + int(2 * self.margin)
        numbers = (derived(operator.truediv, length, 2), greatest(2 * length, 1), self.extent - 1)
        return [scalar(x, like.dtype) for x in numbers]

    def position(self, coordinate: Symbol, half: Symbol, *others: Symbol) -> Symbol:
        """From -1 to 1 across the axis, to pixels."""
        found = (coordinate + 1) * half - self.margin
        return apply("round", found) if self.is_nearest else found

    def padded(self, position: Symbol, half: Symbol, period: Symbol, last: Symbol) -> Symbol:
        """Brings a position into the image, unless the padding is zeros."""
        if self.padding == "reflection":
            position += self.margin
            position = abs(position - period * apply("round", position / period)) - self.margin
        return position if self.padding == "zeros" else clamp(position, 0, last)

    def padded_position(self, coordinate: Symbol, *sizes: Symbol) -> Symbol:
        return self.padded(self.position(coordinate, *sizes), *sizes)


@rule("GridSample", folds=False)
def grid_sample(
    scope: Scope,
    x: View,
    grid: View,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> View:
    expect_choice("mode", mode, _TAPS)
    expect_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    expect_rank("the input", x, 3, 4, 5)
    expect_rank("the grid", grid, rank := len(x.shape))
    expect_shape("the grid", grid, (x.shape[0], *grid.shape[1:-1], rank - 2))
    target = scope.new((*x.shape[:2], *grid.shape[1:-1]), channels_last(rank), x.dtype)
    if target.size and not x.size:
        raise ShapeError(f"the input has shape {x.shape}, and so nothing to sample")
    margin = 0.0 if align_corners else 0.5
    axes = [_Axis(extent, margin, padding_mode, mode == "nearest") for extent in x.shape[2:]]
    coordinates = [grid.at(rank - 1, side) for side in reversed(range(rank - 2))]
    if rank != 4 or mode == "cubic" or (x.dtype, grid.dtype) != (FLOAT32, FLOAT32):
        _gather_samples(scope, target, x, coordinates, axes, mode)
        return target
    ys, xs = (
        scope.map(axis.padded_position, one, *axis.sizes(one))
        for axis, one in zip(axes, coordinates, strict=True)
    )
    made, read = pixels_first(target), pixels_first(x)
    scope.record(Sample(target=made, source=read, positions=(ys, xs), is_linear=mode != "nearest"))
    return target


def _gather_samples(
    scope: Scope, target: View, x: View, coordinates: list[View], axes: list[_Axis], mode: str
) -> None:
    """For any rank, mode and type: a weighted sum of gathered cells.

    The loops go over (image, the target's pixels, a tap for each axis, channel).
    """
    count, taps = len(axes), len(_TAPS[mode])
    shape = (*coordinates[0].shape, *[taps] * count, x.shape[1])
    cells, weights = list[View](), list[View]()
    for number, (axis, coordinate) in enumerate(zip(axes, coordinates, strict=True)):
        units = [n for n in range(count + 1, len(shape)) if n != count + 1 + number]
        for found, view in zip((cells, weights), _taps(scope, coordinate, axis, mode), strict=True):
            found.append(view.with_unit_axes(units).broadcast(shape))
    real = x.dtype if x.dtype.kind == "f" else weights[0].dtype

    def weighted(value: Symbol, *factors: Symbol) -> Symbol:
        weight = functools.reduce(Symbol.__mul__, factors)
        # What is read in the place of the padding must not show, even if it is infinite.
        return select(weight.equals(0), 0, value.cast(real) * weight.cast(real))

    made = target.transpose(channels_last(count + 2)).with_unit_axes(
        range(count + 1, 2 * count + 1)
    )
    source = indexed(x, range(2, count + 2), [0, *[None] * 2 * count, 1], shape)
    before, after = Chain.of(weighted, *weights), Chain.of(lambda total: total.cast(x.dtype))
    lookup = Lookup(tuple(cells))
    scope.record(MapReduce(target=made, source=source, lookup=lookup, before=before, after=after))


def _taps(scope: Scope, coordinates: View, axis: _Axis, mode: str) -> tuple[View, View]:
    """Along one more axis: the cells around each position, all in the image, and their weights."""

    def tap(coordinate: Symbol, offset: Symbol, *sizes: Symbol) -> tuple[Symbol, Symbol, Symbol]:
        position = axis.position(coordinate, *sizes)
        cell = apply("floor", position) + offset
        place = axis.padded(cell, *sizes)
        # NaN fails the comparisons, so only numbers that an index can hold are converted.
        is_inside = (place >= 0) & (place <= sizes[-1])
        return (
            is_inside,
            select(is_inside, place, 0),
            abs(position - apply("floor", position) - offset),
        )

    def weight(*inputs: Symbol) -> Symbol:
        is_inside, _, distance = tap(*inputs)
        near = (distance * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SLOPE
        share = select(distance <= 1, near, far) if mode == "cubic" else 1 - distance
        return select(is_inside & (distance <= 2), share, 0)

    offsets = View.of_constant(np.array(_TAPS[mode], coordinates.dtype))
    inputs = (coordinates.with_unit_axes([len(coordinates.shape)]), offsets, *axis.sizes(offsets))
    last = scalar(axis.extent - 1, INT32)  # which a float may have rounded up
    cells = scope.map(lambda *x: clamp(tap(*x[:-1])[1].cast(INT32), 0, x[-1]), *inputs, last)
    return cells, scope.map(weight, *inputs)


@rule("AffineGrid", known=(1,))
def affine_grid(scope: Scope, theta: View, size: View, *, align_corners: int = 0) -> View:
    sizes = integers(size)
    if (count := len(sizes) - 2) not in (2, 3):
        raise ShapeError(f"size is {sizes}; expected 4 or 5 numbers")
    expect_shape("theta", theta, (sizes[0], count, count + 1))
    check_shape(shape := (sizes[0], count, *sizes[2:]), 4)
    # Each coordinate is made as a plane, which is also how GridSample reads it best.
    columns = theta.with_unit_axes(range(3, count + 2))
    *factors, total = (columns.cut(2, range(n, n + 1)) for n in range(count + 1))
    for axis, factor in zip(range(count + 1, 1, -1), factors, strict=True):
        end = 1 if align_corners else 1 - 1 / max(shape[axis], 1)
        steps = View.of_constant(np.linspace(-end, end, shape[axis], dtype=theta.dtype))
        terms = (total, factor, along("the steps", steps, axis, shape))
        total = scope.map(lambda total, a, b: a * b + total, *terms)
    return pixels_first(total)


@rule("DeformConv", folds=False, keywords=Geometry._fields, limits="float32; two spatial axes")
def deformable(
    scope: Scope,
    x: View,
    weights: View,
    offsets: View,
    bias: View | None = None,
    mask: View | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **options: Any,
) -> View:
    """Samples a row of taps for each pixel of the result, and convolves those rows."""
    if x.dtype != FLOAT32 or len(x.shape) > 4:
        raise UnsupportedError(f"the input is {x.dtype}{list(x.shape)}; abut takes float32 images")
    expect_rank("the input", x, 4)
    expect_rank("the weight", weights, 4)
    (images, channels), groups = x.shape[:2], offset_group
    if groups < 1 or channels % groups:
        raise ShapeError(f"the input has shape {x.shape}; expected channels for {groups} groups")
    windows, extents = Geometry(**options).slide(x.shape, weights.shape[2:])
    pixels, taps, each = math.prod(extents), math.prod(weights.shape[2:]), channels // groups
    expect_shape("the offset", offsets, (images, groups * taps * 2, *extents))
    rows = scope.new((images, channels, pixels, taps), channels_last(4))
    shifts = scope.reshape(offsets, (images, groups, taps, 2, pixels)).transpose((0, 4, 2, 1, 3))
    check_pieces(groups)
    regular = _tap_positions(windows, extents)
    for number in range(groups):
        own = range(number * each, (number + 1) * each)
        ys, xs = (
            scope.map(Symbol.__add__, shifts.at(4, side).at(3, number), base)
            for side, base in enumerate(regular)
        )
        target, source = (pixels_first(view.cut(1, own)) for view in (rows, x))
        scope.record(Sample(target=target, source=source, positions=(ys, xs), is_linear=True))
    if mask is not None:
        expect_shape("the mask", mask, (images, groups * taps, *extents))
        factors = scope.reshape(mask, (images, groups, 1, taps, pixels)).transpose((0, 1, 2, 4, 3))
        split = rows.regroup((images, groups, each, pixels, taps))
        rows = scope.reshape(scope.map(Symbol.__mul__, split, factors), rows.shape)
    filters = scope.reshape(weights, (*weights.shape[:2], 1, taps))
    result = convolution(scope, rows, filters, bias, group=group)
    return result.regroup((*result.shape[:2], *extents))


def _tap_positions(windows: Sequence[Window], extents: Sequence[int]) -> list[View]:
    """The y and the x of each (pixel, tap) of an ordinary convolution."""
    places = np.indices(extents).reshape(2, -1, 1)
    taps = np.indices([window.size for window in windows]).reshape(2, 1, -1)
    return [
        View.of_constant(
            (place * window.stride + tap * window.dilation - window.before).astype(FLOAT32)
        )
        for window, place, tap in zip(windows, places, taps, strict=True)
    ]
