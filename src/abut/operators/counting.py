"""Operators that count positions, or add up along them."""

from __future__ import annotations

import math

import numpy as np

from abut.ir.derived import tabulated
from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Symbol, select
from abut.ir.joining import normalize_axis
from abut.ir.operations import Scan
from abut.ir.sizes import derived, is_open
from abut.ir.spec import INT32, INT64, Array
from abut.ir.view import Interval, View
from abut.operators.checks import expect_rank, expect_shape, number, single
from abut.operators.limits import check_shape
from abut.operators.registry import rule
from abut.operators.scope import Scope, positions, scalar
from abut.operators.shape_folding import as_integer


@rule("Range", known=(0, 1, 2))
def range_(scope: Scope, start: View, stop: View, step: View) -> View:
    first, limit, delta = map(number, ("start", "limit", "delta"), (start, stop, step))
    whole = [as_integer(x) for x in (first, limit, delta)] if is_open((first, limit, delta)) else []
    if whole and None not in whole and whole[2]:
        count = Interval.of(*whole).length  # type: ignore[arg-type]
    else:
        count = derived(_count, first, limit, delta, start.dtype.kind == "f", low=0)
    check_shape((count,), 8)
    return tabulated(_counted, (count,), start.dtype, first, count, delta, start.dtype)


def _count(first: float, limit: float, delta: float, is_real: bool) -> int:
    if delta == 0 or not math.isfinite(count := (limit - first) / delta):
        raise ModelError(f"start, limit and delta are {first, limit, delta}; expected an end")
    return max(math.ceil(count) if is_real else int(-((first - limit) // delta)), 0)


def _counted(first: float, count: int, delta: float, dtype: DType) -> Array:
    return (first + np.arange(count) * delta).astype(dtype)


@rule("OneHot", known=(1,))
def one_hot(scope: Scope, indices: View, depth: View, values: View, *, axis: int = -1) -> View:
    if not 0 < (size := number("depth", depth)) < math.inf:
        raise ModelError(f"depth is {size}; expected a positive number")
    expect_shape("values", values, (2,))
    axis = normalize_axis(axis, rank := len(indices.shape) + 1)

    def chosen(index: Symbol, place: Symbol, depth: Symbol, off: Symbol, on: Symbol) -> Symbol:
        whole = index.cast(INT64)
        return select(select(whole < 0, whole + depth, whole).equals(place), on, off)

    places, pair = positions(int(size), axis, rank, INT64), (values.at(0, 0), values.at(0, 1))
    return scope.map(chosen, indices.with_unit_axes([axis]), places, scalar(size, INT64), *pair)


def _diagonals(rows: int, columns: int) -> View:
    """How far above the main diagonal each element of a matrix lies."""
    check_shape((rows + columns,), 8)
    line = tabulated(_counted, (rows + columns,), INT64, -rows, rows + columns, 1, INT64)
    return line.cut(0, Interval(rows, columns)).restride((rows, columns), (-8, 8))


@rule("Trilu")
def triangle(scope: Scope, x: View, k: View | None = None, *, upper: int = 1) -> View:
    if len(x.shape) < 2:
        raise ShapeError(f"the input has shape {x.shape}; expected matrices")

    def kept(x: Symbol, diagonal: Symbol, k: Symbol) -> Symbol:
        return select(diagonal >= k if upper else diagonal <= k, x, 0)

    bound = scalar(0, INT64) if k is None else single("k", k)
    return scope.map(kept, x, _diagonals(*x.shape[-2:]), bound)


@rule("EyeLike")
def eye_like(scope: Scope, x: View, *, k: int = 0, dtype: DType) -> View:
    expect_rank("the input", x, 2)
    diagonals = _diagonals(*x.shape)
    return scope.map(
        lambda diagonal, k: diagonal.equals(k).cast(dtype), diagonals, scalar(k, INT64)
    )


@rule("CumSum", "CumProd", known=(1,))
def running_total(
    scope: Scope, x: View, axis: View, *, op: str, exclusive: int = 0, reverse: int = 0
) -> View:
    along = normalize_axis(int(number("the axis", axis)), len(x.shape))
    result = scope.new(x.shape, x.order(), x.dtype)

    def arranged(view: View) -> View:
        whole = view.flip(along) if reverse else view
        return whole.transpose([along, *(other for other in range(len(x.shape)) if other != along)])

    return scope.make(
        result,
        Scan(
            target=arranged(result),
            source=arranged(x),
            reduction="add" if op == "CumSum" else "multiply",
            is_exclusive=bool(exclusive),
        ),
    )


def index_type(extent: int) -> DType:
    """int32 if that can count to `extent`, since every device has it; otherwise int64."""
    return INT32 if extent < 2**31 else INT64
