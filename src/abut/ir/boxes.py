"""The geometry of boxes in an output: which overlap, and what they leave uncovered."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.spec import Array, Shape


class Boxes(NamedTuple):
    """Two tables, with a row for each box and a column for each axis."""

    origins: Array
    shapes: Array

    def pairs(self) -> list[tuple[Shape, Shape]]:
        origins, shapes = (map(tuple, table.tolist()) for table in self)
        return list(zip(origins, shapes, strict=True))

    def describe(self, index: int) -> str:
        origin, shape = (tuple(table[index].tolist()) for table in self)
        return f"input {index} (shape {shape} at {origin})"


def borders(boxes: Boxes, shape: Shape, axis: int) -> Boxes | None:
    """What surrounds each box, within its own range of `axis`."""
    # Each box grows to full size one axis at a time, and the strips that it gains are the border.
    origins, shapes = boxes.origins.copy(), boxes.shapes.copy()
    strips = []
    for side in reversed(range(len(shape))):
        if side == axis or shapes[:, side].min() == shape[side]:
            continue
        ends = origins[:, side] + shapes[:, side]
        for start, extent in ((0, origins[:, side]), (ends, shape[side] - ends)):
            strip = Boxes(origins.copy(), shapes.copy())
            strip.origins[:, side], strip.shapes[:, side] = start, extent
            strips.append(strip)
        origins[:, side], shapes[:, side] = 0, shape[side]
    if not strips:
        return None
    origins, shapes = map(np.concatenate, zip(*strips, strict=True))
    kept = shapes.all(axis=1)
    return Boxes(origins[kept], shapes[kept]) if kept.any() else None


def uncovered(boxes: Boxes, shape: Shape) -> Boxes | None:
    """Boxes that tile the rest of `shape`. Raises if two of the given ones overlap.

    The boxes' faces cut `shape` into a grid of cells. Numbered along the axis with the most cuts,
    the cells of a box are a few runs, and sorting the runs puts every overlap and gap side by side.
    """
    if not shape:
        origins = np.zeros((len(boxes.origins), 1), np.int64)
        return uncovered(Boxes(origins, origins + 1), (1,))
    if 0 in shape:
        return None
    owners = np.flatnonzero(boxes.shapes.all(axis=1))
    faces = np.stack([boxes.origins, boxes.origins + boxes.shapes])[:, owners]
    cuts = [np.union1d(faces[..., axis], (0, extent)) for axis, extent in enumerate(shape)]
    order = sorted(range(len(shape)), key=lambda axis: len(cuts[axis]))
    grid = [len(cuts[axis]) - 1 for axis in order]

    runs, starts = np.arange(len(owners)), np.zeros(len(owners), np.int64)
    for axis, cells in zip(order, grid, strict=True):
        first, stop = np.searchsorted(cuts[axis], faces[..., axis])[:, runs]
        starts, counts = starts * cells + first, stop - first
        if axis != order[-1]:
            steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
            runs, starts = runs.repeat(counts), starts.repeat(counts) + steps

    # Empty runs at the ends of the grid's lines keep a gap from spanning two of them.
    line_ends = np.arange(0, math.prod(grid) + 1, grid[-1])
    starts, stops = np.append(line_ends, starts), np.append(line_ends, starts + counts)
    ranking = starts.argsort(kind="stable")
    starts, stops = starts[ranking], stops[ranking]
    if (overlaps := np.flatnonzero(starts[1:] < stops[:-1])).size:
        pair = owners[runs[ranking[overlaps[0] : overlaps[0] + 2] - len(line_ends)]]
        earlier, later = map(boxes.describe, sorted(pair))
        raise ShapeError(f"{earlier} overlaps {later}; expected each to have its own place")

    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    firsts, lasts = (np.unravel_index(cell, grid) for cell in (stops[gaps], starts[gaps + 1] - 1))
    origins, ends = np.empty((2, len(gaps), len(shape)), np.int64)
    for axis, first, last in zip(order, firsts, lasts, strict=True):
        origins[:, axis], ends[:, axis] = cuts[axis][first], cuts[axis][last + 1]
    return Boxes(origins, ends - origins) if len(gaps) else None
