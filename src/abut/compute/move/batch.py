"""Many moves as one value, so that planning 10,000 of them costs about as much as planning one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from abut.compute.move.convert import Conversion
from abut.ir.spec import Array

# One number for each move: a plain int if they all have the same, and otherwise an array.
Column: TypeAlias = Any


class Pair(NamedTuple):
    source: Column
    target: Column


class BatchAxis(NamedTuple):
    """Strides in bytes, and an extent, in the order of the kernels' table."""

    source: Column
    target: Column
    extent: Column


class Batch(NamedTuple):
    """Moves, none empty, that convert alike. `abut.compute.move.table` explains the fields."""

    conversion: Conversion
    size: int
    slots: Pair
    offsets: Pair
    axes: Sequence[BatchAxis]
    quants: Sequence[Column] = ()

    def map(self, size: int, change: Callable[[Array], Column]) -> Batch:
        """The batch of `size` moves that results when `change` is applied to each array."""

        def changed(columns: Sequence[Column]) -> list[Column]:
            return [one if is_uniform(one) else change(one) for one in columns]

        axes = [BatchAxis(*changed(axis)) for axis in self.axes]
        slots, offsets = Pair(*changed(self.slots)), Pair(*changed(self.offsets))
        return Batch(self.conversion, size, slots, offsets, axes, changed(self.quants))

    def only(self, chosen: Array) -> Batch:
        size = int(np.count_nonzero(chosen))
        return self if size == self.size else self.map(size, lambda values: column(values[chosen]))

    def total(self, values: Column) -> int:
        """The sum of a column over all the moves."""
        return int(values * self.size if is_uniform(values) else values.sum())

    def is_woven(self, group: int, side: int) -> bool:
        """Whether the rows of `group` moves alternate on `side` and are dense on the other."""
        row, rows, *_ = self.axes
        extents = [entry(row.extent, index) for index in range(group)]
        return (
            every(rows[side] == sum(extents) * row[side])
            and every(rows[1 - side] == row.extent * row[1 - side])
            and advances(self.offsets[side], group, np.multiply(extents[:-1], row[side]))
        )

    def reversed(self) -> Batch:
        """Plain copies, the other way."""
        axes = [BatchAxis(target, source, extent) for source, target, extent in self.axes]
        slots, offsets = Pair(*self.slots[::-1]), Pair(*self.offsets[::-1])
        return self._replace(slots=slots, offsets=offsets, axes=axes)

    def unrolled(self, position: int) -> Batch:
        """A move for each index along one axis, in the order in which their sources lie."""
        count = self.axes[position].extent
        batch = self.map(self.size * count, lambda values: values.repeat(count))
        axes = list(batch.axes)
        source, target, _ = axes.pop(position)
        index = np.arange(batch.size)[:: -1 if every(source < 0) else 1] % count
        offsets = Pair(batch.offsets.source + index * source, batch.offsets.target + index * target)
        return batch._replace(offsets=offsets, axes=axes)

    def simplified(self) -> Batch:
        """The same moves with as few axes as possible, the target's fastest first.

        BatchAxis 0 is then contiguous on both sides, if only by having one element. A plain copy
        becomes a copy of bytes.
        """
        conversion, sizes = self.conversion, self.conversion.itemsizes
        axes = [BatchAxis(*sizes, 1)]
        if conversion.is_copy:
            conversion, axes = Conversion.of_words(1), [BatchAxis(1, 1, sizes[0])]
        moving = [axis for axis in self.axes if not every(axis.extent == 1)]
        for source, target, extent in sorted(moving, key=lambda axis: largest(abs(axis.target))):
            inner = axes[-1]
            continues = (source == inner.source * inner.extent) & (
                target == inner.target * inner.extent
            )
            if every(continues | (extent == 1)):
                axes[-1] = BatchAxis(inner.source, inner.target, inner.extent * extent)
            else:
                axes.append(BatchAxis(source, target, extent))
        return self._replace(conversion=conversion, axes=axes)


def column(values: Array) -> Column:
    return values if np.count_nonzero(values != values[0]) else values.item(0)


def columns(table: Array) -> list[Column]:
    """Of a table with a row for each move."""
    first, varies = table[0].tolist(), (table != table[0]).any(axis=0).tolist()
    return [table[:, i] if varies[i] else value for i, value in enumerate(first)]


def is_uniform(values: Column) -> bool:
    return isinstance(values, int)


def every(condition: Column) -> bool:
    if isinstance(condition, bool):
        return condition
    return bool(np.count_nonzero(condition) == len(condition))


def largest(values: Column) -> int:
    return values if isinstance(values, int) else int(values.max())


def smallest(values: Column) -> int:
    return values if isinstance(values, int) else int(values.min())


def entry(values: Column, index: int) -> int:
    return values if isinstance(values, int) else int(values[index])


def advances(values: Column, group: int, steps: Column) -> bool:
    """Whether, within each `group` moves, the values rise by `steps`."""
    if is_uniform(values):
        return False
    groups = values.reshape(-1, group)
    return every((groups[:, 1:] - groups[:, :-1] == steps).ravel())
