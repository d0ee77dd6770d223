"""Resize: nearest, linear or cubic, with antialiasing or without, of any type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from abut.ir.errors import ModelError, ShapeError, UnsupportedError
from abut.ir.formula import Symbol, apply, clamp, select
from abut.ir.operations import NO_CHAIN, Chain, Lookup, Resample, Sweep
from abut.ir.spec import FLOAT32, INT32, Array, Shape
from abut.ir.view import View
from abut.operators.checks import distinct_axes, expect_choice, integers
from abut.operators.folding import type_range
from abut.operators.indexing import gather, indexed
from abut.operators.limits import check_shape
from abut.operators.registry import rule
from abut.operators.scope import Scope, channels_last, scalar
from abut.operators.views import repeated
from abut.operators.windows import pixels_first

_FEW_CHANNELS = 4


class _Axis(NamedTuple):
    old: int
    new: int
    scale: np.float32
    is_exact: bool  # the scale stands for new / old
    region: tuple[float, float] = (0.0, 1.0)

    def shrunk(self, x: Array) -> Array:
        """Divides by the scale: in float32 as other runtimes do, or else so that ties are exact."""
        return x * self.old / self.new if x.dtype != FLOAT32 and self.is_exact else x / self.scale


def _cropped(x: Array, axis: _Axis) -> Array:
    (start, end), last = axis.region, axis.old - 1
    if axis.new == 1:
        return x + 0.5 * (start + end) * last
    return start * last + x * (end - start) * last / (axis.new - 1)


# From target cells to source positions.
_COORDINATES: dict[str, Callable[[Array, _Axis], Array]] = {
    "asymmetric": lambda x, axis: axis.shrunk(x),
    "half_pixel": lambda x, axis: axis.shrunk(x + 0.5) - 0.5,
    "pytorch_half_pixel": lambda x, axis: axis.shrunk(x + 0.5) - 0.5 if axis.new > 1 else x,
    "tf_half_pixel_for_nn": lambda x, axis: axis.shrunk(x + 0.5),
    "align_corners": lambda x, axis: x * (axis.old - 1) / max(axis.new - 1, 1),
    "half_pixel_symmetric": lambda x, axis: (
        axis.shrunk(x + 0.5 - axis.new / 2) + (axis.old - 1) / 2
    ),
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Array, _Axis], Array]] = {
    "round_prefer_floor": lambda x, axis: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x, axis: np.floor(x + 0.5),
    "floor": lambda x, axis: np.floor(x),
    "ceil": lambda x, axis: np.ceil(x),
    "simple": lambda x, axis: np.ceil(x) if axis.scale < 1 else np.floor(x),
}


class _Filter(NamedTuple):
    is_cubic: bool
    slope: float
    antialiases: bool
    excludes_outside: bool

    def taps(self, positions: Array, axis: _Axis) -> tuple[Array, Array]:
        """For each position, a row of source cells and a row of their weights."""
        squeeze = min(float(axis.scale), 1.0) if self.antialiases else 1.0
        reach = math.ceil((2 if self.is_cubic else 1) / squeeze)
        check_shape((axis.new, 2 * reach), 64)
        cells = np.floor(positions)[:, None] + np.arange(1 - reach, reach + 1)
        distance = abs(cells - positions[:, None]) * squeeze
        weights = np.maximum(1 - distance, 0)
        if self.is_cubic:
            near = ((self.slope + 2) * distance - (self.slope + 3)) * distance**2 + 1
            far = (((distance - 5) * distance + 8) * distance - 4) * self.slope
            weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
        if self.excludes_outside:
            weights *= (cells >= 0) & (cells < axis.old)
        totals = weights.sum(1, keepdims=True)
        return cells.clip(0, axis.old - 1), weights / np.where(totals == 0, 1, totals)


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
    expect_choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    expect_choice("nearest_mode", nearest_mode, _ROUNDINGS)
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

    def positions_of(axis: _Axis) -> Array:
        is_wide = (mode == "nearest" and axis.is_exact) or max(axis.old, axis.new) >= 2**23
        cells = np.arange(axis.new, dtype=np.float64 if is_wide else FLOAT32)
        if axis.scale == 1 and axis.old == axis.new and axis.region == (0, 1):
            return cells
        return _COORDINATES[coordinate_transformation_mode](cells, axis)

    with np.errstate(all="ignore"):
        positions = [np.nan_to_num(positions_of(axis)).clip(-(2**30), 2**30) for axis in found]
    pairs = list(zip(positions, found, strict=True))
    if mode == "nearest":
        cells = [_ROUNDINGS[nearest_mode](*pair).clip(0, pair[1].old - 1) for pair in pairs]
        result = _nearest(scope, x, cells)
    elif mode == "linear" and not antialias and x.dtype == FLOAT32:
        result = _resampled(scope, x, [one.clip(0, axis.old - 1) for one, axis in pairs])
    elif x.dtype.kind not in "fiu":
        raise UnsupportedError(f"the input is {x.dtype}, which abut cannot interpolate")
    else:
        how = _Filter(mode == "cubic", cubic_coeff_a, bool(antialias), bool(exclude_outside))
        result = _filtered(scope, x, pairs, how)
    for number, (one, axis) in enumerate(pairs if crops else ()):
        if (is_outside := (one < 0) | (one > axis.old - 1)).any():
            mask = View.of_constant(is_outside).with_unit_axes(range(1, len(shape) - number))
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
) -> list[_Axis]:
    """Scales are float32, as in ONNX Runtime."""
    expect_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    given = [view for view in (scales, sizes) if view is not None and view.size]
    if len(given) != 1 or given[0].size != len(axes):
        raise ModelError(f"expected either scales or sizes, one for each of {len(axes)} axes")
    old = np.array([x.shape[axis] for axis in axes], FLOAT32)
    if given[0] is scales:
        factors = scales.values().ravel()
        if not np.all((factors > 0) & (factors < 2**31)):
            raise ModelError(f"scales is {factors.tolist()}; expected positive numbers")
        new = np.floor(old * factors).tolist()
    else:
        factors = np.array(new := integers(given[0]), FLOAT32) / np.maximum(old, 1)
        if policy != "stretch":
            factors[:] = (min if policy == "not_larger" else max)(factors)
            new = np.floor(old * factors + 0.5).tolist()
    bounds = [0.0] * len(axes) + [1.0] * len(axes)
    if region is not None and len(bounds := region.values().ravel().tolist()) != 2 * len(axes):
        raise ModelError(f"roi is {bounds}; expected a start and an end for {len(axes)} axes")
    found = [_Axis(extent, extent, np.float32(1), True) for extent in x.shape]
    is_exact = given[0] is sizes and policy == "stretch"
    for n, axis in enumerate(axes):
        ends = (bounds[n], bounds[len(axes) + n])
        found[axis] = _Axis(x.shape[axis], int(new[n]), factors[n], is_exact, ends)
    return found


def _changed(x: View, positions: Sequence[Array]) -> list[int]:
    pairs = enumerate(zip(positions, x.shape, strict=True))
    return [axis for axis, (one, old) in pairs if not np.array_equal(one, np.arange(old))]


def _nearest(scope: Scope, x: View, cells: Sequence[Array]) -> View:
    counts = [len(one) // old for one, old in zip(cells, x.shape, strict=True)]
    if all(map(np.array_equal, cells, map(np.repeat, map(np.arange, x.shape), counts))):
        return repeated(scope, x, counts, interleaved=True)
    if x.dtype == FLOAT32:
        return _resampled(scope, x, cells)
    for axis in reversed(_changed(x, cells)):
        x = gather(scope, x, View.of_constant(cells[axis].astype(INT32)), axis=axis)
    return x


def _resampled(scope: Scope, x: View, positions: Sequence[Array]) -> View:
    changed, shape = _changed(x, positions), tuple(map(len, positions))
    if len(shape) == 4 and changed and changed[0] >= 2:
        return _resize_image(scope, x, shape, (positions[2], positions[3]))
    for axis in changed:
        # What lies innermost in memory stays so, since vectors go along it.
        order = x.order()
        sizes, place = x.transpose(order).shape, order.index(axis)
        outer, inner = math.prod(sizes[:place]), math.prod(sizes[place + 1 :])
        source = scope.reshape(x.transpose(order), (outer, 1, x.shape[axis], inner))
        x = scope.new((*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]), order)
        target = x.transpose(order).regroup((outer, 1, shape[axis], inner))
        scope.record(
            Resample(target=target, source=source, positions=(np.zeros(1), positions[axis]))
        )
    return x


def _resize_image(scope: Scope, x: View, shape: Shape, positions: tuple[Array, Array]) -> View:
    """A few channels that lie in planes stay so, as images of one channel each."""
    planes = x.reshape((x.shape[0] * x.shape[1], *x.shape[2:], 1))
    if planes is not None and x.shape[1] <= _FEW_CHANNELS and x.is_contiguous_along(3):
        result = scope.new(shape)
        source, target = planes, result.regroup((planes.shape[0], *shape[2:], 1))
    else:
        result = scope.new(shape, channels_last(4))
        source, target = pixels_first(x), pixels_first(result)
    scope.record(Resample(target=target, source=source, positions=positions))
    return result


def _filtered(scope: Scope, x: View, pairs: Sequence[tuple[Array, _Axis]], how: _Filter) -> View:
    """One axis after another, each as a weighted sum of gathered cells."""
    dtype, real = x.dtype, np.promote_types(x.dtype, FLOAT32)
    changed = _changed(x, [positions for positions, _ in pairs])
    # Vectors are gathered along the innermost axis, so that goes when the tensor is smallest.
    ordered = [axis for axis in x.order() if axis in changed]
    is_growing = math.prod(len(positions) for positions, _ in pairs) > x.size
    ordered = ordered[::-1] if is_growing else ordered

    def weighted(value: Symbol, weight: Symbol) -> Symbol:
        return select(weight.equals(0), 0, value.cast(real) * weight)

    for axis in ordered:
        cells, weights = how.taps(*pairs[axis])
        after = NO_CHAIN
        if axis == ordered[-1] and dtype != real:
            after = Chain.of(functools.partial(_stored, dtype=dtype, how=how))
        shape = (*x.shape[:axis], len(cells), *x.shape[axis + 1 :])
        target, loops = scope.new(shape, x.order(), after.dtype(real)), (cells.shape[1], *shape)
        units = [other for other in range(1, len(loops)) if other != axis + 1]
        tables = (
            View.of_constant(table.T).with_unit_axes(units).broadcast(loops)
            for table in (cells.astype(INT32), weights.astype(real))
        )
        places = [None, *(None if other == axis else other for other in range(len(shape)))]
        scope.record(
            Sweep(
                target=target.with_unit_axes([0]),
                source=indexed(x, [axis], places, loops),
                lookup=Lookup((next(tables),)),
                before=Chain.of(weighted, next(tables)),
                after=after,
            )
        )
        x = target
    return x


def _stored(total: Symbol, dtype: np.dtype[np.integer], how: _Filter) -> Symbol:
    """ONNX Runtime drops the fraction of a plain linear blend, and rounds any other."""
    if how.is_cubic or how.antialiases:
        total = apply("round", total)
    else:
        total += select(
            total < 0, -1e-4, total.like(1e-4)
        )  # a whole number may have come out short
    return clamp(total, *type_range(dtype)).cast(dtype)
