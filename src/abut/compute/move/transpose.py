"""Moves whose source is contiguous from row to row and whose target is contiguous along a row."""

from __future__ import annotations

from abut.compute.move.convert import Conversion
from abut.compute.move.lanes import transposed
from abut.compute.move.table import SOURCE, TARGET, MoveTable
from abut.lang import U8, Builder, Cpu, Expr, Pointer, kernel, minimum

_PREFETCH_BYTES = 128


@kernel
def move_transposed(
    k: Builder, conversion: Conversion, height: int, width: int, listed: int | None, large: bool
) -> None:
    """Moves tiles of `height` rows by `width` columns; the last ones overlap their neighbours.

    The lines of the `listed` side, the source's columns or the target's rows, are separate arrays,
    in consecutive slots. A `large` move is one whose data is not in the caches.
    """
    table, ahead = MoveTable(k, conversion), _PREFETCH_BYTES // conversion.source.itemsize
    for piece in table.pieces(height, width):
        move, quants = piece.move, table.quants(piece.move)
        corners = table.locate(move, piece.row - piece.position)
        strides = (table.stride(move, SOURCE, 0), table.stride(move, TARGET, 1))
        last_row, last_column = table.extent(move, 1) - height, table.extent(move, 0) - width
        if listed is not None:
            addresses = table.addresses(move, listed)
            corners[listed] += -addresses[0]

        def lines(side: int, first: Expr, count: int, start: Expr) -> list[Pointer]:
            corner = corners[side] + start * conversion.types[side].itemsize
            if side == listed:
                found = [corner + (addresses + first)[i] for i in range(count)]
            else:
                found = [corner + first * strides[side]]
                for _ in range(1, count):
                    found.append(found[-1] + strides[side])
            return [line.reinterpret(conversion.types[side]) for line in found]

        for row in k.range(piece.position, piece.position + piece.rows, height):
            top = minimum(row, last_row)
            for column in k.range(piece.column, piece.column + piece.columns, width):
                left = minimum(column, last_column)
                sources = lines(SOURCE, left, width, top)
                # The processor's own prefetcher follows only a few lines at a time.
                for source in sources if large or listed == SOURCE else ():
                    Cpu(k).prefetch(source + ahead, 2)
                rows = transposed([source.load(0, height) for source in sources])
                for target, values in zip(lines(TARGET, top, height, left), rows, strict=True):
                    if large and listed != TARGET:
                        Cpu(k).prefetch(target.reinterpret(U8) + strides[TARGET] * height, 2)
                    target.store(0, conversion.apply(values, quants))
