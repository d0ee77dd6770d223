"""The rules of a join: what fits together, and where each input goes.

Eager calls, plans and graphs all ask here. Shapes and origins are tables with a row for each input,
so that 100,000 inputs cost no Python loop.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from abut.ir import originals
from abut.ir.boxes import Boxes, borders, uncovered
from abut.ir.dtypes import DType
from abut.ir.errors import ArgumentError, ShapeError
from abut.ir.spec import Array, Quant, Shape

Shapes: TypeAlias = Sequence[Sequence[int]] | Array

PADDINGS = ("start", "center", "end")


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis that the inputs do not have."""


class Layout(NamedTuple):
    """The output's shape, the box that each input fills, and the boxes that none does."""

    shape: Shape
    inputs: Boxes
    unfilled: Boxes | None = None

    @property
    def origins(self) -> list[Shape]:
        return list(map(tuple, self.inputs.origins.tolist()))

    def gaps(self) -> list[tuple[Shape, Shape]]:
        """The origin and shape of each unfilled box."""
        return [] if self.unfilled is None else self.unfilled.pairs()


def normalize_axis(axis: int, rank: int) -> int:
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise AxisError(axis, rank)
    return axis % rank


def shape_table(shapes: Shapes) -> Array:
    """The shapes of one or more inputs of equal rank, as rows."""
    if len(shapes) == 0:
        raise ShapeError("there are no inputs; expected at least one")
    if isinstance(shapes, np.ndarray):
        return shapes
    rank = len(shapes[0])
    for index, shape in enumerate(shapes):
        if len(shape) != rank:
            raise ShapeError(
                f"input {index} has shape {tuple(shape)}, of rank {len(shape)}; "
                f"expected rank {rank}, as input 0 has"
            )
    return np.array(shapes, np.int64).reshape(len(shapes), rank)


def concatenation(shapes: Shapes, axis: int, pad: str | None = None) -> Layout:
    """Inputs end to end along `axis`. `pad` says where one lies that is smaller along another."""
    extents = shape_table(shapes)
    if extents.shape[1] == 0:
        raise ShapeError("input 0 is zero-dimensional; expected an axis to concatenate along")
    axis = normalize_axis(axis, extents.shape[1])
    _check_padding(extents, pad, free_axis=axis)
    return _end_to_end(extents, axis, pad)


def stacking(shapes: Shapes, axis: int, pad: str | None = None, multiples: Shape = ()) -> Layout:
    """Inputs side by side along a new `axis`, which their boxes have too.

    Padding takes the inputs' first extents on to `multiples`.
    """
    extents = shape_table(shapes)
    axis = normalize_axis(axis, extents.shape[1] + 1)
    _check_padding(extents, pad, free_axis=None)
    if len(multiples) > extents.shape[1]:
        raise ShapeError(f"multiple is {multiples}; expected at most {extents.shape[1]} numbers")
    units = np.array([[*multiples, *[1] * (extents.shape[1] - len(multiples))]], np.int64)
    return _end_to_end(with_column(extents, axis, 1), axis, pad, with_column(units, axis, 1)[0])


def with_column(table: Array, position: int, value: int) -> Array:
    column = np.full((len(table), 1), value)
    return originals.concatenate([table[:, :position], column, table[:, position:]], axis=1)


def _check_padding(extents: Array, pad: str | None, free_axis: int | None) -> None:
    if pad in PADDINGS:
        return
    if pad is not None:
        raise ArgumentError(f"pad is {pad!r}; expected one of {PADDINGS}, or None")
    differs = extents != extents[0]
    if free_axis is not None:
        differs[:, free_axis] = False
    if np.count_nonzero(differs):
        index, axis = np.argwhere(differs)[0]
        raise ShapeError(
            f"input {index} has shape {tuple(extents[index].tolist())}, with "
            f"{extents[index, axis]} along axis {axis}; expected {extents[0, axis]}, as input 0 has"
        )


def _end_to_end(extents: Array, axis: int, pad: str | None, units: Array | int = 1) -> Layout:
    lengths = extents[:, axis]
    ends = lengths.cumsum()
    if np.count_nonzero(ends < 0):
        raise ShapeError(f"the extents along axis {axis} overflow; expected a sum below 2**63")
    shape = extents[0].copy() if pad is None else -(-extents.max(axis=0) // units) * units
    origins = np.zeros(extents.shape, np.int64)
    if pad in ("start", "center"):
        origins = (shape - extents) // (2 if pad == "center" else 1)
    shape[axis], origins[:, axis] = ends[-1], ends - lengths
    inputs, whole = Boxes(origins, extents), tuple(shape.tolist())
    return Layout(whole, inputs, None if pad is None else borders(inputs, whole, axis))


def assembly(
    shapes: Shapes, origins: Shapes, shape: Sequence[int] | None = None, *, allow_gaps: bool
) -> Layout:
    """Each input at its origin, in `shape` or else in the smallest shape that holds them all."""
    extents = shape_table(shapes)
    inputs = Boxes(_origin_table(origins, *extents.shape), extents)
    ends = inputs.origins + extents
    whole = tuple(ends.max(axis=0).tolist() if shape is None else map(operator.index, shape))
    if len(whole) != extents.shape[1]:
        raise ShapeError(f"shape is {whole}; expected rank {extents.shape[1]}, as the inputs have")
    # An end before its origin has overflowed.
    outside = ((inputs.origins < 0) | (ends > whole) | (ends < inputs.origins)).any(axis=1)
    if outside.any():
        raise ShapeError(
            f"{inputs.describe(int(outside.argmax()))} lies outside the output; "
            f"expected no negative origin and no end beyond {whole}"
        )
    gaps = uncovered(inputs, whole)
    if gaps is not None and not allow_gaps:
        origin, size = gaps.origins[0], gaps.shapes[0]
        distances = np.maximum(inputs.origins - origin - size, origin - ends).clip(0).sum(axis=1)
        raise ShapeError(
            f"no input covers the box of shape {tuple(size.tolist())} at {tuple(origin.tolist())}, "
            f"near {inputs.describe(int(distances.argmin()))}; expected no gaps, or a fill"
        )
    return Layout(whole, inputs, gaps)


def _origin_table(origins: Shapes, count: int, rank: int) -> Array:
    if len(origins) != count:
        raise ShapeError(f"there are {len(origins)} origins; expected {count}, one for each input")
    for index, origin in enumerate(origins):
        if len(origin) != rank:
            raise ShapeError(f"input {index} has origin {tuple(origin)}; expected {rank} numbers")
    table = np.array(origins).reshape(count, rank)
    if table.size and table.dtype.kind not in "iu":
        raise ShapeError(f"the origins are of type {table.dtype}; expected 64-bit integers")
    return table.astype(np.int64)


def covering_quant(
    quants: Sequence[Quant], dtype: DType, stored_as: Sequence[DType] | None = None
) -> Quant:
    """Parameters for `dtype` under which no input saturates: an input's own, where those serve.

    The inputs are stored as `dtype` too, unless `stored_as` says otherwise.
    """
    inputs = dict.fromkeys(zip(quants, stored_as or [dtype] * len(quants), strict=True))
    lows, highs = zip(*(_real_range(*one) for one in inputs), strict=True)
    low, high = min(lows), max(highs)
    all_equal = len(set(quants)) == 1
    for quant, storage in inputs:
        own_low, own_high = _real_range(quant, dtype)
        if own_low <= low and high <= own_high and (all_equal or storage == dtype):
            return quant
    # One step is kept spare, since the zero point has to be a whole number.
    limits = np.iinfo(dtype)
    step = np.float32((high - low) / (limits.max - limits.min - 1))
    scale = float(np.nextafter(step, np.float32(np.inf)))
    return Quant(scale, math.ceil(limits.min - low / scale))


def _real_range(quant: Quant, dtype: DType) -> tuple[float, float]:
    limits, zero = np.iinfo(dtype), quant.zero_point
    return (limits.min - zero) * quant.scale, (limits.max - zero) * quant.scale
