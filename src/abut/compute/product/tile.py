"""The register tile at the heart of every CPU convolution and matrix product.

Weights lie in panels, each a few vectors of output channels wide. A tile holds the sums of a few
rows (pixels) against one panel.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from abut.compute.costs import cpu as costs
from abut.compute.strips import Strip
from abut.lang import F32, F64, Builder, Cpu, Expr, Pointer, Type, Variable, fma

MOST_ROWS = 12  # each row needs an address register
LINE = 16  # floats in a cache line


class Panels(NamedTuple):
    lanes: int
    registers: int
    vectors: int
    last_vectors: int  # the last panel may be narrower. With 0 it is as wide, and all masked
    is_ragged: bool  # and its last vector may be only partly used
    type: Type = F32  # of the operands and the sums
    most_rows: int = MOST_ROWS
    stored: Type | None = None  # of the weights, which may be narrower than `type`
    chunk: int = 0  # the channels that a sparse tile takes at a time, if the panels are for one
    paired: int = 0  # how many vectors the one panel fills, if each lane pair has two channels

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def heights(self, vectors: int, count: int) -> list[int]:
        """`count` heights of tile, evenly spaced, from the most rows that the registers hold."""
        vectors = self.paired or vectors
        tallest = min((self.registers - vectors - 1) // vectors, MOST_ROWS) // 2 * 2
        tallest = min(tallest, self.most_rows)
        return sorted({-(-tallest * part // count) for part in range(1, count + 1)}, reverse=True)

    def shapes(self, k: Builder, channels_left: Expr) -> Iterator[tuple[int, int]]:
        """Records a block for each kind of panel, given its vectors and how many need a mask."""
        if not self.last_vectors:
            yield self.vectors, self.vectors
            return
        if self.last_vectors == self.vectors and not self.is_ragged:
            yield self.vectors, 0
            return
        for is_whole in k.either(channels_left >= self.width):
            yield (self.vectors, 0) if is_whole else (self.last_vectors, int(self.is_ragged))


def tile_cycles(height: int, vectors: int) -> float:
    """For one channel: no less than its loads take, nor than the latency of one product."""
    products = height * vectors / costs.PRODUCTS_PER_CYCLE
    loads = vectors / costs.PRODUCTS_PER_CYCLE + height * costs.BROADCAST_CYCLES
    return max(products, loads, costs.PRODUCT_LATENCY) + (height + vectors) * costs.LOAD_CYCLES


def row_tiles(k: Builder, count: Expr, heights: Sequence[int]) -> Iterator[tuple[Expr, int]]:
    """Covers `count` rows with (first row, height), ending on the lowest height that suffices."""
    done = k.variable(0)
    for height, lower in zip(heights, [*heights[1:], 0], strict=True):
        for first in k.range(done.value, count - lower, height):
            yield first, height
            done.value = first + height


class Sums:
    """One register tile."""

    depth = 1  # the channels that one `add` takes

    def __init__(self, k: Builder, rows: int, vectors: int, lanes: int, type: Type = F32) -> None:
        self.k, self.vectors, self.lanes, self.type = k, vectors, lanes, type
        self.rows = [
            [k.variable(0.0, type.vector(lanes)) for _ in range(vectors)] for _ in range(rows)
        ]

    def load(self, source: Pointer, pitch: int) -> None:
        for offset, total in self._places(pitch):
            total.value = source.load(offset, self.lanes)

    def store(self, target: Pointer, pitch: int) -> None:
        for offset, total in self._places(pitch):
            target.store(offset, total.value)

    def outlets(self, first: Expr, stop: Expr, masked: int) -> list[Strip]:
        """Each vector's outputs, from `first`. The last `masked` of them may pass `stop`."""
        return [
            Strip(self.k, first + vector * self.lanes, self.lanes)
            if vector < self.vectors - masked
            else Strip.until(self.k, first + vector * self.lanes, stop, self.lanes)
            for vector in range(self.vectors)
        ]

    def _places(self, pitch: int) -> Iterator[tuple[int, Variable]]:
        for row, totals in enumerate(self.rows):
            for vector, total in enumerate(totals):
                yield row * pitch + vector * self.lanes, total

    def element(self, row: Pointer) -> Expr:
        return row[0].splat(self.lanes)

    def finish(self) -> None:
        """Leaves one lane for each output."""

    def add(self, rows: Sequence[Pointer], offset: Expr | int, weights: Pointer) -> None:
        """Adds the element at `offset` in each row, times one row of the panel."""
        lanes, height = self.lanes, len(rows)
        weight = functools.cache(lambda n: weights.load(n * lanes, lanes).cast(self.type))
        element = functools.cache(lambda n: self.element(rows[n] + offset))
        pairs = list(itertools.product(range(height), range(self.vectors)))
        # The operands along the shorter side stay in registers, while the others pass through one.
        if self.vectors > 2 * height:
            pairs.sort(key=lambda pair: pair[1])
        else:
            for vector in range(self.vectors):
                weight(vector)
        for row, vector in pairs:
            total = self.rows[row][vector]
            total.value = fma(element(row), weight(vector), total.value)


class PairedSums(Sums):
    """A tile for few outputs, in which each has two lanes: for the even channels, and the odd.

    One broadcast then serves twice the products, and outputs fill half vectors.
    """

    depth = 2

    def __init__(self, k: Builder, rows: int, panels: Panels) -> None:
        super().__init__(k, rows, panels.paired, panels.lanes)

    def element(self, row: Pointer) -> Expr:
        return row.reinterpret(F64)[0].splat(self.lanes // 2).bitcast(F32)

    def finish(self) -> None:
        even, odd = (range(first, 2 * self.lanes, 2) for first in (0, 1))
        for totals in self.rows:
            values = [total.value for total in totals]
            del totals[-(-self.vectors // 2) :]
            for number, total in enumerate(totals):
                low, *high = values[2 * number :][:2]
                total.value = low.shuffle(even, *high) + low.shuffle(odd, *high)
        self.vectors = len(self.rows[0])


def new_sums(k: Builder, rows: int, vectors: int, panels: Panels) -> Sums:
    if panels.paired:
        return PairedSums(k, rows, panels)
    return Sums(k, rows, vectors, panels.lanes, panels.type)


class WeightPrefetcher:
    """Prefetches the `count` weights from `start`, evenly over `turns` calls of `advance`."""

    def __init__(self, k: Builder, start: Pointer, count: Expr, turns: Expr) -> None:
        self.cpu, self.start, self.pace = Cpu(k), start, (count << 8) // turns
        self.position = k.variable(0)  # like the pace, with eight bits of fraction

    def advance(self, lines: int = 1) -> None:
        step = LINE * F32.itemsize // self.start.type.itemsize
        for line in range(lines):
            self.cpu.prefetch(self.start + (self.position.value >> 8) + line * step, level=2)
        self.position.value += self.pace
