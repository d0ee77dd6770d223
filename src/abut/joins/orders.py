"""The order in memory of a result's axes, slowest first. None stands for C's."""

from __future__ import annotations

import numpy as np

from abut.ir.spec import Array


def shared_order(shapes: Array, strides: Array) -> list[int] | None:
    """The order in memory that all inputs' axes have, slowest first. None for C, or for none."""
    if shapes.shape[1] < 2:
        return None
    sizes = np.abs(strides) * (shapes > 1)  # a unit or a broadcast axis fits into any order
    if _descend(sizes):
        return None
    # The input with the most telling axes proposes. Those without a stride keep their places.
    model = np.count_nonzero(sizes, axis=1).argmax()
    steps, extents = np.abs(strides[model]).tolist(), shapes[model].tolist()
    moving = [axis for axis, step in enumerate(steps) if step]
    ranked = iter(sorted(moving, key=lambda axis: (-steps[axis], extents[axis] == 1)))
    order = [next(ranked) if step else axis for axis, step in enumerate(steps)]
    return order if _descend(sizes[:, order]) else None


def _descend(sizes: Array) -> bool:
    """Whether no row rises anywhere, zeros aside."""
    fastest_first = sizes.T[::-1]
    rises = fastest_first < np.maximum.accumulate(fastest_first)
    return not np.count_nonzero(fastest_first[rises])


def torch_order(shapes: Array, strides: Array, new_axis: int | None) -> list[int] | None:
    """Channels last if every input looks so to PyTorch. Strides count elements.

    It stacks by concatenating, along the axis that follows the new one or along a last one of 1.
    """
    if new_axis == shapes.shape[1]:
        shapes, strides = (np.column_stack([x, np.ones(len(x), int)]) for x in (shapes, strides))
        new_axis = None
    if (rank := shapes.shape[1]) not in (4, 5):
        return None
    order, least = [0, *range(2, rank), 1], np.zeros(len(shapes), np.int64)
    fits = (strides[:, 1] > 0) & shapes.all(axis=1)
    for axis in reversed(order):
        fits &= (strides[:, axis] >= least) & (bool(axis) | (least != strides[:, 1]))
        least = strides[:, axis] * shapes[:, axis]
    if not fits.all():
        return None
    if new_axis is not None:
        order = [axis + (axis > new_axis) for axis in order]
        order.insert(order.index(new_axis) + 1, new_axis + 1)
    return order
