"""The join of dense inputs, read straight from the walk's table so that it needs no planning."""

from __future__ import annotations

from abut.kernels.moves import walk
from abut.kernels.moves.convert import Conversion
from abut.kernels.moves.rows import LINE_BYTES, RowMover
from abut.lang import INDEX, U8, Builder, Host, kernel, minimum


@kernel
def move_dense(k: Builder, vector_bytes: int, large: bool) -> None:
    """Each task writes an equal stretch of the output, whose rows hold a row of each input."""
    host, table = Host(k), k.reads("table", INDEX).pointer
    mover = RowMover(k, Conversion.of_words(1), vector_bytes, 1, large)
    count, total, addresses = table[walk.PARTS], table[walk.TOTAL_BYTES], table + walk.FIRST_PART
    edges, output = addresses + count, host.pointer(table[walk.WHOLE], U8)
    share = (total // k.grid(0) + LINE_BYTES) & -LINE_BYTES
    for (task,) in k.tasks(1):
        cursor, stop = k.variable(task * share), minimum(task * share + share, total)
        row, column = (
            k.variable(x) for x in (cursor.value // edges[count], cursor.value % edges[count])
        )
        part, beyond = k.variable(0), k.variable(count)
        with k.loop():  # bisects for the input that holds the first byte
            middle = (part.value + beyond.value) >> 1
            k.leave(middle.equals(part.value))
            for starts_after in k.either(edges[middle] > column.value):
                (beyond if starts_after else part).value = middle
        skipped = k.variable(column.value - edges[part.value])
        with k.loop():
            k.leave(cursor.value >= stop)
            width = edges[part.value + 1] - edges[part.value]
            source = host.pointer(addresses[part.value], U8) + (row.value * width + skipped.value)
            length = minimum(width - skipped.value, stop - cursor.value)
            for lanes, exact in mover.width_classes(length):
                mover.move([source, output + cursor.value], length, lanes, exact, ())
            cursor.value += length
            skipped.value, part.value = 0, part.value + 1
            with k.when(part.value.equals(count)):
                part.value, row.value = 0, row.value + 1
    mover.finish()
