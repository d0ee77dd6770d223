"""Direct convolution and matrix products on the CPU.

A task multiplies one block of pixels by one panel of weights. Pixels are reached through tables of
addresses, made once for each block, so any strides serve and padding is the address of some zeros.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from abut.compute.product.tile import MOST_ROWS, Lookahead, Panels, Sums, row_tiles
from abut.compute.strips import Fused, Fusion, Strip, row_at, strips, windows
from abut.lang import F32, INDEX, Builder, Host, Pointer, Tensor, Value, kernel, minimum, select

TILE_HEIGHTS = 2
_ADDRESSES = 8  # made at a time
TABLE_SLACK = MOST_ROWS + 4  # entries past a block's end, for a tile or a vector that overhangs


class Depth(NamedTuple):
    """How the loop over input channels is unrolled."""

    unroll: int
    is_whole: bool  # it is not a loop at all, and then the channels may have any stride
    widens_first: bool = False  # a task widens its panel in scratch, instead of each tile anew


@dataclass(frozen=True)
class _Tables:
    """In scratch: a table for each tensor in `written`, then one for each tap of the window."""

    start: Pointer
    pitch: Value
    written: Sequence[Tensor]

    def of(self, tensor: Tensor) -> Pointer:
        return self.start + self.pitch * self.written.index(tensor)

    def of_tap(self, tap: Value | int) -> Pointer:
        return self.start + self.pitch * (tap + len(self.written))


@kernel
def convolve(
    k: Builder, panels: Panels, depth: Depth, skips_padding: bool, before: Fusion, after: Fusion
) -> None:
    """Views are (image, y, x, group, channel); weights are (group, panel, tap, channel, lane).

    `skips_padding` passes over a tap where a whole tile finds padding, as wide dilations often do.
    """
    host, type = Host(k), panels.type
    source, target = k.reads("source", before.passing), k.writes("target", after.result.stored)
    epilogue = Fused(k, "after", after, 4)
    block, channels, outputs = k.size("block"), source.extent(4), target.extent(4)
    taps = windows(k)[0].size * windows(k)[1].size
    tables = _Tables(host.scratch(INDEX), block + TABLE_SLACK, [target, *epilogue.varying])
    pixels = target.extent(0) * target.extent(1) * target.extent(2)

    for index, group, panel in k.tasks(3):
        count = minimum(block, pixels - index * block)
        with k.when(host.memo()[0].differs(index)):
            host.memo()[0] = index
            _fill_tables(k, tables, source, index * block, count)
            if before.formula.terms:
                _stage(k, tables, source, taps, count, panels.lanes, before)
            _repeat_last_entries(k, tables, taps, count)

        first_output = panel * panels.width
        weights = k.reads("weights", panels.stored or type).at(group)
        weights += first_output * taps * channels
        group_start = group * source.stride(3)
        for vectors, masked in panels.shapes(k, outputs - first_output):
            width, heights = vectors * panels.lanes, panels.heights(vectors, TILE_HEIGHTS)
            size = taps * channels * width
            turns = (count + (heights[0] - 1)) // heights[0] * taps * channels
            lookahead = Lookahead(k, weights + size, size, turns)
            wide = _widen(k, weights, size, panels) if depth.widens_first else weights
            for first, height in row_tiles(k, count, heights):
                sums = Sums(k, height, vectors, panels.lanes, type)
                for tap in k.range(taps):
                    table = tables.of_tap(tap) + first
                    rows = [host.pointer(table[row], type) + group_start for row in range(height)]
                    tap_weights = wide + tap * channels * width
                    if depth.is_whole:
                        for plane in range(depth.unroll):
                            sums.add(rows, source.stride(4) * plane, tap_weights + plane * width)
                        continue
                    needed = channels
                    if skips_padding:
                        zeros = host.address(k.reads("zeros").pointer)
                        is_real = functools.reduce(
                            operator.or_, (table[row].differs(zeros) for row in range(height))
                        )
                        needed = select(is_real, channels, 0)
                    for start in k.range(0, needed, depth.unroll):
                        for channel in (start + extra for extra in range(depth.unroll)):
                            sums.add(rows, channel, tap_weights + channel * width)
                            if panels.most_rows == MOST_ROWS:  # else the weights stream by once
                                lookahead.advance()

                outlets = []
                for vector in range(vectors):
                    start = first_output + vector * panels.lanes
                    strip = Strip(k, start, panels.lanes)
                    if vector >= vectors - masked:
                        strip = Strip.until(k, start, outputs, panels.lanes)
                    outlets.append((strip, epilogue.on(strip, row_at(0, 0, 0, group))))
                for row, totals in enumerate(sums.rows):
                    found = {
                        tensor: host.pointer(tables.of(tensor)[first + row], tensor.pointer.type)
                        + group * tensor.stride(3)
                        for tensor in tables.written
                    }
                    for (strip, leave), total in zip(outlets, totals, strict=True):
                        strip.store(found[target], leave(total.value, found.__getitem__))


def _widen(k: Builder, weights: Pointer, size: Value, panels: Panels) -> Pointer:
    wide = Host(k).scratch(F32) + k.size("wide_start")
    for offset in k.range(0, size, panels.lanes):
        wide.store(offset, weights.load(offset, panels.lanes).cast(F32))
    return wide


def _runs(k: Builder, target: Tensor, first: Value, count: Value) -> Iterator[list[Value]]:
    """Each run of a block's pixels that lies in one row: (first entry, length, image, y, x)."""
    height, width = target.extent(1), target.extent(2)
    line = first // width
    entry, x = k.variable(0), k.variable(first - line * width)
    image, y = k.variable(line // height), k.variable(line % height)
    with k.loop():
        length = minimum(count - entry.value, width - x.value)
        yield [entry.value, length, image.value, y.value, x.value]
        entry.value += length
        k.leave(entry.value >= count)
        wraps = (y.value + 1).equals(height)
        image.value, y.value, x.value = (
            image.value + wraps.cast(INDEX),
            select(wraps, 0, y.value + 1),
            0,
        )


def _fill_tables(k: Builder, tables: _Tables, source: Tensor, first: Value, count: Value) -> None:
    host = Host(k)
    (height, y_stride, y_dilation, top), (width, x_stride, x_dilation, left) = windows(k)
    zeros = host.address(k.reads("zeros").pointer)

    def ramp(step: Value) -> Callable[[Value, Value], Value]:
        """Gives start + (index + 0, 1, 2, ...) * step, with no vector product in the loop."""
        steps = k.iota(_ADDRESSES) * step
        return lambda start, index: steps + (start + index * step)

    ramps = {
        tensor: ramp(tensor.stride(2) * tensor.pointer.type.itemsize) for tensor in tables.written
    }
    source_ramp = ramp(source.stride(2) * x_stride * source.pointer.type.itemsize)
    column_ramp = ramp(x_stride)
    for entry, length, image, y, x in _runs(k, tables.written[0], first, count):
        for tensor in tables.written:
            start = host.address(tensor.at(image, y, x))
            for index in k.range(0, length, _ADDRESSES):
                tables.of(tensor).store(entry + index, ramps[tensor](start, index))
        for row in k.range(height):
            source_y = y * y_stride + row * y_dilation - top
            columns_inside = select(
                (source_y >= 0) & (source_y < source.extent(1)), source.extent(2), 0
            )
            for column in k.range(width):
                source_x = x * x_stride + column * x_dilation - left
                start = host.address(source.at(image, source_y, source_x))
                table = tables.of_tap(row * width + column) + entry
                for index in k.range(0, length, _ADDRESSES):
                    columns = column_ramp(source_x, index)
                    is_inside = (columns >= 0) & (columns < columns_inside)
                    table.store(index, select(is_inside, source_ramp(start, index), zeros))


def _stage(
    k: Builder,
    tables: _Tables,
    source: Tensor,
    taps: Value,
    count: Value,
    lanes: int,
    before: Fusion,
) -> None:
    """Applies `before` to the block's pixels in scratch, and points the tables at the results."""
    host, prologue = Host(k), Fused(k, "before", before, 4)
    zeros = host.address(k.reads("zeros").pointer)
    staged, pitch = host.scratch(F32) + k.size("staged_start"), k.size("staged_pitch")
    for tap in k.range(taps):
        for entry in k.range(count):
            address, row = tables.of_tap(tap)[entry], staged + (tap * count + entry) * pitch
            with k.when(address.differs(zeros)):
                tables.of_tap(tap)[entry] = host.address(row)
                for strip in strips(k, k.constant(0, INDEX), source.extent(4), lanes, True):
                    value = strip.load(host.pointer(address, before.passing))
                    strip.store(row, prologue.on(strip)(value, Tensor.at))


def _repeat_last_entries(k: Builder, tables: _Tables, taps: Value, count: Value) -> None:
    """A tile that overhangs the block then only writes the last pixel again."""
    for number in k.range(taps + len(tables.written)):
        table = tables.start + tables.pitch * number
        table.store(count, table[count - 1].splat(TABLE_SLACK))
