"""Which kernel suits a batch of moves, judged from its strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from abut.compute.move.batch import (
    Batch,
    BatchAxis,
    Column,
    advances,
    entry,
    every,
    is_uniform,
    largest,
    smallest,
)
from abut.compute.move.convert import Conversion
from abut.compute.move.rows import move_rows
from abut.compute.move.table import SOURCE, TARGET
from abut.compute.move.transpose import move_transposed
from abut.compute.move.weave import MOST_WOVEN_WORDS, move_woven
from abut.ir.spec import ceil_divide
from abut.ir.step import Kernel
from abut.ir.target import Target

_SIDES = (SOURCE, TARGET)
WORD_SIZES = (1, 2, 4, 8)
_NARROWEST_TILE, _WIDEST_TILE = 4, 16
_SHORT_AXIS = 4

# Each step and each set of widths is a kernel of its own, so these bound how many there can be.
_STEPS = (0, -1, 2, 3, 4)
_MOST_UNEQUAL_STRANDS = 4


class Choice(NamedTuple):
    """A kernel, and the batch in the form that it reads."""

    kernel: Kernel
    batch: Batch
    group: int = 1  # moves that the kernel takes together
    tile: tuple[int, int] = (1, 64)  # the fewest rows and columns that are worth a task

    def cut(self, parts: int, rows: int) -> tuple[int, int]:
        """Into how many parts to cut the rows and the columns, to get about `parts` in all."""
        row_parts = min(parts, ceil_divide(rows, self.tile[0]))
        columns = largest(self.batch.axes[0].extent)
        return row_parts, min(parts // row_parts, ceil_divide(columns, self.tile[1]))


def choose(batch: Batch, target: Target, large: bool) -> list[Choice]:
    """One choice, or more where the moves differ too much for one kernel."""
    simple = batch.simplified()
    if choice := _woven(simple, simple.size, target):
        return [choice]
    words = _in_words(simple)
    if words and (choice := _transposed(words, target, large) or _stepped(words, target, large)):
        return [choice]
    if len(simple.axes) > 1 and is_uniform(simple.axes[0].extent):
        row, following = simple.axes[:2]
        contiguous = following.source == row.source * row.extent
        if not is_uniform(contiguous) and 0 < np.count_nonzero(contiguous) < batch.size:
            halves = (batch.only(contiguous), batch.only(~contiguous))
            return [choice for half in halves for choice in choose(half, target, large)]
    while _has_short_inner_loop(simple):
        simple = simple.unrolled(1)
    return [_rows(simple, target, 1, large)]


def woven_word(row_bytes: Sequence[int]) -> int:
    """The bytes in a word, if a few dense inputs with such rows can be woven. Otherwise 0."""
    word = math.gcd(WORD_SIZES[-1], *row_bytes)
    return word if row_bytes[1:] and _can_weave([one // word for one in row_bytes]) else 0


def _can_weave(widths: Sequence[int]) -> bool:
    is_few = len(widths) <= _MOST_UNEQUAL_STRANDS or max(widths) == 1
    return is_few and sum(widths) <= MOST_WOVEN_WORDS


def _rows(batch: Batch, target: Target, step: int, large: bool) -> Choice:
    if len(batch.axes) == 1:
        batch = batch._replace(axes=[*batch.axes, BatchAxis(0, 0, 1)])
    return Choice(move_rows(batch.conversion, target.vector_bytes, step, large), batch)


def _is_short(axis: BatchAxis, limit: int) -> bool:
    return is_uniform(axis.extent) and axis.extent <= limit


def _has_short_inner_loop(batch: Batch) -> bool:
    """Whether finding each few narrow rows would cost more than a move for each of the few."""
    if len(batch.axes) < 3 or not _is_short(batch.axes[1], _SHORT_AXIS):
        return False
    repeats = math.prod(largest(axis.extent) for axis in batch.axes[2:])
    return largest(batch.axes[0].extent) <= 256 and repeats >= 64


def _in_words(batch: Batch) -> Batch | None:
    """If each row is one word, the batch with those as its elements, and less that axis."""
    row, *axes = batch.axes
    if not axes or not is_uniform(row.extent):
        return None
    if batch.conversion.is_copy and row.extent in WORD_SIZES:
        return batch._replace(conversion=Conversion.of_words(row.extent), axes=axes)
    return batch._replace(axes=axes) if row.extent == 1 else None


def _stepped(words: Batch, target: Target, large: bool) -> Choice | None:
    """Contiguous rows from a source that is repeated, reversed or a little spread out."""
    row, (source_size, target_size) = words.axes[0], words.conversion.itemsizes
    step = entry(row.source, 0) // source_size
    if step in _STEPS and every((row.source == step * source_size) & (row.target == target_size)):
        return _rows(words, target, step, large)
    return None


def _transposed(words: Batch, target: Target, large: bool) -> Choice | None:
    """Moves whose source is contiguous along one axis and whose target is along another."""
    sizes, listed = words.conversion.itemsizes, None
    dense = [_contiguous_axis(words, side) for side in _SIDES]
    if dense.count(None) == 1 and _are_neighbours(words, dense.index(None)):
        # The moves themselves make the missing axis, as the columns of a matrix do.
        side = dense.index(None)
        across = BatchAxis(
            sizes[side] * (side == SOURCE), sizes[side] * (side == TARGET), words.size
        )
        dense[side], listed = len(words.axes), 1 - side
        words = words._replace(axes=[*words.axes, across]).map(1, lambda values: values.item(0))
    along_source, along_target = dense
    if along_source is None or along_target is None or along_source == along_target:
        return None
    columns, rows = words.axes[along_target], words.axes[along_source]
    others = [axis for position, axis in enumerate(words.axes) if position not in dense]

    for short, long in ((columns, rows), (rows, columns)):
        if listed is None and _is_short(short, MOST_WOVEN_WORDS):
            strands = words._replace(axes=[BatchAxis(*sizes, 1), short, long, *others]).unrolled(1)
            if choice := _woven(strands, short.extent, target):
                return choice

    lanes = words.conversion.lanes(target.vector_bytes)
    height = min(_power_of_two_within(rows.extent), lanes)
    width = min(_power_of_two_within(columns.extent), height, _WIDEST_TILE)
    if width < min(_NARROWEST_TILE, lanes) or not every((rows.source > 0) & (columns.target > 0)):
        return None
    kernel = move_transposed(words.conversion, height, width, listed, large)
    return Choice(kernel, words._replace(axes=[columns, rows, *others]), tile=(64, 64))


def _power_of_two_within(extent: Column) -> int:
    return 1 << (smallest(extent).bit_length() - 1)


def _contiguous_axis(words: Batch, side: int) -> int | None:
    size = words.conversion.itemsizes[side]
    return next((i for i, axis in enumerate(words.axes) if every(abs(axis[side]) == size)), None)


def _are_neighbours(words: Batch, side: int) -> bool:
    """Whether like moves lie a word apart on one side, and in successive slots on the other."""
    other, size = 1 - side, words.conversion.itemsizes[side]
    alike = [words.slots[side], words.offsets[other], *sum(words.axes, ()), *words.quants]
    return (
        words.size > 1
        and all(map(is_uniform, alike))
        and advances(words.slots[other], words.size, 1)
        and advances(words.offsets[side], words.size, size)
    )


def _woven(batch: Batch, group: int, target: Target) -> Choice | None:
    """For each `group` moves whose narrow rows alternate on one side and are dense on the other."""
    if not 1 < group <= MOST_WOVEN_WORDS or len(batch.axes) < 2:
        return None
    row, rows, *outer = batch.axes
    conversion, unit = batch.conversion, 1
    extents = [entry(row.extent, index) for index in range(group)]
    if conversion.is_copy:
        word = math.gcd(WORD_SIZES[-1], *(extent * row.target for extent in extents))
        conversion, unit = Conversion.of_words(word), word // row.target
    widths = tuple(extent // unit for extent in extents)
    if not _can_weave(widths):
        return None

    def is_shared(values: Column) -> bool:
        # A batch of several groups comes from unrolling, so its first group speaks for them all.
        return len({entry(values, index) for index in range(group)}) == 1

    if not all(map(is_shared, [rows.extent, *(axis.extent for axis in outer), *batch.quants])):
        return None
    for woven in (TARGET, SOURCE):
        is_one_array = all(map(is_shared, [batch.slots[woven], *(axis[woven] for axis in outer)]))
        if is_one_array and batch.is_woven(group, woven):
            # Many short runs, as in a shuffle of channels, would each be too short for a vector.
            is_short = outer and largest(rows.extent) < conversion.lanes(target.vector_bytes)
            vector_bytes = 16 if is_short else target.vector_bytes
            kernel = move_woven(conversion, vector_bytes, widths, woven)
            return Choice(kernel, batch, group, tile=(64, max(extents)))
    return None
