"""Where each cell of a resized axis comes from."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from abut.ir.derived import tabulated
from abut.ir.dtypes import DType
from abut.ir.sizes import always, is_open, mean
from abut.ir.spec import FLOAT32, INT32, Array, Shape
from abut.ir.view import View
from abut.operators.limits import check_shape


class ResizedAxis(NamedTuple):
    old: int
    new: int
    scale: float  # a float32
    is_exact: bool  # the scale stands for new / old
    region: tuple[float, float] = (0.0, 1.0)

    def shrunk(self, x: Array) -> Array:
        """Divides by the scale.

        float32 rounds as other runtimes do. Other types use the exact ratio, so that ties stay
        ties.
        """
        return x * self.old / self.new if x.dtype != FLOAT32 and self.is_exact else x / self.scale


def _cropped(x: Array, axis: ResizedAxis) -> Array:
    (start, end), last = axis.region, axis.old - 1
    if axis.new == 1:
        return x + 0.5 * (start + end) * last
    return start * last + x * (end - start) * last / (axis.new - 1)


# From target cells to source positions.
COORDINATES: dict[str, Callable[[Array, ResizedAxis], Array]] = {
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
ROUNDINGS: dict[str, Callable[[Array, ResizedAxis], Array]] = {
    "round_prefer_floor": lambda x, axis: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x, axis: np.floor(x + 0.5),
    "floor": lambda x, axis: np.floor(x),
    "ceil": lambda x, axis: np.ceil(x),
    "simple": lambda x, axis: np.ceil(x) if axis.scale < 1 else np.floor(x),
}


# With a whole scale, these repeat each cell.
_REPEATING = {
    *(("asymmetric", rounding) for rounding in ("floor", "simple")),
    *(("tf_half_pixel_for_nn", rounding) for rounding in ("floor", "simple")),
    *(
        (coordinates, rounding)
        for coordinates in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
_EXACT_EXTENT = 1 << 20


class Interpolation(NamedTuple):
    mode: str
    coordinates: str
    rounding: str
    slope: float
    antialiases: bool
    excludes_outside: bool

    def repeats(self, axis: ResizedAxis) -> int:
        """How many times each cell is repeated, if resizing does no more than that; otherwise 0."""
        count = round(mean(axis.new) / mean(axis.old))
        if not always(axis.new, count * axis.old) or (count > 1 and self.mode != "nearest"):
            return 0
        if not is_open(axis[:3]):
            return count * np.array_equal(self._cells(axis), np.arange(axis.old).repeat(count))
        is_whole = axis.is_exact or (not is_open([axis.scale]) and axis.scale == count)
        is_plain = count == 1 or (self.coordinates, self.rounding) in _REPEATING
        return count * (
            is_whole and is_plain and axis.region == (0, 1) and axis.new < _EXACT_EXTENT
        )

    def neighbours(self, axis: ResizedAxis) -> tuple[View, View]:
        """For each cell, the two that it lies between, and the weight of the second."""
        cells = self._table(Interpolation._pairs, (axis.new, 2), INT32, axis)
        if self.mode == "nearest":
            return cells, View.over(np.zeros(1, FLOAT32))
        return cells, self._table(Interpolation._shares, (axis.new,), FLOAT32, axis)

    def taps(self, axis: ResizedAxis, dtype: DType) -> tuple[View, View]:
        """For each cell, a row of source cells and a row of their weights."""
        check_shape(shape := (axis.new, 2 * self._reach(axis)), 64)
        cells = self._table(Interpolation._tap_cells, shape, INT32, axis)
        return cells, self._table(Interpolation._tap_weights, shape, dtype, axis)

    def outside(self, axis: ResizedAxis) -> View:
        return self._table(Interpolation._is_outside, (axis.new,), np.dtype(bool), axis)

    def _table(self, part: _Part, shape: Shape, dtype: DType, axis: ResizedAxis) -> View:
        return tabulated(_filled, shape, dtype, part, self, dtype, *axis)

    def _positions(self, axis: ResizedAxis) -> Array:
        is_wide = (self.mode == "nearest" and axis.is_exact) or max(axis.old, axis.new) >= 2**23
        cells = np.arange(axis.new, dtype=np.float64 if is_wide else FLOAT32)
        if axis.scale == 1 and axis.old == axis.new and axis.region == (0, 1):
            return cells
        with np.errstate(all="ignore"):
            found: Array = np.nan_to_num(COORDINATES[self.coordinates](cells, axis))
        return found.clip(-(2**30), 2**30)

    def _cells(self, axis: ResizedAxis) -> Array:
        positions = self._positions(axis)
        if self.mode == "nearest":
            positions = ROUNDINGS[self.rounding](positions, axis)
        is_filter = self.mode == "cubic" or (self.antialiases and self.mode == "linear")
        return positions if is_filter else positions.clip(0, axis.old - 1)

    def _pairs(self, axis: ResizedAxis) -> Array:
        return np.stack([np.floor(cells := self._cells(axis)), np.ceil(cells)], 1)

    def _shares(self, axis: ResizedAxis) -> Array:
        # Both cells may be the same. Half of each keeps an infinity, which 0 would make NaN.
        return np.where(shares := self._cells(axis) % 1, shares, 0.5)

    def _is_outside(self, axis: ResizedAxis) -> Array:
        return ((positions := self._positions(axis)) < 0) | (positions > axis.old - 1)

    def _squeeze(self, axis: ResizedAxis) -> float:
        return min(float(axis.scale), 1.0) if self.antialiases else 1.0

    def _reach(self, axis: ResizedAxis) -> int:
        return math.ceil((2 if self.mode == "cubic" else 1) / self._squeeze(axis))

    def _under_filter(self, axis: ResizedAxis) -> Array:
        reach = self._reach(axis)
        cells: Array = np.floor(self._positions(axis))[:, None] + np.arange(1 - reach, reach + 1)
        return cells

    def _tap_cells(self, axis: ResizedAxis) -> Array:
        return self._under_filter(axis).clip(0, axis.old - 1)

    def _tap_weights(self, axis: ResizedAxis) -> Array:
        cells = self._under_filter(axis)
        distance = abs(cells - self._positions(axis)[:, None]) * self._squeeze(axis)
        weights: Array = np.maximum(1 - distance, 0)
        if self.mode == "cubic":
            near = ((self.slope + 2) * distance - (self.slope + 3)) * distance**2 + 1
            far = (((distance - 5) * distance + 8) * distance - 4) * self.slope
            weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
        if self.excludes_outside:
            weights *= (cells >= 0) & (cells < axis.old)
        totals = weights.sum(1, keepdims=True)
        return weights / np.where(totals == 0, 1, totals)


_Part = Callable[[Interpolation, ResizedAxis], Array]


def _filled(part: _Part, method: Interpolation, dtype: DType, *axis: Any) -> Array:
    return np.ascontiguousarray(part(method, ResizedAxis(*axis)), dtype)
