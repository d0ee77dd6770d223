"""Sliding windows that keep channels apart: pooling and depthwise convolution."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import NamedTuple

from abut.kernels.strips import Fused, Fusion, row_at, strips
from abut.lang import F32, Builder, Value, fma, kernel, maximum, minimum, select


class Slide(NamedTuple):
    """A task makes `outputs` neighbours in a row, and loads each column under them only once."""

    outputs: int
    taps: int  # how many of the window's columns are unrolled; it divides the window's width
    stride: int
    dilation: int
    lanes: int
    is_ragged: bool

    def column(self, output: int, tap: int) -> int:
        return output * self.stride + tap * self.dilation


@kernel
def slide_window(k: Builder, kind: str, slide: Slide, before: Fusion, after: Fusion) -> None:
    """`kind` is "maximum", "mean" or "weighted". Views are (image, y, x, channel)."""
    source, target = k.reads("source"), k.writes("target")
    prologue, epilogue = Fused(k, "before", before, 3), Fused(k, "after", after, 3)
    height, y_stride, y_dilation, top_padding = k.sizes("y_window", 4)
    width, _, _, left_padding = k.sizes("x_window", 4)
    neutral = -math.inf if kind == "maximum" else 0.0
    outputs, taps = range(slide.outputs), range(slide.taps)
    columns = sorted({slide.column(output, tap) for output in outputs for tap in taps})

    for image, y, tile, part in k.tasks(4):
        x, top = tile * slide.outputs, y * y_stride - top_padding
        left = x * slide.stride - left_padding
        last = left + (slide.outputs - 1) * slide.stride + (width - 1) * slide.dilation
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), target.extent(3))
        if kind == "mean":
            y_low, y_high, x_low, x_high = k.sizes("counted", 4)
            rows = _taps_within(top, height, y_dilation, y_low, y_high)
            shares = [
                1.0 / (rows * _taps_within(edge, width, slide.dilation, x_low, x_high)).cast(F32)
                for edge in (left + output * slide.stride for output in outputs)
            ]
        is_whole = x + slide.outputs <= target.extent(2)
        for is_inside in k.either((left >= 0) & (last < source.extent(2)) & is_whole):
            for strip in strips(k, start, stop, slide.lanes, slide.is_ragged):
                totals = [k.variable(neutral, F32.vector(slide.lanes)) for _ in outputs]
                enter = prologue.on(strip)
                for row in k.range(height):
                    source_y = top + row * y_dilation
                    with k.when((source_y >= 0) & (source_y < source.extent(1))):
                        line = source.at(image, source_y)
                        for first in [0] if slide.taps > 1 else k.range(width):
                            if kind == "weighted":
                                table = k.reads("weights")
                                weights = [strip.load(table.at(row, first + tap)) for tap in taps]
                            for column in columns:
                                cell = wanted = left + first * slide.dilation + column
                                if not is_inside:
                                    cell = minimum(maximum(wanted, 0), source.extent(2) - 1)
                                value = strip.load(line + cell * source.stride(2))
                                value = enter(value, row_at(image, source_y, cell))
                                if not is_inside:
                                    value = select(cell.equals(wanted), value, neutral)
                                for output, tap in _users(slide, column):
                                    total = totals[output]
                                    if kind == "weighted":
                                        total.value = fma(value, weights[tap], total.value)
                                    elif kind == "mean":
                                        total.value += value
                                    else:
                                        total.value = maximum(total.value, value)
                leave = epilogue.on(strip)
                for output, total in enumerate(totals):
                    with nullcontext() if is_inside else k.when(x + output < target.extent(2)):
                        value = total.value * shares[output] if kind == "mean" else total.value
                        value = leave(value, row_at(image, y, x + output))
                        strip.store(target.at(image, y, x + output), value)


def _users(slide: Slide, column: int) -> list[tuple[int, int]]:
    pairs = ((output, tap) for output in range(slide.outputs) for tap in range(slide.taps))
    return [pair for pair in pairs if slide.column(*pair) == column]


def _taps_within(
    first: Value, count: Value, dilation: Value | int, low: Value, high: Value
) -> Value:
    """How many of `count` cells, `dilation` apart from `first`, lie from `low` up to `high`."""

    def taps_below(limit: Value) -> Value:
        return minimum((maximum(limit - first, 0) + dilation - 1) // dilation, count)

    return taps_below(high) - taps_below(low)
