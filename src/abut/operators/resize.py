"""Resize: nearest, linear or cubic, with antialiasing or without, of any type."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from abut.ir.derived import entries
from abut.ir.errors import ModelError, ShapeError, UnsupportedError
from abut.ir.formula import Symbol, apply, clamp, select
from abut.ir.operations import NO_CHAIN, Chain, Lookup, MapReduce, Resample
from abut.ir.sizes import derived, is_open, mean
from abut.ir.spec import FLOAT32, Shape
from abut.ir.view import View
from abut.operators.checks import distinct_axes, expect_choice, integers
from abut.operators.folding import type_range
from abut.operators.indexing import gather, indexed
from abut.operators.limits import check_shape
from abut.operators.registry import rule
from abut.operators.resize_tables import COORDINATES, ROUNDINGS, Interpolation, ResizedAxis
from abut.operators.scope import Scope, channels_last, scalar
from abut.operators.views import repeated
from abut.operators.windows import pixels_first

_FEW_CHANNELS = 4


@rule("Resize", known=(1, 2, 3), folds=False)
def resize(
    scope: Scope,
    x: View,
    region: View | None = None,
    scales: View | None = None,
    sizes: View | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> View:
    expect_choice("mode", mode, ("nearest", "linear", "cubic"))
    expect_choice("coordinate_transformation_mode", coordinate_transformation_mode, COORDINATES)
    expect_choice("nearest_mode", nearest_mode, ROUNDINGS)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    chosen = distinct_axes(range(len(x.shape)) if axes is None else axes, len(x.shape))
    found = _axes(x, chosen, scales, sizes, keep_aspect_ratio_policy, region if crops else None)
    check_shape(shape := tuple(axis.new for axis in found), 8)
    if 0 in shape:
        return scope.new(shape, None, x.dtype)
    if shape == x.shape and not crops:
        return x  # whatever the scales, as in ONNX Runtime and in PyTorch, which exports such nodes
    if 0 in x.shape:
        raise ShapeError(f"the input has shape {x.shape}, and so nothing to resize to {shape}")

    options = (nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    method = Interpolation(mode, coordinate_transformation_mode, *options)
    counts = list(map(method.repeats, found))
    changed = {number: axis for number, axis in enumerate(found) if counts[number] != 1}
    if all(counts):
        result = repeated(scope, x, counts, interleaved=True)
    elif x.dtype == FLOAT32 and (mode == "nearest" or (mode == "linear" and not antialias)):
        result = _resampled(scope, x, method, found, changed)
    elif mode == "nearest":
        result = x
        for number, axis in reversed(changed.items()):
            result = gather(scope, result, method.neighbours(axis)[0].at(1, 0), axis=number)
    elif x.dtype.kind in "fiu":
        result = _filtered(scope, x, method, changed)
    else:
        raise UnsupportedError(f"the input is {x.dtype}, which abut cannot interpolate")
    for number, axis in enumerate(found if crops else ()):
        if not (mask := method.outside(axis)).is_constant or mask.values().any():
            mask = mask.with_unit_axes(range(1, len(shape) - number))
            fill = scalar(extrapolation_value)
            result = scope.map(
                lambda y, mask, fill: select(mask, fill.cast(x.dtype), y), result, mask, fill
            )
    return result


def _axes(
    x: View,
    axes: list[int],
    scales: View | None,
    sizes: View | None,
    policy: str,
    region: View | None,
) -> list[ResizedAxis]:
    """The old extent, new extent and scale of each axis. Scales are float32, as in ONNX Runtime."""
    expect_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    given = [view for view in (scales, sizes) if view is not None and view.size]
    if len(given) != 1 or given[0].size != len(axes):
        raise ModelError(f"expected either scales or sizes, one for each of {len(axes)} axes")
    old = [x.shape[axis] for axis in axes]
    if given[0] is scales:
        factors = list(entries(scales).flat)
        new = list(map(_scaled, old, factors))
    else:
        new = integers(given[0])
        factors = [derived(_ratio, *pair) for pair in zip(new, old, strict=True)]
        if policy != "stretch":
            factors = [derived(min if policy == "not_larger" else max, *factors, factors[0])] * len(
                axes
            )
            new = [derived(_product, extent, factors[0], 0.5, low=0) for extent in old]
    bounds = [0.0] * len(axes) + [1.0] * len(axes)
    if region is not None and len(bounds := region.values().ravel().tolist()) != 2 * len(axes):
        raise ModelError(f"roi is {bounds}; expected a start and an end for {len(axes)} axes")
    found = [ResizedAxis(extent, extent, 1.0, True) for extent in x.shape]
    is_exact = given[0] is sizes and policy == "stretch"
    for n, axis in enumerate(axes):
        ends = (bounds[n], bounds[len(axes) + n])
        found[axis] = ResizedAxis(x.shape[axis], new[n], factors[n], is_exact, ends)
    return found


def _scaled(extent: int, factor: float) -> int:
    is_whole = not is_open([factor]) and 0 < factor < 2**31 and factor % 1 == 0
    if is_whole and extent * int(factor) <= 2**24:
        return extent * int(factor)
    new: int = derived(_product, extent, factor, 0.0, low=0)
    return new


def _product(extent: int, factor: float, extra: float) -> int:
    if not extra and not 0 < factor < 2**31:
        raise ModelError(f"scales has {factor}; expected positive numbers")
    return math.floor(np.float32(extent) * np.float32(factor) + np.float32(extra))


def _ratio(new: int, old: int) -> float:
    return float(np.float32(new) / np.float32(max(old, 1)))


def _resampled(
    scope: Scope,
    x: View,
    method: Interpolation,
    axes: Sequence[ResizedAxis],
    changed: Mapping[int, ResizedAxis],
) -> View:
    is_linear = method.mode == "linear"

    def record(target: View, source: View, down: ResizedAxis, across: ResizedAxis) -> None:
        tables = (method.neighbours(down), method.neighbours(across))
        scope.record(Resample(target=target, source=source, neighbours=tables, is_linear=is_linear))

    if len(axes) == 4 and min(changed) >= 2:
        result, source, target = _images(scope, x, tuple(axis.new for axis in axes))
        record(target, source, *axes[2:])
        return result
    for number, axis in changed.items():
        # What lies innermost in memory stays so, since vectors go along it.
        order = x.order()
        sizes, place = x.transpose(order).shape, order.index(number)
        outer, inner = math.prod(sizes[:place]), math.prod(sizes[place + 1 :])
        source = scope.reshape(x.transpose(order), (outer, 1, axis.old, inner))
        x = scope.new((*x.shape[:number], axis.new, *x.shape[number + 1 :]), order)
        target = x.transpose(order).regroup((outer, 1, axis.new, inner))
        record(target, source, ResizedAxis(1, 1, 1.0, True), axis)
    return x


def _images(scope: Scope, x: View, shape: Shape) -> tuple[View, View, View]:
    """Makes the result. Gives it, and then the input and the result with their channels last.

    An input with a few planar channels stays planar: each plane counts as an image of one channel.
    """
    planes = x.reshape((x.shape[0] * x.shape[1], *x.shape[2:], 1))
    if planes is not None and mean(x.shape[1]) <= _FEW_CHANNELS and x.is_contiguous_along(3):
        result = scope.new(shape)
        return result, planes, result.regroup((planes.shape[0], *shape[2:], 1))
    result = scope.new(shape, channels_last(4))
    return result, pixels_first(x), pixels_first(result)


def _filtered(
    scope: Scope, x: View, how: Interpolation, changed: Mapping[int, ResizedAxis]
) -> View:
    """One axis after another, each as a weighted sum of gathered cells."""
    dtype, real = x.dtype, np.promote_types(x.dtype, FLOAT32)
    # Vectors are gathered along the innermost axis, so that goes when the tensor is smallest.
    ordered = [axis for axis in x.order() if axis in changed]
    is_growing = math.prod(mean(axis.new) / mean(axis.old) for axis in changed.values()) > 1
    ordered = ordered[::-1] if is_growing else ordered

    def weighted(value: Symbol, weight: Symbol) -> Symbol:
        return select(weight.equals(0), 0, value.cast(real) * weight)

    for axis in ordered:
        cells, weights = how.taps(changed[axis], real)
        after = NO_CHAIN
        if axis == ordered[-1] and dtype != real:
            after = Chain.of(functools.partial(_stored, dtype=dtype, how=how))
        shape = (*x.shape[:axis], cells.shape[0], *x.shape[axis + 1 :])
        target, loops = scope.new(shape, x.order(), after.dtype(real)), (cells.shape[1], *shape)
        units = [other for other in range(1, len(loops)) if other != axis + 1]
        tables = (
            table.transpose((1, 0)).with_unit_axes(units).broadcast(loops)
            for table in (cells, weights)
        )
        places = [None, *(None if other == axis else other for other in range(len(shape)))]
        scope.record(
            MapReduce(
                target=target.with_unit_axes([0]),
                source=indexed(x, [axis], places, loops),
                lookup=Lookup((next(tables),)),
                before=Chain.of(weighted, next(tables)),
                after=after,
            )
        )
        x = target
    return x


def _stored(total: Symbol, dtype: np.dtype[np.integer], how: Interpolation) -> Symbol:
    """ONNX Runtime drops the fraction of a plain linear blend, and rounds any other."""
    if how.mode == "cubic" or how.antialiases:
        total = apply("round", total)
    else:
        total += select(
            total < 0, -1e-4, total.like(1e-4)
        )  # a whole number may have come out short
    return clamp(total, *type_range(dtype)).cast(dtype)
