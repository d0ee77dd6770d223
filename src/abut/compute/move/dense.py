"""Joins of dense inputs, read straight from the table of `measure` so that they need no plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from abut.compute.move.convert import Conversion
from abut.compute.move.interleave import Interleaver, Parts
from abut.compute.move.lanes import transposed
from abut.compute.move.rows import LINE_BYTES, LONG_ROW_BYTES, RowMover
from abut.compute.move.weave import weave
from abut.interop import measure
from abut.lang import INDEX, U8, Builder, Cpu, Expr, Pointer, kernel, maximum, minimum, select

_NARROW_BYTES = 128  # in a row of the average input
_BAND_ROWS = 32  # the fewest that repay a band's work for each input
_COLUMN_BYTES, _BAND_BYTES = 128, 128 << 10  # of each input in a band, and of all
_STAGE_BYTES, _PREFETCH_BYTES = 8 << 10, 1024


@kernel
def move_dense(k: Builder, vector_bytes: int, shuffle_bytes: int, large: bool) -> None:
    parts = _parts(k, k.reads("table", INDEX).pointer)
    mover = RowMover(k, Conversion.of_words(1), vector_bytes, 1, large)
    row_bytes = parts.edges[parts.size]
    is_narrow = (row_bytes < parts.size * _NARROW_BYTES) & (parts.rows >= 2 * _BAND_ROWS)
    for narrow in k.either(is_narrow):
        if narrow:
            interleaver = Interleaver(mover, parts, shuffle_bytes)
            for first, stop in _shares(k, parts.rows, 1, _BAND_ROWS):
                interleaver.move(first, stop)
            continue
        for first, stop in _shares(k, parts.rows * row_bytes, LINE_BYTES):
            for staged in k.either(row_bytes < parts.size * LONG_ROW_BYTES) if large else [False]:
                (_move_staged if staged else _move_in_order)(mover, parts, first, stop)
    mover.finish()


@kernel
def move_padded(k: Builder, itemsize: int, vector_bytes: int, large: bool) -> None:
    """Each input has a slot of the widest size, which the table's FILL word pads out."""
    table, words = k.reads("table", INDEX).pointer, Conversion.of_words(itemsize)
    copier = RowMover(k, Conversion.of_words(1), vector_bytes, 1, large)
    filler = RowMover(k, words, vector_bytes, 0, large)
    parts, slot = _parts(k, table), table[measure.WIDEST]
    for first, stop in _shares(k, parts.size * slot, LINE_BYTES):
        for part in k.range(first // slot, (stop + slot - 1) // slot):
            start, gap = part * slot, slot - parts.width(part)
            margin = select(table[measure.PADS_START].equals(0), 0, gap)
            own, filled = start + margin, select(margin.equals(0), start + slot - gap, start)
            low, high = maximum(first, own), minimum(stop, own + slot - gap)
            source = Cpu(k).pointer(parts.addresses[part], U8) + (low - own)
            copier.move_any([source, parts.output + low], maximum(high - low, 0))
            low, high = maximum(first, filled), minimum(stop, filled + gap)
            count = maximum(high - low, 0) // itemsize
            filler.move_any([table + measure.FILL, parts.output + low], count)
    copier.finish()


@kernel
def move_dense_woven(k: Builder, word: int, vector_bytes: int, widths: tuple[int, ...]) -> None:
    """For a few inputs whose rows have these `widths` in words."""
    parts, words = _parts(k, k.reads("table", INDEX).pointer), Conversion.of_words(word)
    type, cpu = words.types[0], Cpu(k)
    for first, stop in _shares(k, parts.rows, LINE_BYTES):
        starts = (cpu.pointer(parts.addresses[number], type) for number in range(len(widths)))
        sources = [(start + first * n, n) for start, n in zip(starts, widths, strict=True)]
        target = parts.output.reinterpret(type) + first * sum(widths)
        weave(k, words, vector_bytes, sources, [(target, sum(widths))], stop - first, ())


@kernel
def move_dense_columns(
    k: Builder, word: int, tile_width: int, vector_bytes: int, large: bool
) -> None:
    """For `side` or more inputs whose rows are one word, in bands that stay in the cache."""
    parts, words = _parts(k, k.reads("table", INDEX).pointer), Conversion.of_words(word)
    type, cpu, lanes = words.types[0], Cpu(k), words.lanes(vector_bytes)
    mover, height = (
        RowMover(k, Conversion.of_words(1), vector_bytes, 1, large),
        _COLUMN_BYTES // word,
    )
    # Beyond the caches, a band is put together first, so that it can be streamed out.
    stage = cpu.address(k.local(U8, _BAND_BYTES)) if large else 0
    is_staged, row_bytes = parts.size <= large * _BAND_BYTES // _COLUMN_BYTES, parts.size * word
    for first, stop in _shares(k, parts.rows, LINE_BYTES):
        for next_top in k.range(first, stop, height):
            # Tiles at the edges overlap their neighbours, and write the same values again.
            top, bottom = minimum(next_top, stop - lanes), minimum(next_top + height, stop)
            output = parts.output + top * row_bytes
            band = cpu.pointer(select(is_staged, stage, cpu.address(output)), type)
            for next_left in k.range(0, parts.size, tile_width):
                left = minimum(next_left, parts.size - tile_width)
                columns = [
                    cpu.pointer(parts.addresses[left + n], type) + top for n in range(tile_width)
                ]
                for next_row in k.range(0, bottom - top, lanes):
                    row = minimum(next_row, bottom - top - lanes)
                    for column in columns if large else ():
                        cpu.prefetch(column + (row + height), 2)
                    lines, place = (
                        transposed([x.load(row, lanes) for x in columns]),
                        k.variable(row * parts.size + left),
                    )
                    for line in lines:
                        band.store(place.value, line)
                        place.value += parts.size
            if large:
                with k.when(is_staged):
                    mover.move_any([band.reinterpret(U8), output], (bottom - top) * row_bytes)
    mover.finish()


def _parts(k: Builder, table: Pointer) -> Parts:
    count, addresses = table[measure.PARTS], table + measure.FIRST_PART
    output = Cpu(k).pointer(table[measure.WHOLE], U8)
    return Parts(count, addresses, addresses + count, table[measure.ROWS], output)


def _move_staged(mover: RowMover, parts: Parts, first: Expr, stop: Expr) -> None:
    """Rows that are too short to stream are put together in the cache first."""
    stage, cached = mover.k.local(U8, _STAGE_BYTES), dataclasses.replace(mover, large=False)
    for start in mover.k.range(first, stop, _STAGE_BYTES):
        end = minimum(start + _STAGE_BYTES, stop)
        _move_in_order(cached, parts._replace(output=stage + -start), start, end, _PREFETCH_BYTES)
        mover.move_any([stage, parts.output + start], end - start)


def _move_in_order(mover: RowMover, parts: Parts, first: Expr, stop: Expr, ahead: int = 0) -> None:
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
        source = Cpu(k).pointer(parts.addresses[part.value], U8) + row.value * width
        length = minimum(width - skipped.value, stop - cursor.value)
        if ahead:
            for offset in k.range(ahead, length + ahead, LINE_BYTES):
                Cpu(k).prefetch(source + skipped.value + offset, 2)
        mover.move_any([source + skipped.value, parts.output + cursor.value], length)
        cursor.value += length
        skipped.value, part.value = 0, part.value + 1
        with k.when(part.value.equals(count)):
            part.value, row.value = 0, row.value + 1


def _shares(k: Builder, total: Expr, grain: int, least: int = 1) -> Iterator[tuple[Expr, Expr]]:
    """Where each task's share starts and stops. Some get none, so that the rest get `least`."""
    shares = minimum(k.grid(0), maximum(total // least, 2))
    for (task,) in k.tasks(1):
        edges = (one * shares // k.grid(0) * total // shares for one in (task, task + 1))
        first, stop = (minimum((edge + (grain - 1)) & -grain, total) for edge in edges)
        with k.when(first < stop):
            yield first, stop
