"""A product on the CPU of a few rows by a run-time operand, which it reads where it lies.

If the operand is dense along its outputs, the lanes follow those, as with packed weights. If it is
dense along its depth, the lanes follow that, and are added up at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from abut.compute.context import Context, chain_form, traffic
from abut.compute.product.reshaping import with_long_rows
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at, strips
from abut.ir.operations import Convolution
from abut.ir.sizes import all_always, is_multiple, mean, typical
from abut.ir.spec import FLOAT32, ceil_divide
from abut.ir.step import Step
from abut.lang import F32, INDEX, Builder, Expr, Pointer, fma, kernel, minimum

_FEW_ROWS, _MANY_ROWS = 16, 64
_SHORT_ROW = 128  # floats. Rows of the operand that lie closer are as good as packed
_MOST_VECTORS, _DOT_ROWS = 16, 4


class Form(NamedTuple):
    lanes: int
    rows: int  # of a tile
    vectors: int  # of outputs in a tile; or 0, for one whose lanes follow the depth
    is_ragged: bool  # along the axis that the lanes follow


def try_unpacked(context: Context, work: Convolution) -> bool:
    """Lowers a plain product, unless packing its operand would repay."""
    work, device = with_long_rows(work), context.device
    weights, lanes = work.weights, device.lanes
    (*images, rows, groups, outputs), depth = work.target.shape, weights.shape[3]
    if not device.is_cpu or weights.dtype != FLOAT32 or not all_always(images, (1, 1)):
        return False
    is_dot = weights.is_contiguous_along(3) and (
        not weights.is_contiguous_along(4) or mean(depth) > mean(outputs)
    )
    # Many rows read the operand many times, which must then cost no more than if it were packed.
    is_cheap = (
        mean(depth) >= 2 * _SHORT_ROW if is_dot else mean(weights.strides[3]) <= 4 * _SHORT_ROW
    )
    is_dense = (is_dot or weights.is_contiguous_along(4)) and work.target.is_contiguous_along(4)
    is_wide = 2 * min(mean(outputs), mean(depth) if is_dot else lanes) >= lanes
    if not is_dense or not is_wide or mean(rows) > (_MANY_ROWS if is_cheap else _FEW_ROWS):
        return False
    tallest = _DOT_ROWS if is_dot else 6
    height = ceil_divide(typical(rows), ceil_divide(typical(rows), tallest))
    form = Form(lanes, height, 0, not is_multiple(depth, lanes))
    if not is_dot:
        most = min((device.registers - 2) // (height + (height > 1)), _MOST_VECTORS)
        vectors = _vectors(
            most, typical(groups), ceil_divide(typical(outputs), lanes), device.threads
        )
        form = Form(lanes, height, vectors, not is_multiple(outputs, vectors * lanes))
    source, (after, others) = context.contiguous(work.source), chain_form("after", work.after)
    context.steps.append(
        Step(
            multiply_unpacked(form, after),
            (groups, ceil_divide(outputs, lanes * (form.vectors or 1))),
            {"source": source, "weights": weights, "target": work.target, **others},
            traffic=traffic(source, work.target, work.after) + weights.distinct_bytes,
            flops=2 * work.target.size * depth,
        )
    )
    return True


def _vectors(most: int, groups: int, total: int, threads: int) -> int:
    """The width of tile with which the slowest thread is done soonest. Narrow ones wait more."""

    def cost(vectors: int) -> float:
        return ceil_divide(groups * ceil_divide(total, vectors), threads) * (vectors + 0.5)

    return min((1 << n for n in range(int(math.log2(most)) + 1)), key=cost)


@kernel
def multiply_unpacked(k: Builder, form: Form, after: ChainForm) -> None:
    """Views are as for `convolve`, with one line of pixels. A task takes all the rows."""
    source, target = k.reads("source"), k.writes("target", after.result.stored)
    epilogue, lanes, count = KernelChain(k, "after", after, 4), form.lanes, target.extent(2)
    for group, panel in k.tasks(2):
        starts = [(panel * (form.vectors or 1) + n) * lanes for n in range(form.vectors or 1)]
        outlets = [Strip.until(k, start, target.extent(4), lanes) for start in starts]
        if form.vectors and not form.is_ragged:
            outlets = [Strip(k, start, lanes) for start in starts]
        weights = k.reads("weights").at(group)
        for top in k.range(0, count, form.rows):
            # A tile that overhangs only writes the last row again.
            places = [(0, 0, minimum(top + n, count - 1), group) for n in range(form.rows)]
            rows = [source.at(*place) for place in places]
            if form.vectors:
                sums = _along_outputs(k, rows, weights, outlets)
            else:
                sums = _along_depth(k, form, rows, weights, starts[0])
            for strip, totals in zip(outlets, sums, strict=True):
                leave = epilogue.on(strip, row_at(0, 0, 0, group))
                for place, total in zip(places, totals, strict=True):
                    strip.store(target.at(*place), leave(total, row_at(*place)))


def _along_outputs(
    k: Builder, rows: Sequence[Pointer], weights: Pointer, outlets: Sequence[Strip]
) -> list[list[Expr]]:
    """For each strip, the sums of each row."""
    operand = k.reads("weights")
    sums = [[k.variable(0.0, F32.vector(strip.lanes)) for _ in rows] for strip in outlets]
    for depth in k.range(operand.extent(3)):
        line = weights + depth * operand.stride(3)
        factors = [strip.load(line) for strip in outlets]
        for number, row in enumerate(rows):
            element = row[depth].splat(outlets[0].lanes)
            for factor, totals in zip(factors, sums, strict=True):
                totals[number].value = fma(element, factor, totals[number].value)
    return [[total.value for total in totals] for totals in sums]


def _along_depth(
    k: Builder, form: Form, rows: Sequence[Pointer], weights: Pointer, first: Expr
) -> list[list[Expr]]:
    operand, lanes, quarters = k.reads("weights"), form.lanes, list[list[Expr]]()
    for start in range(0, lanes, lanes // 4):
        columns = (minimum(first + start + n, operand.extent(4) - 1) for n in range(lanes // 4))
        lines = [weights + column * operand.stride(4) for column in columns]
        sums = [[k.variable(0.0, F32.vector(lanes)) for _ in lines] for _ in rows]
        for strip in strips(k, k.constant(0, INDEX), operand.extent(3), lanes, form.is_ragged):
            factors = list(map(strip.load, lines))
            for row, totals in zip(rows, sums, strict=True):
                elements = strip.load(row)
                for factor, total in zip(factors, totals, strict=True):
                    total.value = fma(elements, factor, total.value)
        quarters.append([_folded([total.value for total in totals]) for totals in sums])
    return [[_folded(parts) for parts in zip(*quarters, strict=True)]]


def _folded(vectors: Sequence[Expr]) -> Expr:
    """The vectors end to end, with so many neighbouring lanes added up that one vector is left."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = _folded(vectors[: len(vectors) // 2]), _folded(vectors[len(vectors) // 2 :])
    even, odd = (range(first, 2 * low.type.lanes, 2) for first in (0, 1))
    return low.shuffle(even, high) + low.shuffle(odd, high)
