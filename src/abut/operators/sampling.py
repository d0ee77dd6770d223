"""Operators that read an image at positions that come from data, and what makes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Formula, Symbol, apply
from abut.ir.network import Node
from abut.ir.operations import Sample, Window
from abut.ir.spec import FLOAT32
from abut.ir.view import View
from abut.operators.convolution import convolution
from abut.operators.elementwise import clamp
from abut.operators.limits import check_pieces, check_shape
from abut.operators.registry import along, cut, expect_rank, expect_shape, integers, rule
from abut.operators.scope import Scope, scalar
from abut.operators.views import with_unit_axes
from abut.operators.windows import pixels_first, slide

_ADD, _MULTIPLY = Formula.of(Symbol.__add__, 2), Formula.of(Symbol.__mul__, 2)


def _is_planar(node: Node) -> bool:
    grid, is_cubic = node.reads()[1], node.attributes.get("mode") in ("cubic", "bicubic")
    return (node.data.rank or grid.rank or 4) == 4 and grid.dtype == FLOAT32 and not is_cubic


@rule("GridSample", accepts=_is_planar, limits="two spatial axes; linear or nearest")
def grid_sample(scope: Scope, node: Node, x: View, grid: View) -> View:
    mode = node.attributes.get("mode", "linear")
    if mode not in ("linear", "bilinear", "nearest"):
        raise ModelError(f"mode is {mode!r}; expected linear, nearest or cubic")
    expect_rank("the input", x, 4)
    expect_rank("the grid", grid, 4)
    expect_shape("the grid", grid, (x.shape[0], *grid.shape[1:3], 2))
    target = scope.new_image((*x.shape[:2], *grid.shape[1:3]))
    if target.size and not x.size:
        raise ShapeError(f"the input has shape {x.shape}, and so nothing to sample")
    xs, ys = (cut(grid, 3, range(side, side + 1)).transpose(range(3)) for side in (0, 1))
    positions = (_in_pixels(scope, node, ys, x.shape[2]), _in_pixels(scope, node, xs, x.shape[3]))
    scope.record(
        Sample(
            target=pixels_first(target),
            source=pixels_first(x),
            positions=positions,
            is_linear=mode != "nearest",
        )
    )
    return target


def _in_pixels(scope: Scope, node: Node, coordinates: View, extent: int) -> View:
    """From -1 to 1 across an axis to positions on it, which any padding but zeros keeps inside."""
    padding = node.attributes.get("padding_mode", "zeros")
    if padding not in ("zeros", "border", "reflection"):
        raise ModelError(f"padding_mode is {padding!r}; expected zeros, border or reflection")
    # How far the image's edges lie beyond the centres of its outermost pixels.
    margin = 0.0 if node.attributes.get("align_corners") else 0.5
    length = extent - 1 + 2 * margin

    def position(coordinate: Symbol, half: Symbol, period: Symbol, last: Symbol) -> Symbol:
        found = (coordinate + 1) * half - margin
        if node.attributes.get("mode") == "nearest":
            found = apply("round", found)
        if padding == "reflection":
            found += margin
            found = apply("abs", found - period * apply("round", found / period)) - margin
        return found if padding == "zeros" else clamp(found, 0, last)

    sizes = map(scalar, (length / 2, max(2 * length, 1), extent - 1))
    return scope.apply(Formula.of(position, 4), [coordinates, *sizes])


@rule("AffineGrid", known=(1,))
def affine_grid(scope: Scope, node: Node, theta: View, size: View) -> View:
    sizes = integers(size)
    if (count := len(sizes) - 2) not in (2, 3):
        raise ShapeError(f"size is {sizes}; expected 4 or 5 numbers")
    expect_shape("theta", theta, (sizes[0], count, count + 1))
    check_shape(shape := (sizes[0], count, *sizes[2:]), 4)
    # Each coordinate is made as a plane, which is also how GridSample reads it best.
    columns = with_unit_axes(theta, list(range(3, count + 2)))
    *factors, total = (cut(columns, 2, range(n, n + 1)) for n in range(count + 1))
    for axis, factor in zip(range(count + 1, 1, -1), factors, strict=True):
        end = 1 if node.attributes.get("align_corners") else 1 - 1 / max(shape[axis], 1)
        steps = View.of_constant(np.linspace(-end, end, shape[axis], dtype=FLOAT32))
        terms = [total, factor, along("the steps", steps, axis, shape)]
        total = scope.apply(Formula.of(lambda total, a, b: a * b + total, 3), terms)
    return pixels_first(total)


@rule("DeformConv", accepts=lambda node: (node.data.rank or 4) == 4, limits="two spatial axes")
def deformable(
    scope: Scope,
    node: Node,
    x: View,
    weights: View,
    offsets: View,
    bias: View | None = None,
    mask: View | None = None,
) -> View:
    """Samples a row of taps for each pixel of the result, and convolves those rows."""
    expect_rank("the input", x, 4)
    expect_rank("the weight", weights, 4)
    (images, channels), groups = x.shape[:2], node.attributes.get("offset_group", 1)
    if groups < 1 or channels % groups:
        raise ShapeError(f"the input has shape {x.shape}; expected channels for {groups} groups")
    plain = replace(node, op="Conv", attributes={"group": node.attributes.get("group", 1)})
    windows, extents = slide(replace(node, op="Conv"), x.shape, weights.shape[2:])
    pixels, taps, each = math.prod(extents), math.prod(weights.shape[2:]), channels // groups
    expect_shape("the offset", offsets, (images, groups * taps * 2, *extents))
    rows = scope.new_image((images, channels, pixels, taps))
    shifts = scope.reshape(offsets, (images, groups, taps, 2, pixels)).transpose((0, 4, 2, 1, 3))
    check_pieces(groups)
    regular = _tap_positions(windows, extents)
    for group in range(groups):
        own = range(group * each, (group + 1) * each)
        pair = (shifts.window((0, 0, 0, group, n), (*shifts.shape[:3], 1, 1)) for n in (0, 1))
        ys, xs = (
            scope.apply(_ADD, [shift.transpose(range(3)), base])
            for shift, base in zip(pair, regular, strict=True)
        )
        target, source = (pixels_first(cut(view, 1, own)) for view in (rows, x))
        scope.record(Sample(target=target, source=source, positions=(ys, xs), is_linear=True))
    if mask is not None:
        expect_shape("the mask", mask, (images, groups * taps, *extents))
        factors = scope.reshape(mask, (images, groups, 1, taps, pixels)).transpose((0, 1, 2, 4, 3))
        split = rows.regroup((images, groups, each, pixels, taps))
        rows = scope.reshape(scope.apply(_MULTIPLY, [split, factors]), rows.shape)
    filters = scope.reshape(weights, (*weights.shape[:2], 1, taps))
    result = convolution(scope, plain, rows, filters, bias)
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
