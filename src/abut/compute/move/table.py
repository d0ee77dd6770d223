"""The table of moves that every move kernel reads, and how tasks share it out.

A move is a stack of rows. Its axis 0 runs along a row, axis 1 from row to row, and any further axes
repeat those. Offsets and strides count bytes. An element lies at its buffer's address, plus the
entry in `addresses` that its slot names, plus its offset: so one table can serve arrays that lie
anywhere in memory, and lie elsewhere at the next call.

A task takes a run of moves, and the same fraction of the rows and of the columns of each. Inputs
that interleave are thus written together, while their part of the output is in cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from abut.compute.move.convert import Conversion
from abut.lang import F32, INDEX, U8, U32, Builder, Expr, Pointer, minimum, select

SOURCE, TARGET = 0, 1

# The words of a move. After its axes come four float32 words, if either side is quantized.
_SLOTS, _OFFSETS, _ROWS, _AXES = 0, 2, 4, 5
_AXIS_WORDS = 3  # the source's stride, the target's, the extent

_FRACTION_BITS = 22
MOST_PARTS = 1 << _FRACTION_BITS


class MovePiece(NamedTuple):
    """Neighbouring rows of one move, from `row`, which is at `position` along axis 1."""

    move: Expr
    row: Expr
    position: Expr
    rows: Expr
    column: Expr
    columns: Expr


class MoveTable:
    def __init__(self, k: Builder, conversion: Conversion) -> None:
        self.k = k
        self._conversion = conversion
        self._moves = k.reads("moves", INDEX)
        self._addresses = k.reads("addresses", INDEX).pointer
        self._buffers = (k.reads("source", U8).pointer, k.writes("target", U8).pointer)
        self._rank = k.size("rank")

    def extent(self, move: Expr, axis: Expr | int) -> Expr:
        return self._moves.at(move)[_AXES + axis * _AXIS_WORDS + 2]

    def stride(self, move: Expr, side: int, axis: Expr | int) -> Expr:
        return self._moves.at(move)[_AXES + axis * _AXIS_WORDS + side]

    def quants(self, move: Expr) -> list[Expr]:
        if not self._conversion.is_quantized:
            return []
        words = self._moves.at(move) + (_AXES + self._rank * _AXIS_WORDS)
        return [words[index].cast(U32).bitcast(F32) for index in range(4)]

    def addresses(self, move: Expr, side: int) -> Pointer:
        """The entries of `addresses` from the move's own slot on."""
        return self._addresses + self._moves.at(move)[_SLOTS + side]

    def locate(self, move: Expr, row: Expr) -> list[Pointer]:
        """The first byte of a row, in the source and in the target."""
        k, sides, last = self.k, (SOURCE, TARGET), self._rank - 1
        offsets = [k.variable(self._moves.at(move)[_OFFSETS + side]) for side in sides]
        rest = k.variable(row)
        for axis in k.range(1, last):
            extent = self.extent(move, axis)
            for side in sides:
                offsets[side].value += rest.value % extent * self.stride(move, side, axis)
            rest.value //= extent
        return [
            self._buffers[side]
            + self.addresses(move, side)[0]
            + (offsets[side].value + rest.value * self.stride(move, side, last))
            for side in sides
        ]

    def pieces(self, row_grain: int, column_grain: int, group: int = 1) -> Iterator[MovePiece]:
        """The work of each task. Of every `group` moves, only the first is visited."""
        k = self.k
        bounds, rows_first = k.reads("bounds", INDEX).pointer, k.size("rows_first").equals(1)
        for slow, fast, column_part in k.tasks(3):
            run, row_part = select(rows_first, fast, slow), select(rows_first, slow, fast)
            row_share = _share(row_part, select(rows_first, k.grid(0), k.grid(1)))
            column_share = _share(column_part, k.grid(2))
            for move in k.range(bounds[run], bounds[run + 1], group):
                first_row, stop_row = _cut(self._moves.at(move)[_ROWS], row_share, row_grain)
                column, stop_column = _cut(self.extent(move, 0), column_share, column_grain)
                height, cursor = self.extent(move, 1), k.variable(first_row)
                with k.loop():
                    row = cursor.value
                    k.leave(row >= stop_row)
                    position = k.variable(row)
                    with k.when(row >= height):
                        position.value %= height
                    rows = minimum(stop_row - row, height - position.value)
                    yield MovePiece(move, row, position.value, rows, column, stop_column - column)
                    cursor.value = row + rows


def _share(part: Expr, parts: Expr) -> list[Expr]:
    """Where a part starts and stops, as fixed-point fractions, which spare each move a division."""
    return [(edge << _FRACTION_BITS) // parts for edge in (part, part + 1)]


def _cut(extent: Expr, share: list[Expr], grain: int) -> list[Expr]:
    edges = ((extent * fraction) >> _FRACTION_BITS for fraction in share)
    return [minimum((edge + (grain - 1)) & -grain, extent) for edge in edges]
