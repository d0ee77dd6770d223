"""Depthwise convolution of bytes. Four rows of a channel make a word, for the dot instruction."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from abut.compute.context import Context, chain_form, traffic
from abut.compute.dot.instruction import Dot
from abut.compute.map.functions import evaluate
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at, windows
from abut.compute.window.lowering import by_group, lower_depthwise
from abut.ir.formula import Formula
from abut.ir.operations import Chain, IntegerConvolution
from abut.ir.sizes import least
from abut.ir.spec import FLOAT32, INT32, Array, ceil_divide, round_up
from abut.ir.step import Step
from abut.lang import (
    I32,
    U16,
    Builder,
    Cpu,
    Expr,
    Type,
    dot,
    kernel,
    maximum,
    minimum,
    select,
    type_of,
)

MOST_EXACT_TAPS = 2**24 // 255**2  # whose sum float32 holds exactly
_MOST_WORDS = 16  # of a window, all of which are unrolled
_SPAN = 56  # outputs in a task


class Filter(NamedTuple):
    height: int
    width: int
    lanes: int  # of the dot instruction
    vectors: int
    stored: Type
    operand: Type
    fitting: Formula


@kernel
def filter_bytes(k: Builder, form: Filter, after: ChainForm) -> None:
    """Views are (image, y, x, channel). Weights are (x, four rows, channel)."""
    cpu, (down, across), count = Cpu(k), windows(k), form.vectors * form.lanes
    source, target = k.reads("source", form.stored), k.writes("target", after.result.stored)
    padding, words = cpu.scratch(form.stored), cpu.scratch(I32) + count
    quads, epilogue = ceil_divide(form.height, 4), KernelChain(k, "after", after, 3)
    zero = k.reads("zero", form.stored).pointer[0].splat(count)
    padding.store(0, zero)

    for image, y, part, number in k.tasks(4):
        # The last strip overlaps the one before.
        strip = Strip(k, minimum(number * count, target.extent(3) - count), count)
        outputs = minimum(target.extent(2) - part * _SPAN, _SPAN)
        left = part * _SPAN * across.stride - across.before
        columns = (outputs - 1) * across.stride + (form.width - 1) * across.dilation + 1
        first = minimum(maximum(-left, 0), columns)
        stop = maximum(minimum(source.extent(2) - left, columns), first)
        rows = []
        for row in range(form.height):
            source_y = y * down.stride + down.dilation * row - down.before
            is_inside = (source_y >= 0) & (source_y < source.extent(1))
            address = cpu.address(source.at(image, source_y, left) + strip.start)
            start = cpu.pointer(select(is_inside, address, cpu.address(padding)), form.stored)
            rows.append((start, select(is_inside, source.stride(2), 0)))
        for bounds in ((0, first), (stop, columns)):
            for word in k.range(*(bound * quads for bound in bounds)):
                words.store(word * count, _in_words([evaluate(form.fitting, [zero])]))
        for x in k.range(first, stop):
            cells = [evaluate(form.fitting, [row.load(x * step, count)]) for row, step in rows]
            for quad in range(quads):
                words.store((x * quads + quad) * count, _in_words(cells[4 * quad : 4 * quad + 4]))

        leave, table = epilogue.on(strip), k.reads("weights", I32)
        taps = [(tap, quad) for tap in range(form.width) for quad in range(quads)]
        starts = range(0, count, form.lanes)
        weights = {
            (tap, start): table.at(*tap).load(strip.start + start, form.lanes)
            for tap in taps
            for start in starts
        }
        for x in k.range(outputs):
            totals = [k.constant(0, I32.vector(form.lanes))] * form.vectors
            for tap, quad in taps:
                cell = words + ((x * across.stride + across.dilation * tap) * quads + quad) * count
                totals = [
                    dot(cell.load(n, form.lanes), weights[(tap, quad), n], total, form.operand)
                    for n, total in zip(starts, totals, strict=True)
                ]
            while totals[1:]:
                pairs = zip(totals[::2], totals[1::2], strict=True)
                totals = [one.shuffle(range(2 * one.type.lanes), other) for one, other in pairs]
            pixel = row_at(image, y, part * _SPAN + x)
            strip.store(pixel(target), leave(totals[0], pixel))


def _in_words(rows: list[Expr]) -> Expr:
    """Interleaves up to four vectors of bytes into words.

    With fewer than four, some are repeated. That is harmless, since their weights are zero.
    """

    def woven(one: Expr, other: Expr, type: Type) -> Expr:
        lanes = one.type.lanes
        return one.shuffle([n % 2 * lanes + n // 2 for n in range(2 * lanes)], other).bitcast(type)

    low = woven(rows[0], rows[:2][-1], U16)
    return woven(low, woven(rows[2], rows[-1], U16) if rows[2:] else low, I32)


def has_kernel(context: Context, work: IntegerConvolution, instruction: Dot) -> bool:
    channels, height, width = work.weights.shape[:3]
    is_small = width * ceil_divide(height, 4) <= _MOST_WORDS and channels >= context.device.lanes
    return is_small and context.device.is_cpu and instruction.operand.itemsize == 1


def lower_by_rows(context: Context, work: IntegerConvolution, instruction: Dot) -> None:
    """Uses the dot instruction. `work.before` must be empty."""
    source, target = context.contiguous(by_group(work.source)), by_group(work.target)
    (channels, height, width, _, _), lanes = work.weights.shape, context.device.lanes
    # Each strip costs nearly one vector more than it holds, which favours wide strips.
    choices = (count for count in (4, 2, 1) if count * lanes <= channels)
    vectors = min(choices, key=lambda n: ceil_divide(channels, n * lanes) * (n + 0.75))
    fitting, count = instruction.fitting(source.dtype).formula, vectors * lanes
    types = type_of(source.dtype), type_of(instruction.operand)

    def in_words(weights: Array) -> Array:
        return Dot(instruction.operand).words(weights[..., 0, 0].transpose(2, 1, 0))

    (down, across), (images, lines, columns, _) = work.windows, target.shape
    after, others = chain_form("after", work.after.map(by_group), passing=INT32)
    reach = least(columns, _SPAN) * across.stride + across.reach
    context.steps.append(
        Step(
            filter_bytes(Filter(height, width, lanes, vectors, *types, fitting), after),
            (images, lines, ceil_divide(columns, _SPAN), ceil_divide(channels, count)),
            {
                "source": source,
                "target": target,
                "weights": context.pack(work.weights, "rows in words", in_words),
                "zero": work.zero,
                "y_window": down,
                "x_window": across,
                **others,
            },
            traffic=traffic(source, target, work.after),
            flops=2 * target.size * height * width,
            scratch=(4 + reach * round_up(height, 4)) * count,
        )
    )


def lower_in_floats(context: Context, work: IntegerConvolution) -> None:
    """Serves any device and any zero points. `work.before` must be empty."""
    zeros = np.broadcast_to(work.weight_zeros.values(), (work.weights.shape[0], 1))[:, 0]

    def centered(weights: Array) -> Array:
        table: Array = weights[..., 0, 0].transpose(1, 2, 0).astype(FLOAT32) - zeros
        return table

    table = context.pack(work.weights, ("centered", zeros.tobytes()), centered)
    zero = work.zero.broadcast(work.source.shape)
    before = Chain.of(lambda x, zero: x.cast(FLOAT32) - zero.cast(FLOAT32), zero)
    after = Chain.of(lambda x: x.cast(INT32)).then(work.after)
    weights = table.transpose((2, 0, 1)).with_unit_axes((3, 4))
    lower_depthwise(context, replace(work, weights=weights, before=before, after=after))
