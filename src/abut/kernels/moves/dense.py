"""Joins of dense inputs, read straight from the walk's table so that they need no planning."""

from __future__ import annotations

from collections.abc import Iterator

from abut.kernels.moves import walk
from abut.kernels.moves.convert import Conversion
from abut.kernels.moves.rows import LINE_BYTES, RowMover
from abut.lang import INDEX, U8, Builder, Host, Value, kernel, maximum, minimum


@kernel
def move_dense(k: Builder, vector_bytes: int, large: bool) -> None:
    """Each row of the output holds a row of every input, between the table's edges."""
    host, table = Host(k), k.reads("table", INDEX).pointer
    mover = RowMover(k, Conversion.of_words(1), vector_bytes, 1, large)
    count, total, addresses = table[walk.PARTS], table[walk.TOTAL_BYTES], table + walk.FIRST_PART
    edges, output = addresses + count, host.pointer(table[walk.WHOLE], U8)
    for first, stop in _stretches(k, total):
        cursor, row, column = (
            k.variable(first),
            k.variable(first // edges[count]),
            first % edges[count],
        )
        part, beyond = k.variable(0), k.variable(count)
        with k.loop():  # bisects for the input that holds the first byte
            middle = (part.value + beyond.value) >> 1
            k.leave(middle.equals(part.value))
            for starts_after in k.either(edges[middle] > column):
                (beyond if starts_after else part).value = middle
        skipped = k.variable(column - edges[part.value])
        with k.loop():
            k.leave(cursor.value >= stop)
            width = edges[part.value + 1] - edges[part.value]
            source = host.pointer(addresses[part.value], U8) + (row.value * width + skipped.value)
            length = minimum(width - skipped.value, stop - cursor.value)
            mover.move_any([source, output + cursor.value], length)
            cursor.value += length
            skipped.value, part.value = 0, part.value + 1
            with k.when(part.value.equals(count)):
                part.value, row.value = 0, row.value + 1
    mover.finish()


@kernel
def move_padded(k: Builder, itemsize: int, vector_bytes: int, large: bool) -> None:
    """Each input starts a slot the size of the largest, and the table's FILL word pads it out."""
    host, table, words = Host(k), k.reads("table", INDEX).pointer, Conversion.of_words(itemsize)
    copier = RowMover(k, Conversion.of_words(1), vector_bytes, 1, large)
    filler = RowMover(k, words, vector_bytes, 0, large)
    count, slot, addresses = table[walk.PARTS], table[walk.MOST_BYTES], table + walk.FIRST_PART
    edges, output = addresses + count, host.pointer(table[walk.WHOLE], U8)
    for first, stop in _stretches(k, count * slot):
        for part in k.range(first // slot, (stop + slot - 1) // slot):
            start = part * slot
            low, high = maximum(first, start), minimum(stop, start + slot)
            end = minimum(maximum(start + edges[part + 1] - edges[part], low), high)
            source = host.pointer(addresses[part], U8) + (low - start)
            copier.move_any([source, output + low], end - low)
            filler.move_any([table + walk.FILL, output + end], (high - end) // itemsize)
    copier.finish()


def _stretches(k: Builder, nbytes: Value) -> Iterator[tuple[Value, Value]]:
    """For each task, where its equal share of the output starts and stops."""
    share = (nbytes // k.grid(0) + LINE_BYTES) & -LINE_BYTES
    for (task,) in k.tasks(1):
        with k.when(task * share < nbytes):
            yield task * share, minimum(task * share + share, nbytes)
