"""Sliding windows that keep channels apart: pooling and depthwise convolution."""

from __future__ import annotations

import itertools
from collections import defaultdict
from contextlib import nullcontext
from typing import NamedTuple

from abut.compute.map.functions import FUNCTIONS
from abut.compute.map.kernel import neutral as neutral_of
from abut.compute.strips import ChainForm, KernelChain, row_at, strips, windows
from abut.lang import F32, Builder, Expr, KernelView, Type, fma, kernel, maximum, minimum


class Slide(NamedTuple):
    """A task makes `outputs` neighbours in a row, and loads each column under them only once."""

    outputs: int
    taps: int  # how many of the window's columns are unrolled; it divides the window's width
    stride: int
    dilation: int
    lanes: int
    is_ragged: bool
    has_interior: bool  # with code of its own. A GPU would run both branches in turn.


class _Column(NamedTuple):
    """A column under a task's windows. One in the padding stands on the nearest that is not."""

    users: list[tuple[int, int]]
    x: Expr
    offset: Expr
    keep: Expr | None  # all ones, or zero in the padding


@kernel
def slide_window(k: Builder, kind: str, slide: Slide, before: ChainForm, after: ChainForm) -> None:
    """`kind` is "maximum", "mean" or "weighted". Views are (image, y, x, channel)."""
    source, target = k.reads("source", before.passing), k.writes("target", after.result.stored)
    prologue, epilogue = KernelChain(k, "before", before, 3), KernelChain(k, "after", after, 3)
    (height, y_stride, y_dilation, top_padding), (width, _, _, left_padding) = windows(k)
    type = before.result.type.vector(slide.lanes)
    neutral = k.constant(neutral_of("maximum" if kind == "maximum" else "add", type), type)
    outputs, taps = range(slide.outputs), range(slide.taps)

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
        results = [target.at(image, y, x + output) for output in outputs]
        is_clear = (left >= 0) & (last < source.extent(2)) & is_whole
        for is_inside in k.either(is_clear) if slide.has_interior else [False]:
            columns = _columns(source, slide, left, is_inside, type) if slide.taps > 1 else []
            for strip in strips(k, start, stop, slide.lanes, slide.is_ragged):
                totals = [k.variable(neutral) for _ in outputs]
                enter = prologue.on(strip)
                for row in k.range(height):
                    source_y = top + row * y_dilation
                    with k.when((source_y >= 0) & (source_y < source.extent(1))):
                        line = source.at(image, source_y)
                        for first in [0] if slide.taps > 1 else k.range(width):
                            if kind == "weighted":
                                table = k.reads("weights")
                                weights = [strip.load(table.at(row, first + tap)) for tap in taps]
                            edge = left + first * slide.dilation
                            for column in columns or _columns(source, slide, edge, is_inside, type):
                                value = strip.load(line + column.offset)
                                value = enter(value, row_at(image, source_y, column.x))
                                value = _kept(value, column.keep, neutral)
                                for output, tap in column.users:
                                    total = totals[output]
                                    if kind == "weighted":
                                        total.value = fma(value, weights[tap], total.value)
                                    elif kind == "mean":
                                        total.value += value
                                    else:
                                        total.value = FUNCTIONS[kind](total.value, value)
                leave = epilogue.on(strip)
                for output, total in enumerate(totals):
                    with nullcontext() if is_inside else k.when(x + output < target.extent(2)):
                        value = total.value * shares[output] if kind == "mean" else total.value
                        strip.store(results[output], leave(value, row_at(image, y, x + output)))


def _columns(
    source: KernelView, slide: Slide, left: Expr, is_inside: bool, type: Type
) -> list[_Column]:
    users: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for output, tap in itertools.product(range(slide.outputs), range(slide.taps)):
        users[output * slide.stride + tap * slide.dilation].append((output, tap))
    columns = []
    for number in sorted(users):
        x = left + number if is_inside else minimum(maximum(left + number, 0), source.extent(2) - 1)
        keep = (
            None
            if is_inside
            else (-x.equals(left + number).cast(Type("int", type.bits))).splat(slide.lanes)
        )
        columns.append(_Column(users[number], x, x * source.stride(2), keep))
    return columns


def _kept(value: Expr, keep: Expr | None, neutral: Expr) -> Expr:
    """Masks by bits: a compiler would sink a comparison into the loops and make it a branch."""
    if keep is None:
        return value
    bits = value.bitcast(keep.type) & keep
    return (bits | (neutral.bitcast(keep.type) & ~keep) if neutral.detail else bits).bitcast(
        value.type
    )


def _taps_within(first: Expr, count: Expr, dilation: Expr | int, low: Expr, high: Expr) -> Expr:
    """How many of `count` cells, `dilation` apart from `first`, lie from `low` up to `high`."""

    def taps_below(limit: Expr) -> Expr:
        return minimum((maximum(limit - first, 0) + dilation - 1) // dilation, count)

    return taps_below(high) - taps_below(low)
