"""ArgMax and ArgMin, as two map-reduces: one finds the extreme, and the other where it lies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol, select
from abut.ir.joining import normalize_axis
from abut.ir.operations import Chain
from abut.ir.sizes import mean
from abut.ir.spec import INT64
from abut.ir.view import View
from abut.operators.counting import index_type
from abut.operators.folding import type_range
from abut.operators.registry import rule
from abut.operators.scope import Scope, positions

# An innermost axis this short would leave vectors mostly empty, so it is moved outermost.
_SHORT = 8


def position_of(
    scope: Scope, x: View, extreme: View, places: View, axes: Sequence[int], wants_last: bool
) -> View:
    """The first or last of the `places` at which `x` has its `extreme`, as an int64."""
    never = type_range(places.dtype)[not wants_last]

    def candidate(value: Symbol, extreme: Symbol, place: Symbol) -> Symbol:
        # NaN beats every number, as in NumPy and PyTorch.
        is_found = value.equals(extreme)
        return select(
            is_found | ~value.equals(value) if x.dtype.kind == "f" else is_found, place, never
        )

    candidates, wide = Chain.of(candidate, extreme, places), Chain.of(lambda x: x.cast(INT64))
    return scope.reduce("maximum" if wants_last else "minimum", x, axes, candidates, wide)


@rule("ArgMax", "ArgMin")
def extreme_position(
    scope: Scope, x: View, *, op: str, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> View:
    extent = x.shape[axis := normalize_axis(axis, rank := len(x.shape))]
    if extent == 0:
        raise ShapeError(f"the input has shape {x.shape}; expected elements along axis {axis}")
    if mean(extent) <= _SHORT and mean(x.size) > mean(extent) and x.is_contiguous_along(axis):
        x = scope.copy(x, [axis, *(other for other in x.order() if other != axis)])
    extreme = scope.reduce("maximum" if op == "ArgMax" else "minimum", x, [axis])
    places = positions(extent, axis, rank, index_type(extent))
    found = position_of(scope, x, extreme, places, [axis], bool(select_last_index))
    return found if keepdims else found.at(axis, 0)


@rule("Hardmax")
def hardmax(scope: Scope, x: View, *, axis: int = -1, takes_later_axes: bool = False) -> View:
    axis = normalize_axis(axis, len(x.shape))
    if not x.size:
        return x
    rows = scope.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))) if takes_later_axes else x
    found = extreme_position(scope, rows, op="ArgMax", axis=axis)
    places = positions(rows.shape[axis], axis, len(rows.shape), INT64)
    marks = scope.map(lambda found, place: found.equals(place).cast(x.dtype), found, places)
    return scope.reshape(marks, x.shape)
