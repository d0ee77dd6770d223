"""Moves to steps: picks the kernel for a batch of moves, and cuts the work into even tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from abut.compute.move.batch import Batch, BatchAxis, Column, Pair, entry, is_uniform, largest
from abut.compute.move.choice import WORD_SIZES, Choice, choose, woven_word
from abut.compute.move.conversions import can_cast, conversion_of, quant_words
from abut.compute.move.dense import move_dense, move_dense_columns, move_dense_woven, move_padded
from abut.compute.move.table import MOST_PARTS
from abut.ir.errors import UnsupportedError
from abut.ir.move import Move
from abut.ir.spec import Array, ceil_divide
from abut.ir.step import Argument, Step
from abut.ir.target import Target
from abut.ir.view import View

_NO_ADDRESSES = View.of_constant(np.zeros(1, np.int64))
_TASK_BYTES = 64 << 10
# Moves that share cache lines must find them still in the first level of cache.
_NARROW_TASK_BYTES, _NARROW_ROW_BYTES = 16 << 10, 32
_DENSE_TASK_BYTES = 512 << 10  # larger, since a task that changes threads changes caches too
_LEAST_PIECE_BYTES = 1024  # of one move in one task, on average


def lower_moves(moves: Sequence[Move], target: Target) -> list[Step]:
    steps = []
    for source, destination, *quants in moves:
        if 0 in source.shape:
            continue
        conversion = conversion_of(source.dtype, destination.dtype, *quants)
        axes = list(map(BatchAxis, source.strides, destination.strides, source.shape))
        words = [word for quant in quants for word in quant_words(quant)] if any(quants) else []
        batch = Batch(conversion, 1, Pair(0, 0), Pair(0, 0), axes, words)
        views = {"source": source, "target": destination, "addresses": _NO_ADDRESSES}
        steps += lower_batch(batch, views, target)
    return steps


def lower_batch(
    batch: Batch, views: dict[str, View], target: Target, large: bool = False
) -> list[Step]:
    """`views` are the "source", the "target" and the "addresses" that the batch refers to.

    A `large` batch is part of a job whose data does not fit in the caches.
    """
    source_type, target_type = batch.conversion.source, batch.conversion.target
    if not can_cast(source_type, target_type, target):
        raise UnsupportedError(f"the {target.kind} cannot cast {source_type} to {target_type}")
    return [_step(choice, views) for choice in choose(batch, target, large)]


def is_large(nbytes: int, target: Target) -> bool:
    """Whether so little of a result would stay in the caches that it may as well bypass them."""
    return nbytes > target.shared_cache * 3 // 4


def dense_step(
    table: View, most_bytes: int, target: Target, fill_size: int = 0, widths: Sequence[int] = ()
) -> Step:
    """Joins the dense inputs in `measure`'s `table`, into between half of `most_bytes` and all.

    With a `fill_size`, elements of that size pad each input. `widths` are those of narrow rows.
    """
    usual = most_bytes * 3 // 4
    vector_bytes, large = target.vector_bytes, is_large(usual, target)
    kernel = move_dense(vector_bytes, 64 if "avx512vbmi" in target.features else 16, large)
    if fill_size:
        kernel = move_padded(fill_size, vector_bytes, large)
    elif all(widths) and (word := woven_word(widths)):
        kernel = move_dense_woven(word, vector_bytes, tuple(width // word for width in widths))
    elif len(set(widths)) == 1 and widths[0] in WORD_SIZES and widths[1:]:
        tile_width = min(1 << len(widths).bit_length() - 1, vector_bytes // widths[0])
        kernel = move_dense_columns(widths[0], tile_width, vector_bytes, large)
    shares = min(most_bytes // (2 * _TASK_BYTES), target.threads)
    tasks = min(max(shares, most_bytes // _DENSE_TASK_BYTES, 1), MOST_PARTS)
    return Step(kernel, (tasks,), {"table": table}, traffic=2 * usual)


def _step(choice: Choice, views: dict[str, View]) -> Step:
    batch = choice.batch
    source_size, target_size = batch.conversion.itemsizes
    rows = math.prod(axis.extent for axis in batch.axes[1:])
    sizes = rows * batch.axes[0].extent * target_size
    total = batch.total(sizes)

    rows_first = _interleaves(batch)
    is_narrow = rows_first and total < largest(rows) * batch.size * _NARROW_ROW_BYTES
    task_bytes = _NARROW_TASK_BYTES if is_narrow else _TASK_BYTES
    parts = (total if rows_first else largest(sizes)) // task_bytes
    parts = max(1, min(parts, total // (batch.size * _LEAST_PIECE_BYTES), MOST_PARTS))
    row_parts, column_parts = choice.cut(parts, largest(rows))
    groups = batch.size // choice.group
    runs = min(ceil_divide(total, row_parts * column_parts * task_bytes), groups)
    grid = (row_parts, runs, column_parts) if rows_first else (runs, row_parts, column_parts)

    arguments: dict[str, Argument] = {
        **views,
        "moves": _table(batch, rows),
        "bounds": View.of_constant(_even_runs(sizes, groups, runs, choice.group)),
        "rank": len(batch.axes),
        "rows_first": int(rows_first),
    }
    return Step(choice.kernel, grid, arguments, traffic=total + total // target_size * source_size)


def _table(batch: Batch, rows: Column) -> View:
    """The moves as `abut.compute.move.table` reads them."""
    words = [*batch.slots, *batch.offsets, rows, *sum(batch.axes, ()), *batch.quants]
    view = View.dense((batch.size, len(words)), _NO_ADDRESSES.dtype)
    table = view.allocate_constant()
    table[:] = [word if is_uniform(word) else 0 for word in words]
    for position, word in enumerate(words):
        if not is_uniform(word):
            table[:, position] = word
    return view


def _interleaves(batch: Batch) -> bool:
    """Whether the second move starts among the rows of the first, in the source or the target."""
    return batch.size > 1 and any(
        is_uniform(slots) and abs(entry(offsets, 1) - entry(offsets, 0)) < abs(entry(strides, 0))
        for slots, offsets, strides in zip(batch.slots, batch.offsets, batch.axes[-1], strict=False)
    )


def _even_runs(sizes: Column, groups: int, runs: int, group: int) -> Array:
    """Where each of `runs` runs of whole groups starts, so that they hold equal bytes."""
    if is_uniform(sizes) or runs == 1:
        return np.arange(runs + 1) * groups // runs * group
    ends = sizes.cumsum()[group - 1 :: group]
    return np.searchsorted(ends, np.linspace(0, ends[-1], runs + 1), "right") * group
