"""Moves into contiguous rows. Any move is one, if need be with rows of a single element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from abut.compute.move.convert import Conversion
from abut.compute.move.lanes import pick
from abut.compute.move.table import SOURCE, TARGET, MoveTable
from abut.ir.view import ALIGNMENT
from abut.lang import Builder, Cpu, Expr, Pointer, kernel, select

LINE_BYTES = ALIGNMENT  # a cache line
# A long row repays a call, or the two lines at its ends that streaming has to read after all.
LONG_ROW_BYTES = 2048
_LEAST_PREFETCHED_BYTES = 16


@kernel
def move_rows(
    k: Builder, conversion: Conversion, vector_bytes: int, step: int, large: bool
) -> None:
    table, mover = MoveTable(k, conversion), RowMover(k, conversion, vector_bytes, step, large)
    for piece in table.pieces(1, LINE_BYTES):
        starts, quants = table.locate(piece.move, piece.row), table.quants(piece.move)
        starts[SOURCE] += piece.column * (step * conversion.source.itemsize)
        starts[TARGET] += piece.column * conversion.target.itemsize
        strides = [table.stride(piece.move, side, 1) for side in (SOURCE, TARGET)]
        for lanes, exact in mover.width_classes(piece.columns):
            for index in k.range(piece.rows):
                row = [starts[side] + index * strides[side] for side in (SOURCE, TARGET)]
                following = [row[side] + piece.rows * strides[side] for side in (SOURCE, TARGET)]
                mover.prefetch(following, piece.columns, lanes, exact)
                mover.move(row, piece.columns, lanes, exact, quants)
    mover.finish()


@dataclass(frozen=True)
class RowMover:
    """Moves a row, given as its first byte in the source and in the target."""

    k: Builder
    conversion: Conversion
    vector_bytes: int
    step: int  # from one element of a source's row to the next: 0 repeats one, and -1 reverses
    large: bool  # the data does not fit in the caches

    def width_classes(self, width: Expr, lanes: int = 0) -> Iterator[tuple[int, bool]]:
        """Branches on the widest vector that fits in `width`, and on whether that is all of it.

        If it is not, the row ends in a vector that overlaps the one before: none needs a mask.
        """
        lanes = lanes or self._widest
        for wider in self.k.either(width > lanes):
            if wider:
                yield lanes, False
                continue
            for exact in self.k.either(width.equals(lanes)):
                if exact:
                    yield lanes, True
                elif lanes > 1:
                    yield from self.width_classes(width, lanes // 2)

    def move(
        self, row: Sequence[Pointer], width: Expr, lanes: int, exact: bool, quants: Sequence[Expr]
    ) -> None:
        k, cpu, itemsize = self.k, Cpu(self.k), self.conversion.target.itemsize
        source, target = map(Pointer.reinterpret, row, self.conversion.types)

        def read(column: Expr | int) -> Expr:
            loaded = _load_every(source + column * self.step, self.step, lanes)
            return self.conversion.apply(loaded, quants).splat(lanes)

        target.store(0, read(0))
        if exact:
            return
        last = width - lanes
        if lanes == self._widest:
            address = cpu.address(target)
            aligned = lanes - (address & (lanes * itemsize - 1)) // itemsize
            is_long = (last * itemsize >= LONG_ROW_BYTES) & (address & (itemsize - 1)).equals(0)
            calls = self.conversion.is_copy and self.step == 1
            for long in k.either(is_long) if self.large or calls else [False]:
                if not long:
                    for column in k.range(aligned, last, lanes):
                        target.store(column, read(column))
                elif self.large:
                    # A line that is both stored and streamed to goes to memory twice, and slowly.
                    head, tail = aligned & (lanes - 1), last - ((last - aligned) & (lanes - 1))
                    target.store(head, read(head))
                    for column in k.range(head + lanes, tail, lanes):
                        cpu.stream(target + column, read(column))
                    target.store(tail, read(tail))
                else:
                    cpu.call("memcpy", address, cpu.address(source), last * itemsize)
        target.store(last, read(last))

    def move_any(self, row: Sequence[Pointer], width: Expr) -> None:
        """Copies one row, whatever its width."""
        for lanes, exact in self.width_classes(width):
            self.move(row, width, lanes, exact, ())

    def prefetch(self, row: Sequence[Pointer], width: Expr, lanes: int, exact: bool) -> None:
        """Asks for a row that comes soon. Short rows defeat the processor's own prefetcher."""
        itemsize = self.conversion.target.itemsize
        if not self.large or lanes * itemsize < _LEAST_PREFETCHED_BYTES:
            return
        stop = select(width * itemsize < LONG_ROW_BYTES, width * itemsize, 0)
        is_wide = lanes == self._widest and not exact
        for offset in self.k.range(0, stop, LINE_BYTES) if is_wide else (0,):
            for start in row:
                Cpu(self.k).prefetch(start + offset, 2)

    def finish(self) -> None:
        if self.large:
            Cpu(self.k).fence()

    @property
    def _widest(self) -> int:
        return self.conversion.lanes(self.vector_bytes)


def _load_every(first: Pointer, step: int, lanes: int) -> Expr:
    """Every `step`-th element, touching nothing beyond the first and the last of them."""
    if step == 0 or lanes == 1:
        return first[0]
    offsets = range(0, lanes * step, step)
    low, high = min(offsets), max(offsets) + 1
    starts = [min(start, high - lanes) for start in range(low, high, lanes)]
    vectors = [(offset - low) // lanes for offset in offsets]
    indices = [v * lanes + offset - starts[v] for v, offset in zip(vectors, offsets, strict=True)]
    return pick([first.load(start, lanes) for start in starts], indices)
