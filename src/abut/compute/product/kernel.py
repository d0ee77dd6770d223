"""Direct convolution and matrix products on the CPU.

A task multiplies one block of pixels by one panel of weights.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from abut.compute.product.tables import Tables
from abut.compute.product.tile import MOST_ROWS, Panels, WeightPrefetcher, new_sums, row_tiles
from abut.compute.strips import ChainForm
from abut.lang import F32, Builder, Cpu, Expr, Pointer, kernel, select

TILE_HEIGHTS = 2


class Depth(NamedTuple):
    """How the loop over input channels is unrolled."""

    unroll: int
    is_whole: bool  # it is not a loop at all, and then the channels may have any stride
    widens_first: bool = False  # a task widens its panel in scratch, instead of each tile anew


@kernel
def convolve(
    k: Builder,
    panels: Panels,
    depth: Depth,
    skips_padding: bool,
    before: ChainForm,
    after: ChainForm,
) -> None:
    """Views are (image, y, x, group, channel); weights are (group, panel, tap, channel, lane).

    `skips_padding` passes over a tap where a whole tile finds padding, as wide dilations often do.
    """
    cpu, type, tables = Cpu(k), panels.type, Tables(k, before, after)
    source, taps = tables.source, tables.taps
    channels, outputs = source.extent(4), tables.target.extent(4)

    for index, group, panel in k.tasks(3):
        count, first_output = tables.make(index, panels.lanes), panel * panels.width
        weights = k.reads("weights", panels.stored or type).at(group)
        weights += first_output * taps * channels
        group_start = group * source.stride(3)
        for vectors, masked in panels.shapes(k, outputs - first_output):
            width, heights = vectors * panels.lanes, panels.heights(vectors, TILE_HEIGHTS)
            size = taps * channels * width
            turns = (count + (heights[0] - 1)) // heights[0] * taps * channels
            lookahead = WeightPrefetcher(k, weights + size, size, turns)
            wide = _widen(k, weights, size, panels) if depth.widens_first else weights
            for first, height in row_tiles(k, count, heights):
                sums = new_sums(k, height, vectors, panels)
                for tap in k.range(taps):
                    table = tables.of_tap(tap) + first
                    rows = [cpu.pointer(table[row], type) + group_start for row in range(height)]
                    tap_weights = wide + tap * channels * width
                    if depth.is_whole:
                        for plane in range(depth.unroll):
                            sums.add(rows, source.stride(4) * plane, tap_weights + plane * width)
                        continue
                    needed = channels
                    if skips_padding:
                        is_real = functools.reduce(
                            operator.or_,
                            (table[row].differs(tables.zeros) for row in range(height)),
                        )
                        needed = select(is_real, channels, 0)
                    for start in k.range(0, needed, depth.unroll):
                        for channel in (start + n for n in range(0, depth.unroll, sums.depth)):
                            sums.add(rows, channel, tap_weights + channel * width)
                            if panels.most_rows == MOST_ROWS:  # else the weights stream by once
                                for _ in range(sums.depth):
                                    lookahead.advance()
                sums.finish()
                tables.write(sums, first, group, first_output, masked)


def _widen(k: Builder, weights: Pointer, size: Expr, panels: Panels) -> Pointer:
    wide = Cpu(k).scratch(F32) + k.size("wide_start")
    for offset in k.range(0, size, panels.lanes):
        wide.store(offset, weights.load(offset, panels.lanes).cast(F32))
    return wide
