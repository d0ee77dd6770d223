"""Which kernel suits a batch of moves, judged from its strides."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from abut.core.spec import ceil_divide
from abut.core.step import Kernel
from abut.core.target import Target
from abut.kernels.moves.convert import Conversion
from abut.kernels.moves.rows import move_rows
from abut.kernels.moves.table import SOURCE, TARGET
from abut.kernels.moves.transpose import move_transposed
from abut.kernels.moves.weave import move_woven
from abut.lowering.move_batch import Axis, Batch, Pair, entry, every, is_uniform, largest, smallest

_ONE_ROW = Axis(0, 0, 1)
_WORD_SIZES = (1, 2, 4, 8)
# Each set of widths is a kernel of its own, so these limits bound how many can be compiled.
_MOST_WOVEN_WORDS = 8
_MOST_UNEQUAL_STRANDS = 4
_WIDEST_TILE = 16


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


def choose(batch: Batch, target: Target, large: bool = False) -> list[Choice]:
    """One choice, or more where the moves differ too much for one kernel."""
    simple = batch.simplified()
    if choice := _woven(simple, simple.size, target) or _by_element(simple, target, large):
        return [choice]
    if len(simple.axes) > 1 and is_uniform(simple.axes[0].extent):
        row, following = simple.axes[:2]
        contiguous = following.source == row.source * row.extent
        if not is_uniform(contiguous) and 0 < np.count_nonzero(contiguous) < batch.size:
            halves = (batch.only(contiguous), batch.only(~contiguous))
            return [choice for half in halves for choice in choose(half, target, large)]
    # The kernel's loop over axis 1 is the fast one, so a very short axis must not take its place.
    while len(simple.axes) > 2 and _is_short(simple.axes[1], 4) and _is_narrow(simple):
        simple = simple.unrolled(1)
    return [_rows(simple, target, False, large)]


def _rows(batch: Batch, target: Target, repeats: bool, large: bool) -> Choice:
    kernel = move_rows(batch.conversion, target.vector_bytes, repeats, large)
    return Choice(kernel, batch._replace(axes=[*batch.axes, _ONE_ROW][: max(2, len(batch.axes))]))


def _is_short(axis: Axis, limit: int) -> bool:
    return is_uniform(axis.extent) and axis.extent <= limit


def _is_narrow(batch: Batch) -> bool:
    """Whether rows are short and so many that a table entry for each few of them is no burden."""
    repeats = math.prod(largest(axis.extent) for axis in batch.axes[2:])
    return largest(batch.axes[0].extent) <= 256 and repeats >= 64


def _by_element(batch: Batch, target: Target, large: bool) -> Choice | None:
    """A fill or a transposition: moves whose rows are one word, which vectors must gather."""
    word, *axes = batch.axes
    if batch.conversion.is_copy and is_uniform(word.extent) and word.extent in _WORD_SIZES:
        batch = batch._replace(conversion=Conversion.of_words(word.extent))
    elif not every(word.extent == 1):
        return None
    sizes = Pair(*(dtype.itemsize for dtype in batch.conversion[:2]))
    if not axes:
        return None
    if every((axes[0].source == 0) & (axes[0].target == sizes.target)):
        return _rows(batch._replace(axes=axes), target, True, large)

    in_words = batch._replace(axes=[Axis(*sizes, 1), *axes])
    # Each side's contiguous axis. If it is the moves themselves that are neighbours, it is None.
    dense = [
        next((i for i, axis in enumerate(axes) if every(abs(axis[side]) == sizes[side])), None)
        for side in (SOURCE, TARGET)
    ]
    listed = None
    if dense.count(None) == 1:
        listed = 1 - dense.index(None)
        if not _are_neighbours(batch, 1 - listed, sizes[1 - listed]):
            return None
        dense[1 - listed] = len(axes)
        axes.append(Axis(*(0 if side == listed else sizes[side] for side in (0, 1)), batch.size))
        batch = batch.map(1, lambda values: values.item(0))
    along_source, along_target = dense
    if along_source is None or along_target is None or along_source == along_target:
        return None
    columns, rows = axes[along_target], axes[along_source]
    others = [axis for i, axis in enumerate(axes) if i not in dense]

    for short, long in ((columns, rows), (rows, columns)):
        if listed is None and _is_short(short, _MOST_WOVEN_WORDS):
            strands = in_words._replace(axes=[in_words.axes[0], short, long, *others]).unrolled(1)
            if choice := _woven(strands, short.extent, target):
                return choice

    height, width = (
        min(
            batch.conversion.lanes(target.vector_bytes), 1 << smallest(axis.extent).bit_length() - 1
        )
        for axis in (rows, columns)
    )
    width = min(width, height, _WIDEST_TILE)
    if width < 4 or not every((rows.source > 0) & (columns.target > 0)):
        return None
    kernel = move_transposed(batch.conversion, height, width, listed, large)
    return Choice(kernel, batch._replace(axes=[columns, rows, *others]), tile=(64, 64))


def _are_neighbours(batch: Batch, side: int, itemsize: int) -> bool:
    """Whether like moves lie an element apart on one side, and in successive slots on the other."""
    steps, other = np.arange(batch.size), 1 - side
    alike = [batch.slots[side], batch.offsets[other], *sum(batch.axes, ()), *batch.quants]
    return (
        batch.size > 1
        and all(map(is_uniform, alike))
        and every(batch.slots[other] == entry(batch.slots[other], 0) + steps)
        and every(batch.offsets[side] == entry(batch.offsets[side], 0) + steps * itemsize)
    )


def _woven(batch: Batch, group: int, target: Target) -> Choice | None:
    """For each `group` moves whose narrow rows alternate on one side and are dense on the other."""
    if not 1 < group <= _MOST_WOVEN_WORDS or len(batch.axes) < 2:
        return None
    row, rows, *outer = batch.axes
    conversion, extents = batch.conversion, [entry(row.extent, i) for i in range(group)]
    unit = 1
    if conversion.is_copy:
        word = math.gcd(_WORD_SIZES[-1], *(extent * row.target for extent in extents))
        conversion, unit = Conversion.of_words(word), word // row.target
    widths = tuple(extent // unit for extent in extents)
    if sum(widths) > _MOST_WOVEN_WORDS or (group > _MOST_UNEQUAL_STRANDS and max(widths) > 1):
        return None

    # A batch of several groups comes from unrolling, so its first group speaks for them all.
    def is_shared(values: object) -> bool:
        return len({entry(values, i) for i in range(group)}) == 1

    if not all(map(is_shared, [rows.extent, *(axis.extent for axis in outer), *batch.quants])):
        return None
    for woven, other in ((TARGET, SOURCE), (SOURCE, TARGET)):
        offsets, size = batch.offsets[woven], row[woven]
        if (
            every(rows[woven] == sum(extents) * size)
            and every(rows[other] == row.extent * row[other])
            and all(map(is_shared, [batch.slots[woven], *(axis[woven] for axis in outer)]))
            and is_uniform(size)
            and _follow_on(offsets, [extent * size for extent in extents])
        ):
            kernel = move_woven(conversion, target.vector_bytes, widths, woven)
            return Choice(kernel, batch, group, tile=(64, max(extents)))
    return None


def _follow_on(offsets: object, sizes: list[int]) -> bool:
    """Whether, in every group, each move starts where the row of the one before it ends."""
    if not isinstance(offsets, np.ndarray):
        return False
    groups = offsets.reshape(-1, len(sizes))
    return bool((groups[:, 1:] - groups[:, :-1] == sizes[:-1]).all())
