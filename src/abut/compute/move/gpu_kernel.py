"""The move kernels of a GPU: by rows, woven and transposed.

One launch serves many moves. On one side they all lie in the same array, the whole. On the listed
side each lies in a part of its own, at an address within one of a few banks of memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from abut.backends.gpu.memory import VECTOR_BYTES
from abut.compute.digits import digits, divide
from abut.compute.move.convert import Conversion
from abut.compute.move.lanes import pick
from abut.compute.move.table import SOURCE, TARGET
from abut.compute.move.weave import weaving_order
from abut.lang import F32, I32, I64, INDEX, U8, U32, Builder, Expr, Pointer, Type, kernel, minimum

THREADS = 128
WARP = 32

# The columns that describe moves. Offsets and strides count bytes, and axis 0 runs along a row.
SLOT, BANK, FIRST_GROUP, GROUPS, OFFSETS, QUANTS, AXES = 0, 1, 2, 3, 4, 6, 10
AXIS_COLUMNS = 3  # the source's stride, the target's, the extent


class Sides(NamedTuple):
    listed: int  # SOURCE or TARGET
    banks: int
    has_long_addresses: bool


class _Moves:
    """A column is an argument of three words: `first + step * move`, or the table's entry there."""

    def __init__(self, k: Builder, sides: Sides) -> None:
        self.k, self.sides = k, sides
        self._table = k.reads("table", INDEX).pointer

    def column(self, number: int, move: Expr | int) -> Expr:
        first, step, is_in_table = self.k.sizes(f"column{number}", 3)
        value = self.k.variable(first + step * move)
        with self.k.when(is_in_table.differs(0)):
            value.value = self._table[value.value]
        return value.value

    def axis(self, number: int, move: Expr | int) -> list[Expr]:
        return [self.column(AXES + number * AXIS_COLUMNS + n, move) for n in range(AXIS_COLUMNS)]

    def move_of_group(self, group: Expr) -> Expr:
        """The move that a group works on. Unless each has just one, this takes a search."""
        k = self.k
        low, high = k.variable(group), k.variable(k.size("count"))
        with k.when(k.grid(1).differs(k.size("count"))):
            low.value = 0
            with k.loop():
                middle = (low.value + high.value) >> 1
                k.leave(middle.equals(low.value))
                for is_beyond in k.either(self.column(FIRST_GROUP, middle) > group):
                    (high if is_beyond else low).value = middle
        return low.value

    def start(self, side: int, move: Expr | int) -> Expr:
        """Where a move's first byte lies, in the whole's bank or in that of its part."""
        is_listed = side == self.sides.listed
        addresses = self.k.reads("addresses" if is_listed else "origin", I64).pointer
        index = self.column(SLOT, move) if is_listed else 0
        offset = self.column(OFFSETS + side, move)
        if self.sides.has_long_addresses:
            return addresses[index] + offset.cast(I64)
        return (addresses + index).reinterpret(INDEX)[0] + offset

    def whole(self) -> Pointer:
        return self._memory("whole", self.sides.listed == SOURCE)

    def bank(self, number: int) -> Pointer:
        return self._memory(f"bank{number}", self.sides.listed == TARGET)

    def bank_of(self, move: Expr) -> Iterator[Pointer]:
        """Records a block for each bank, since no shader can choose a binding as it runs."""
        if self.sides.banks == 1:
            yield self.bank(0)
            return
        chosen = self.column(BANK, move)
        for number in range(self.sides.banks):
            with self.k.when(chosen.equals(number)):
                yield self.bank(number)

    def _memory(self, name: str, is_written: bool) -> Pointer:
        return (self.k.writes if is_written else self.k.reads)(name, U8).pointer


class RowForm(NamedTuple):
    rank: int
    lanes: int
    is_ragged: bool = False  # rows start anywhere: vectors are the target's, cut at the ends
    repeats: bool = False  # a row of the source is one element


@kernel
def move_rows(k: Builder, sides: Sides, conversion: Conversion, rows: RowForm) -> None:
    """In each turn every move advances by the same fraction, so that interleaved ones meet."""
    k.is_exact = True
    moves, lanes = _Moves(k, sides), rows.lanes
    for (turn, group), thread in k.groups(2, THREADS):
        move = moves.move_of_group(group)
        (_, _, width), *axes = (moves.axis(number, move) for number in range(rows.rank))
        vectors = divide(width + rows.is_ragged * (2 * lanes - 2), lanes)[0]
        total = vectors
        for _, _, extent in axes:
            total *= extent
        groups = moves.column(GROUPS, move)
        share = (divide(total - 1, k.grid(0) * groups)[0] + WARP) & -WARP
        first = (turn * groups + group - moves.column(FIRST_GROUP, move)) * share
        starts = [moves.start(side, move) for side in (SOURCE, TARGET)]
        words = range(QUANTS, AXES) if conversion.is_quantized else ()
        quants = [moves.column(word, move).cast(I32).bitcast(F32) for word in words]

        for bank in moves.bank_of(move):
            memories = (bank, moves.whole()) if sides.listed == SOURCE else (moves.whole(), bank)
            firsts = [memory + start for memory, start in zip(memories, starts, strict=True)]
            for item in k.range(first + thread, minimum(first + share, total), THREADS):
                *position, vector = digits(item, [*(axis[2] for axis in axes[-2::-1]), vectors])
                offsets = [k.constant(0, INDEX)] * 2
                for index, axis in zip(reversed(position), axes, strict=True):
                    offsets = [offsets[side] + index * axis[side] for side in (SOURCE, TARGET)]
                source, target = (
                    (firsts[side] + offsets[side]).reinterpret(conversion.types[side])
                    for side in (SOURCE, TARGET)
                )
                column, mask = vector * lanes, None
                if rows.is_ragged:
                    address = starts[TARGET].cast(INDEX) + offsets[TARGET]
                    column -= divide(address, conversion.target.itemsize)[0] & (lanes - 1)
                    mask = (k.iota(lanes) + column).cast(U32) < width.cast(U32)
                loaded = source[0] if rows.repeats else source.load(column, lanes, mask)
                values = conversion.apply(loaded, quants).splat(lanes)
                is_inside = (column >= 0) & (column + lanes <= width)
                for is_whole in k.either(is_inside) if rows.is_ragged else [True]:
                    target.store(column, values, None if is_whole else mask)


@kernel
def move_woven(k: Builder, sides: Sides, word: Type, widths: tuple[int, ...]) -> None:
    """Rows of the `widths` alternate in the whole, and are dense in the parts, one to a bank.

    A thread takes as many rows as a vector has words. They pass through shared memory, so that
    neighbouring threads reach neighbouring vectors of the whole.
    """
    moves, lanes, total = _Moves(k, sides), VECTOR_BYTES // word.itemsize, sum(widths)
    shared, items = k.shared(word, THREADS * total * lanes), k.size("items")
    order = weaving_order(widths, lanes, inverse=sides.listed == TARGET)
    for (group,), thread in k.groups(1, THREADS):
        item = group * THREADS + thread
        strands = [
            (moves.bank(number) + moves.start(sides.listed, number)).reinterpret(word)
            + item * (width * lanes)
            for number, width in enumerate(widths)
        ]
        in_parts = [s + n * lanes for s, w in zip(strands, widths, strict=True) for n in range(w)]
        in_shared = [shared + thread * (total * lanes) + n * lanes for n in range(total)]
        whole = (
            moves.whole()
            + moves.start(1 - sides.listed, 0)
            + group * (THREADS * total * VECTOR_BYTES)
        )

        def rearrange(sources: list[Pointer], targets: list[Pointer]) -> None:
            with k.when(item < items):
                loaded = [source.load(0, lanes) for source in sources]
                for number, target in enumerate(targets):
                    target.store(0, pick(loaded, order[number * lanes : (number + 1) * lanes]))

        def copy(source: Pointer, target: Pointer) -> None:
            for vector in (thread + number * THREADS for number in range(total)):
                with k.when(vector < (items - group * THREADS) * total):
                    words = source.reinterpret(U32).load(vector * 4, 4)
                    target.reinterpret(U32).store(vector * 4, words)

        if sides.listed == SOURCE:
            rearrange(in_parts, in_shared)
            k.barrier()
            copy(shared, whole)
        else:
            copy(whole, shared)
            k.barrier()
            rearrange(in_shared, in_parts)


@kernel
def move_transposed(k: Builder, sides: Sides, word: Type, lanes: int, height: int) -> None:
    """Moves whose rows are one vector each, and neighbours in the whole.

    A tile is `height` rows of a warp's worth of moves. Neighbouring threads go along the rows of a
    part, but along the moves in the whole.
    """
    moves, count, extent = _Moves(k, sides), k.size("count"), k.size("extent")
    pitch, warps = (height + 1) * lanes, THREADS // WARP
    shared = k.shared(U32, WARP * pitch)
    # The threads that go along one part. With fewer, each has fewer parts to find among the banks.
    members = 16 if sides.banks == 1 else 8

    def transfer(
        side: int, memory: Pointer, move: Expr, cell: Pointer, rows: range, first: Expr
    ) -> None:
        """Rows that count from `first` in the move, and from `cell` in the tile."""
        start, stride = memory + moves.start(side, move), moves.axis(1, move)[side]
        places = [
            ((start + minimum(first + row, extent - 1) * stride).reinterpret(word), row)
            for row in rows
        ]
        if side == SOURCE:  # all the loads go first, so that they wait together
            for value, row in [(place.load(0, lanes), row) for place, row in places]:
                cell.store(row * lanes, value.cast(U32))
            return
        for place, row in places:
            with k.when(first + row < extent):
                place.store(0, cell.load(row * lanes, lanes).cast(word))

    for (row_tile, move_tile), thread in k.groups(2, THREADS):
        (warp, lane), top = divide(thread, WARP), row_tile * height
        for side in (SOURCE, TARGET):
            if side == TARGET:
                k.barrier()
            is_listed = side == sides.listed
            rows = range(0, height, members if is_listed else warps)
            team, member = divide(thread, members)
            for own in k.range(team, WARP, THREADS // members) if is_listed else [lane]:
                move, first = move_tile * WARP + own, member if is_listed else warp
                cell = shared + (own * pitch + first * lanes)
                with k.when(move < count):
                    for memory in moves.bank_of(move) if is_listed else [moves.whole()]:
                        transfer(side, memory, move, cell, rows, top + first)
