"""Moves whose rows are contiguous. Any move is one, if need be with rows of a single element."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from abut.kernels.moves.convert import Conversion
from abut.kernels.moves.table import SOURCE, TARGET, Table
from abut.lang import Builder, Host, Pointer, Value, kernel, select

_LINE_BYTES = 64
# A streamed row begins and ends in lines that it has to read, so it must be long to gain.
_LEAST_STREAMED_BYTES = 1024
_LEAST_PREFETCHED_BYTES = 16


@kernel
def move_rows(
    k: Builder, conversion: Conversion, vector_bytes: int, repeats: bool, large: bool
) -> None:
    """With `repeats`, a row of the source is one element. A `large` move exceeds the caches."""
    table, widest = Table(k, conversion), conversion.lanes(vector_bytes)
    itemsize = conversion.target.itemsize
    for piece in table.pieces(1, _LINE_BYTES):
        move, width = piece.move, piece.columns
        starts, quants = table.locate(move, piece.row), table.quants(move)
        strides = [table.stride(move, side, 1) for side in (SOURCE, TARGET)]

        for lanes, exact in _width_classes(k, width, widest):
            for row in k.range(piece.rows):
                rows = [start + row * stride for start, stride in zip(starts, strides, strict=True)]
                source, target = map(Pointer.reinterpret, rows, conversion.types)
                target += piece.column

                def read(column: Value | int) -> Value:
                    if repeats:
                        return conversion.apply(source[0], quants).splat(lanes)
                    return conversion.apply(source.load(piece.column + column, lanes), quants)

                if large and lanes * itemsize >= _LEAST_PREFETCHED_BYTES:
                    ahead = [
                        row + piece.rows * stride for row, stride in zip(rows, strides, strict=True)
                    ]
                    _prefetch(k, ahead, width * itemsize, lanes == widest and not exact)
                target.store(0, read(0))
                if exact:
                    continue
                if lanes == widest:
                    _move_middle(k, read, target, width - lanes, lanes, large)
                target.store(width - lanes, read(width - lanes))
    if large:
        Host(k).fence()


def _width_classes(k: Builder, width: Value, lanes: int) -> Iterator[tuple[int, bool]]:
    """Branches on the widest vector that fits in `width`, and on whether that is all of it.

    A row that is not ends in a vector that overlaps the one before, so no row needs a mask.
    """
    for wider in k.either(width > lanes):
        if wider:
            yield lanes, False
            continue
        for exact in k.either(width.equals(lanes)):
            if exact:
                yield lanes, True
            elif lanes > 1:
                yield from _width_classes(k, width, lanes // 2)


def _prefetch(k: Builder, rows: list[Pointer], nbytes: Value, wide: bool) -> None:
    """Asks for the rows that the next task starts on: short ones defeat the processor's guess."""
    stop = select(nbytes < _LEAST_STREAMED_BYTES, nbytes, 0)
    for offset in k.range(0, stop, _LINE_BYTES) if wide else (0,):
        for row in rows:
            Host(k).prefetch(row + offset, 2)


def _move_middle(
    k: Builder,
    read: Callable[[Value], Value],
    target: Pointer,
    stop: Value,
    lanes: int,
    large: bool,
) -> None:
    """The aligned vectors between a row's first and its last, which starts at `stop`."""
    host, itemsize = Host(k), target.type.itemsize
    address = host.address(target)
    first = lanes - (address & (lanes * itemsize - 1)) // itemsize
    can_stream = (stop * itemsize >= _LEAST_STREAMED_BYTES) & (address & (itemsize - 1)).equals(0)
    for streamed in k.either(can_stream) if large else [False]:
        for column in k.range(first, stop, lanes):
            if streamed:
                host.stream(target + column, read(column))
            else:
                target.store(column, read(column))
