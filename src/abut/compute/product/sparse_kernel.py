"""Direct convolution on the CPU that skips the zeros that a ReLU leaves.

A tile is a pixel or two by a wide panel, and walks a bit mask of the channels that are not zero.
It loads a weight for nearly every product, so a task takes the channels in chunks whose weights fit
in the first cache. Terms are added in the dense kernel's order, so the results are the same.
"""

from __future__ import annotations

import functools
import operator

from abut.compute.product.tables import TABLE_SLACK, Tables
from abut.compute.product.tile import LINE, Panels, Sums, tile_cycles
from abut.compute.strips import ChainForm, KernelChain, Strip
from abut.lang import (
    F32,
    INDEX,
    U64,
    Builder,
    Cpu,
    Expr,
    KernelView,
    Pointer,
    Type,
    kernel,
    minimum,
    select,
)

MASK_BITS = 64
_LEAST_SUMS = 6  # in a tile, to hide most of a product's latency
_AHEAD = 8  # how many pixels before its turn one is prefetched
_MOST_LINES = 32  # of weights, that are prefetched for one pixel


def sparse_heights(vectors: int, registers: int) -> list[int]:
    """The lowest tile and, if the registers hold it, one that is twice as tall."""
    low = min(-(-_LEAST_SUMS // vectors), TABLE_SLACK // 4)  # masks are made two tiles ahead
    operands = 2 * low if vectors > 4 * low else vectors
    return [low, 2 * low] if 2 * low * vectors + operands + 2 < registers else [low]


@kernel
def convolve_sparse(k: Builder, panels: Panels, before: ChainForm, after: ChainForm) -> None:
    """Views and weights are those of `convolve`. It takes one group, and a prologue or a window."""
    tables = Tables(k, before, after)
    channels, outputs = tables.source.extent(4), tables.target.extent(4)
    for index, _, panel in k.tasks(3):
        count, first_output = tables.make(index), panel * panels.width
        for vectors, masked in panels.shapes(k, outputs - first_output):
            for tap in k.range(tables.taps):
                for start in k.range(0, channels, panels.chunk):
                    _Chunk(tables, panels, vectors, masked, first_output, tap, start).add(count)


class _Chunk:
    """Some channels at one tap, by one panel. Between chunks, the sums wait in scratch."""

    def __init__(
        self,
        tables: Tables,
        panels: Panels,
        vectors: int,
        masked: int,
        first_output: Expr,
        tap: Expr,
        start: Expr,
    ) -> None:
        k, channels, lanes = tables.k, tables.source.extent(4), panels.lanes
        self.k, self.tables, self.panels, self.vectors = k, tables, panels, vectors
        self.masked, self.first_output, self.start = masked, first_output, start
        self.table, self.width = tables.of_tap(tap), vectors * lanes
        self.depth = minimum(channels - start, panels.chunk)
        self.weights = k.reads("weights").pointer + (
            first_output * tables.taps * channels + (tap * channels + start) * self.width
        )
        self.is_first = (tap + start).equals(0)
        self.is_last = (tap + 1).equals(tables.taps) & (start + self.depth).equals(channels)
        self.is_staged = bool(tables.before.formula.terms)
        self.within = k.constant(-1, U64) >> (MASK_BITS - self.depth).cast(U64)
        starts = (start + offset for offset in range(0, panels.chunk, lanes))
        self.strips = [Strip.until(k, one, channels, lanes) for one in starts]
        self.entries = list(map(KernelChain(k, "before", tables.before, 4).on, self.strips))

    def add(self, count: Expr) -> None:
        """Masks are made one turn early, so that a tile's branches resolve before its products."""
        k, host, chunk = self.k, Cpu(self.k), self.panels.chunk
        heights = sparse_heights(self.vectors, self.panels.registers)
        low, tall = heights[0], heights[-1]
        staged, slot = k.local(F32, 2 * tall * chunk), k.variable(0)
        coming = [k.variable(0, U64) for _ in heights]
        following = k.variable(self.depth * self.width)
        pace = minimum((chunk * self.width // LINE * tall) // count + 1, _MOST_LINES * tall) * LINE
        for first in k.range(-tall, count, tall):
            masks, rows = [mask.value for mask in coming], staged + slot.value
            slot.value ^= tall * chunk
            found = [
                self.mask(first + (tall + row), staged + (slot.value + row * chunk))
                for row in range(tall)
            ]
            for number, mask in enumerate(coming):
                mask.value = functools.reduce(operator.or_, found[number * low :][:low])
            for row in range(tall):
                self.prefetch(first + (_AHEAD + row), count)
            with k.when(first >= 0):
                for offset in k.range(following.value, following.value + pace, LINE):
                    host.prefetch(self.weights + offset, level=2)
                following.value += pace
                if low == tall:
                    self.multiply(first, low, masks[0], rows)
                else:
                    self.multiply_two(first, low, masks[0], masks[1], rows)

    def mask(self, entry: Expr, staged: Pointer) -> Expr:
        """A bit for each channel that is not zero, as NaN is not. A prologue's results are kept."""
        tables, lanes, parts = self.tables, self.panels.lanes, []
        pixel = Cpu(self.k).pointer(self.table[entry], tables.before.passing)
        for number, (strip, enter) in enumerate(zip(self.strips, self.entries, strict=True)):
            value = enter(strip.load(pixel), KernelView.at)
            if self.is_staged:
                staged.store(number * lanes, value)
            parts.append(
                value.differs(0.0).bitcast(Type("uint", lanes)).cast(U64) << number * lanes
            )
        mask: Expr = functools.reduce(operator.or_, parts)
        return mask & self.within if self.is_staged else mask

    def prefetch(self, entry: Expr, count: Expr) -> None:
        """A pixel's channels. After the block's last pixel comes its first, in the next chunk."""
        host, chunk, wraps = Cpu(self.k), self.panels.chunk, entry >= count
        address = self.table[select(wraps, entry - count, entry)]
        pixel = host.pointer(address, self.tables.before.passing)
        pixel += select(wraps, self.start + chunk, self.start)
        for offset in range(0, chunk, LINE * F32.itemsize // pixel.type.itemsize):
            host.prefetch(pixel + offset)

    def multiply_two(self, first: Expr, low: int, upper: Expr, lower: Expr, rows: Pointer) -> None:
        """Two tiles share their weights, unless they would skip enough more apart."""
        k, ones = self.k, Cpu(self.k).count_ones
        apart = (ones(upper) + ones(lower)) * round(16 * tile_cycles(low, self.vectors))
        together = ones(upper | lower) * round(16 * tile_cycles(2 * low, self.vectors))
        for is_apart in k.either(apart < together):
            if is_apart:
                for row in k.range(0, 2 * low, low):
                    mask = select(row.equals(0), upper, lower)
                    self.multiply(first + row, low, mask, rows + row * self.panels.chunk)
            else:
                self.multiply(first, 2 * low, upper | lower, rows)

    def multiply(self, first: Expr, height: int, mask: Expr, staged: Pointer) -> None:
        k, host, width = self.k, Cpu(self.k), self.width
        sums = Sums(k, height, self.vectors, self.panels.lanes)
        partial = host.scratch(F32) + (k.size("staged_start") + first * width)
        with k.when(~self.is_first):
            sums.load(partial, width)
        rows = [
            staged + row * self.panels.chunk
            if self.is_staged
            else host.pointer(self.table[first + row], F32) + self.start
            for row in range(height)
        ]
        left = k.variable(mask)
        with k.when(mask.differs(0)), k.loop():
            channel = host.trailing_zeros(left.value).cast(INDEX)
            left.value &= left.value - 1
            sums.add(rows, channel, self.weights + channel * width)
            k.leave(left.value.equals(0))
        for is_done in k.either(self.is_last):
            if is_done:
                self.tables.write(sums, first, 0, self.first_output, self.masked)
            else:
                sums.store(partial, width)
