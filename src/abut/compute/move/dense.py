"""Joins of dense inputs, read straight from the table of `measure` so that they need no plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from abut.compute.move.bands import Bands, Parts
from abut.compute.move.convert import Conversion
from abut.compute.move.rows import LINE_BYTES, LONG_ROW_BYTES, RowMover
from abut.interop import measure
from abut.lang import INDEX, U8, Builder, Host, Pointer, Value, kernel, maximum, minimum

_NARROW_BYTES = 128  # in a row of the average input
_BAND_ROWS = 32  # the fewest that repay a band's work for each input
_STAGE_BYTES, _PREFETCH_BYTES = 8 << 10, 1024


@kernel
def move_dense(k: Builder, vector_bytes: int, shuffle_bytes: int, large: bool) -> None:
    parts = _parts(k, k.reads("table", INDEX).pointer)
    mover = RowMover(k, Conversion.of_words(1), vector_bytes, 1, large)
    row_bytes = parts.edges[parts.size]
    is_narrow = (row_bytes < parts.size * _NARROW_BYTES) & (parts.rows >= 2 * _BAND_ROWS)
    for narrow in k.either(is_narrow):
        if narrow:
            bands = Bands(mover, parts, shuffle_bytes)
            for first, stop in _stretches(k, parts.rows, 1, _BAND_ROWS):
                bands.move(first, stop)
            continue
        for first, stop in _stretches(k, parts.rows * row_bytes, LINE_BYTES):
            for staged in k.either(row_bytes < parts.size * LONG_ROW_BYTES) if large else [False]:
                (_move_staged if staged else _move_in_order)(mover, parts, first, stop)
    mover.finish()


@kernel
def move_padded(k: Builder, itemsize: int, vector_bytes: int, large: bool) -> None:
    """Each input starts a slot the size of the largest, and the table's FILL word pads it out."""
    table, words = k.reads("table", INDEX).pointer, Conversion.of_words(itemsize)
    copier = RowMover(k, Conversion.of_words(1), vector_bytes, 1, large)
    filler = RowMover(k, words, vector_bytes, 0, large)
    parts, slot = _parts(k, table), table[measure.WIDEST]
    for first, stop in _stretches(k, parts.size * slot, LINE_BYTES):
        for part in k.range(first // slot, (stop + slot - 1) // slot):
            start = part * slot
            low, high = maximum(first, start), minimum(stop, start + slot)
            end = minimum(maximum(start + parts.width(part), low), high)
            source = Host(k).pointer(parts.addresses[part], U8) + (low - start)
            copier.move_any([source, parts.output + low], end - low)
            filler.move_any([table + measure.FILL, parts.output + end], (high - end) // itemsize)
    copier.finish()


def _parts(k: Builder, table: Pointer) -> Parts:
    count, addresses = table[measure.PARTS], table + measure.FIRST_PART
    output = Host(k).pointer(table[measure.WHOLE], U8)
    return Parts(count, addresses, addresses + count, table[measure.ROWS], output)


def _move_staged(mover: RowMover, parts: Parts, first: Value, stop: Value) -> None:
    """Rows that are too short to stream are put together in the cache first."""
    stage, cached = mover.k.local(U8, _STAGE_BYTES), dataclasses.replace(mover, large=False)
    for start in mover.k.range(first, stop, _STAGE_BYTES):
        end = minimum(start + _STAGE_BYTES, stop)
        _move_in_order(cached, parts._replace(output=stage + -start), start, end, _PREFETCH_BYTES)
        mover.move_any([stage, parts.output + start], end - start)


def _move_in_order(
    mover: RowMover, parts: Parts, first: Value, stop: Value, ahead: int = 0
) -> None:
    """Writes the output's bytes from `first` to `stop`, and prefetches each input `ahead`."""
    k, count, edges = mover.k, parts.size, parts.edges
    cursor, row, column = k.variable(first), k.variable(first // edges[count]), first % edges[count]
    part, beyond = k.variable(0), k.variable(count)
    with k.loop():  # bisects for the input that holds the first byte
        middle = (part.value + beyond.value) >> 1
        k.leave(middle.equals(part.value))
        for starts_after in k.either(edges[middle] > column):
            (beyond if starts_after else part).value = middle
    skipped = k.variable(column - edges[part.value])
    with k.loop():
        k.leave(cursor.value >= stop)
        width = parts.width(part.value)
        source = Host(k).pointer(parts.addresses[part.value], U8) + row.value * width
        length = minimum(width - skipped.value, stop - cursor.value)
        if ahead:
            for offset in k.range(ahead, length + ahead, LINE_BYTES):
                Host(k).prefetch(source + skipped.value + offset, 2)
        mover.move_any([source + skipped.value, parts.output + cursor.value], length)
        cursor.value += length
        skipped.value, part.value = 0, part.value + 1
        with k.when(part.value.equals(count)):
            part.value, row.value = 0, row.value + 1


def _stretches(
    k: Builder, total: Value, grain: int, least: int = 1
) -> Iterator[tuple[Value, Value]]:
    """Where each task's share starts and stops. Some get none, so that the rest get `least`."""
    shares = minimum(k.grid(0), maximum(total // least, 2))
    for (task,) in k.tasks(1):
        edges = (one * shares // k.grid(0) * total // shares for one in (task, task + 1))
        first, stop = (minimum((edge + (grain - 1)) & -grain, total) for edge in edges)
        with k.when(first < stop):
            yield first, stop
