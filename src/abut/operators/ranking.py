"""TopK in NumPy."""

from __future__ import annotations

import math

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.spec import Array
from abut.operators.registry import host


@host("TopK")
def top_k(
    x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    axis, count = normalize_axis(axis, x.ndim), k.item()
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"k is {count}; expected 0 to {x.shape[axis]}")
    rows, wants_largest = np.moveaxis(x, axis, -1), bool(largest)
    if count == 1 and wants_largest:
        order = rows.argmax(-1, keepdims=True)
    elif x.size and 0 < count * 4 < x.shape[axis]:
        flat = np.ascontiguousarray(rows).reshape(-1, x.shape[axis])
        order = _few_best(flat, count, wants_largest).reshape(*rows.shape[:-1], count)
    else:
        order = _ranking(rows, wants_largest)[..., :count]
    indices = np.moveaxis(order, -1, axis)
    return np.take_along_axis(x, indices, axis), indices


def _ranking(rows: Array, wants_largest: bool) -> Array:
    """Positions from the best down. Ties go to the earliest, and NaN is largest, as in PyTorch."""
    if not wants_largest:
        return rows.argsort(stable=True)
    return np.asarray(rows.shape[-1] - 1 - rows[..., ::-1].argsort(stable=True)[..., ::-1])


def _few_best(rows: Array, count: int, wants_largest: bool) -> Array:
    """Ranks only what reaches a threshold that `count` elements of its row are known to reach."""
    height, length = rows.shape
    # The best of each column of a table is quick to find, and the threshold is one of those.
    width = math.isqrt(length * count)
    table = rows[:, : length - length % width].reshape(height, -1, width)
    place = width - count if wants_largest else count - 1
    threshold = np.partition(table.max(1) if wants_largest else table.min(1), place)[:, place, None]
    # Only what is surely worse drops out, which NaN never is.
    is_out = rows < threshold if wants_largest else rows > threshold
    left = np.flatnonzero(np.logical_not(is_out, out=is_out))
    row, column = np.divmod(left, length)
    starts = row.searchsorted(np.arange(height))
    slot = np.arange(len(left)) - starts[row]
    # Rows with fewer left are filled up with their threshold, which comes last and so never wins.
    finalists = threshold.repeat(slot.max() + 1, 1)
    finalists[row, slot] = rows.ravel()[left]
    return np.asarray(column[starts[:, None] + _ranking(finalists, wants_largest)[:, :count]])
