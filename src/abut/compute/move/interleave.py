"""Interleaves dense inputs whose rows are narrow, with widths that are known only at run time.

The work goes by bands of rows, and in a band by groups of inputs that fit in the first level of
cache. There each input is a strand: its rows, end to end. Neighbouring strands are merged in pairs,
many rows to a shuffle, until their rows are wide enough to be moved one by one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from abut.compute.move.rows import LINE_BYTES, RowMover
from abut.lang import INDEX, U8, U16, Cpu, Expr, Pointer, minimum, select

_GROUP_BYTES = 16 << 10
_GROUP_ROW_BYTES, _STAGED_ROW_BYTES = 64, 512  # the widest that a group may be
_MOST_ROUNDS = 5  # of merging, each of which may take scratch memory for the whole group
_PREFETCHED_STRANDS = 8  # the processor's own prefetcher follows up to this many


class Parts(NamedTuple):
    """Dense inputs, and the output. Each of its rows holds one of every input, between edges."""

    size: Expr
    addresses: Pointer
    edges: Pointer
    rows: Expr
    output: Pointer

    def width(self, part: Expr) -> Expr:
        return self.edges[part + 1] - self.edges[part]


class Interleaver:
    """`lanes` is how many bytes the processor can shuffle at once. Addresses are plain numbers."""

    def __init__(self, mover: RowMover, parts: Parts, lanes: int) -> None:
        self.k = k = mover.k
        self.cpu, self.mover, self.parts, self.lanes = Cpu(k), mover, parts, lanes
        self.row_bytes = parts.edges[parts.size]
        # Beyond the caches, whole rows are put together first, so that they can be streamed out.
        self.is_staged = self.row_bytes <= _STAGED_ROW_BYTES * mover.large
        self.group_width = select(self.is_staged, self.row_bytes, _GROUP_ROW_BYTES)
        self.starts, self.widths = (k.local(INDEX, _STAGED_ROW_BYTES) for _ in range(2))
        self.scratch = self.cpu.address(k.local(U8, (_MOST_ROUNDS + 1) * _GROUP_BYTES + lanes))
        self.strands, self.free = k.variable(0), k.variable(0)

    def move(self, first_row: Expr, stop_row: Expr) -> None:
        k, parts, top = self.k, self.parts, self.k.variable(first_row)
        tallest = _GROUP_BYTES // minimum(self.row_bytes, self.group_width) & -16
        with k.loop():
            k.leave(top.value >= stop_row)
            # A merge reads a vector past its rows, so the inputs' last rows go without.
            merges = top.value < parts.rows - self.lanes
            stop = select(merges, minimum(stop_row, parts.rows - self.lanes), stop_row)
            height, part = minimum(stop - top.value, tallest), k.variable(0)
            with k.loop():
                first = part.value
                k.leave(first >= parts.size)
                part.value = self._gather(first, top.value, height)
                for _ in k.range(select(merges, _MOST_ROUNDS, 0)):
                    k.leave(~self._merge_pairs(height))
                corner = parts.output + (top.value * self.row_bytes + parts.edges[first])
                self._write(self.cpu.address(corner), height)
            top.value += height

    def _gather(self, first: Expr, top: Expr, height: Expr) -> Expr:
        """Makes strands of as many inputs as a group holds, and tells which input comes next."""
        k, parts, part = self.k, self.parts, self.k.variable(first)
        self.strands.value, self.free.value = 0, self.scratch
        with k.loop():
            width = parts.width(part.value)
            start = parts.addresses[part.value] + top * width
            with k.when(width > 0):
                self._append(start, width)
            if self.mover.large:
                nbytes = select(parts.size > _PREFETCHED_STRANDS, width * height, 0)
                for offset in k.range(0, nbytes, LINE_BYTES):
                    self.cpu.prefetch(self._at(start + nbytes + offset), 2)
            part.value += 1
            k.leave(part.value.equals(parts.size))
            k.leave(parts.edges[part.value + 1] - parts.edges[first] > self.group_width)
        return part.value

    def _append(self, start: Expr, width: Expr) -> None:
        self.starts[self.strands.value], self.widths[self.strands.value] = start, width
        self.strands.value += 1

    def _merge_pairs(self, height: Expr) -> Expr:
        """Tells whether any were narrow enough."""
        k, count, strand = self.k, self.strands.value, self.k.variable(0)
        self.strands.value = 0
        with k.loop():
            k.leave(strand.value >= count)
            pair = (strand.value, minimum(strand.value + 1, count - 1))
            starts, widths = [self.starts[i] for i in pair], [self.widths[i] for i in pair]
            is_narrow = widths[0] + widths[1] <= self.lanes // 2
            for merges in k.either((pair[0] < pair[1]) & is_narrow):
                if merges:
                    self._merge(starts, widths, height)
                else:
                    self._append(starts[0], widths[0])
                strand.value += 1 + merges
        return self.strands.value < count

    def _merge(self, starts: Sequence[Expr], widths: Sequence[Expr], height: Expr) -> None:
        k, lanes, target, width = self.k, self.lanes, self.free.value, widths[0] + widths[1]
        left, right, both = (one.cast(U16) for one in (*widths, width))
        # A reciprocal that is rounded up like this divides each lane's number exactly.
        lane, reciprocal = k.iota(lanes, U16), (2047 + both) // both
        row = lane * reciprocal >> 11
        is_left = lane - row * both < left
        index = select(is_left, lane - row * right, lane - row * left - left).cast(U8)
        for top in k.range(0, height, lanes // width):
            strands = zip(starts, widths, strict=True)
            loaded = (self._at(start + top * n).load(0, lanes) for start, n in strands)
            merged = select(is_left, *(self.cpu.lookup(one, index) for one in loaded))
            self._at(target + top * width).store(0, merged)
        self._append(target, width)
        self.free.value += width * height

    def _write(self, target: Expr, height: Expr) -> None:
        k, is_whole = self.k, self.widths[0].equals(self.row_bytes) & self.strands.value.equals(1)
        column = k.variable(select(self.is_staged, self.free.value, target))
        for strand in k.range(select(is_whole, 0, self.strands.value)):
            start, width = self.starts[strand], self.widths[strand]
            for lanes, exact in self.mover.width_classes(width):
                for row in k.range(height):
                    ends = (start + row * width, column.value + row * self.row_bytes)
                    self.mover.move(list(map(self._at, ends)), width, lanes, exact, ())
            column.value += width
        with k.when(is_whole | self.is_staged):
            source = select(is_whole, self.starts[0], self.free.value)
            self.mover.move_any([self._at(source), self._at(target)], height * self.row_bytes)

    def _at(self, address: Expr) -> Pointer:
        return self.cpu.pointer(address, U8)
