"""Moves whose source is contiguous from row to row and whose target is contiguous along a row."""

from __future__ import annotations

from collections.abc import Sequence

from abut.kernels.moves.convert import Conversion
from abut.kernels.moves.table import SOURCE, TARGET, Table
from abut.lang import Builder, Pointer, Value, kernel, minimum


@kernel
def move_transposed(
    k: Builder, conversion: Conversion, height: int, width: int, listed: int | None
) -> None:
    """Moves tiles of `height` rows by `width` columns; the last ones overlap their neighbours.

    The lines of the `listed` side, the source's columns or the target's rows, are separate arrays,
    in consecutive slots.
    """
    table = Table(k, conversion)
    for piece in table.pieces(height, width):
        move, quants = piece.move, table.quants(piece.move)
        corners = table.locate(move, piece.row - piece.position)
        strides = (table.stride(move, SOURCE, 0), table.stride(move, TARGET, 1))
        last_row, last_column = table.extent(move, 1) - height, table.extent(move, 0) - width

        def line(side: int, index: Value) -> Pointer:
            addresses = table.addresses(move, side)
            offset = addresses[index] - addresses[0] if side == listed else index * strides[side]
            return (corners[side] + offset).reinterpret(conversion.types[side])

        for row in k.range(piece.position, piece.position + piece.rows, height):
            top = minimum(row, last_row)
            for column in k.range(piece.column, piece.column + piece.columns, width):
                left = minimum(column, last_column)
                lines = [line(SOURCE, left + i).load(top, height) for i in range(width)]
                for i, values in enumerate(transposed(lines)):
                    line(TARGET, top + i).store(left, conversion.apply(values, quants))


def transposed(lines: Sequence[Value]) -> list[Value]:
    """The columns of a power-of-two number of vectors, by rounds of perfect shuffles."""
    count, lanes = len(lines), lines[0].type.lanes
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(lines[: count // 2], lines[count // 2 :], strict=True)
        halves = (zipped[:lanes], zipped[lanes:])
        lines = [first.shuffle(half, second) for first, second in pairs for half in halves]
    return [line.shuffle(range(i, i + count)) for line in lines for i in range(0, lanes, count)]
