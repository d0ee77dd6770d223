"""Groups of narrow moves that interleave, such as colour planes to pixels or pixels to planes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from abut.compute.move.convert import Conversion
from abut.compute.move.lanes import pick
from abut.compute.move.table import SOURCE, TARGET, MoveTable
from abut.lang import Builder, Expr, Pointer, kernel, minimum

MOST_WOVEN_WORDS = 8  # in one row of all the strands together


@kernel
def move_woven(
    k: Builder, conversion: Conversion, vector_bytes: int, widths: tuple[int, ...], woven: int
) -> None:
    """Each move of a group has rows of one of the `widths`.

    On the `woven` side the group's rows alternate, and on the other each move's rows are dense.
    """
    table = MoveTable(k, conversion)
    for piece in table.pieces(64, 1, group=len(widths)):
        quants = table.quants(piece.move)
        starts = [table.locate(piece.move + i, piece.row) for i in range(len(widths))]
        # Each side as its dense strands: an address, and the elements in a row.
        sources, targets = (
            [(starts[0][side].reinterpret(type), sum(widths))]
            if side == woven
            else [(at[side].reinterpret(type), n) for at, n in zip(starts, widths, strict=True)]
            for side, type in zip((SOURCE, TARGET), conversion.types, strict=True)
        )
        weave(k, conversion, vector_bytes, sources, targets, piece.rows, quants)


def weave(
    k: Builder,
    conversion: Conversion,
    vector_bytes: int,
    sources: Sequence[tuple[Pointer, int]],
    targets: Sequence[tuple[Pointer, int]],
    count: Expr,
    quants: Sequence[Expr],
) -> None:
    """`count` rows from several strands to one, or from one to several."""
    lanes, widths = conversion.lanes(vector_bytes), [n for _, n in max(sources, targets, key=len)]
    for fills_vector in k.either(count >= lanes):
        rows = lanes if fills_vector else 1
        order = weaving_order(widths, rows, inverse=len(targets) > 1)
        for next_row in k.range(0, count, rows):
            row = minimum(next_row, count - rows)
            loaded = [
                source.load(row * width + i * rows, rows)
                for source, width in sources
                for i in range(width)
            ]
            picks = (order[i : i + rows] for i in range(0, len(order), rows))
            for target, width in targets:
                for i in range(width):
                    values = conversion.apply(pick(loaded, next(picks)), quants)
                    target.store(row * width + i * rows, values)


def weaving_order(widths: Sequence[int], rows: int, inverse: bool) -> list[int]:
    """For each element of `rows` woven rows, its index in the strands laid end to end."""
    strands = list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))
    order = [
        start * rows + row * width + column
        for row in range(rows)
        for start, width in strands
        for column in range(width)
    ]
    return sorted(range(len(order)), key=order.__getitem__) if inverse else order
