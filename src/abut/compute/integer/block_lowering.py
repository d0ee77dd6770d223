"""Lowers products whose weights are quantised in blocks."""

from __future__ import annotations

import numpy as np

from abut.compute.context import Context, fuse, traffic
from abut.compute.halves import narrowest
from abut.compute.integer.block_kernel import Blocks, multiply_blocks
from abut.compute.integer.dots import dot_of
from abut.compute.product.lowering import lower_convolution
from abut.compute.product.panels import packed
from abut.compute.product.tile import Panels
from abut.ir.formula import Symbol, apply
from abut.ir.operations import BlockProduct, Chain, Convolution, Sweep
from abut.ir.sizes import is_open, least, mean
from abut.ir.spec import FLOAT32, INT32, ceil_divide
from abut.ir.step import Step
from abut.ir.view import View
from abut.lang import type_of

_VECTORS = 2  # of a panel
_MOST_ROWS = 48  # that share one reading of the weights
_FEW_ROWS = 4


def lower_block_product(context: Context, work: BlockProduct) -> None:
    if context.device.is_cpu:
        _lower_for_cpu(context, work)
    else:
        _lower_as_sweeps(context, work)


def _lower_for_cpu(context: Context, work: BlockProduct) -> None:
    device, source, target = context.device, context.contiguous(work.source), work.target
    (count, words, outputs), rows = work.weights.shape, target.shape[2]
    operand = dot_of(device).operand
    blocks = Blocks(
        work.bits,
        words * 32 // work.bits,
        type_of(operand) if work.may_round and operand.itemsize == 1 else None,
        type_of(narrowest(work.scales, device)),
        work.zeros and type_of(work.zeros.dtype),
    )
    total = ceil_divide(outputs, device.lanes)
    vectors = min(_VECTORS, total)
    last, is_ragged = total % vectors or vectors, outputs % device.lanes > 0
    panels = Panels(device.lanes, device.registers, vectors, last, is_ragged)
    tables = {"weights": work.weights, "scales": work.scales, "zeros": work.zeros}
    forms = {"scales": panels._replace(stored=blocks.scale)}
    constants = {
        name: context.pack(view, panels, lambda x: packed(x[None], forms.get(name, panels)))
        for name, view in tables.items()
        if view is not None
    }
    # With bytes, each sum takes two registers.
    tallest = (device.registers - 8) // _VECTORS // (2 if blocks.operand else 1)
    tallest = tallest if is_open([rows]) else min(tallest, rows)
    together = least(rows, _MOST_ROWS)
    staged_start = (together + tallest) * panels.width
    after, others = fuse("after", work.after)
    context.steps.append(
        Step(
            multiply_blocks(blocks, panels._replace(most_rows=tallest), after),
            (ceil_divide(rows, _MOST_ROWS), ceil_divide(outputs, panels.width)),
            {
                "source": source,
                "target": target,
                "rows": together,
                "blocks": count,
                "staged_start": staged_start,
                **constants,
                **others,
            },
            traffic=traffic(source, target, work.after) + sum(x.nbytes for x in constants.values()),
            flops=2 * target.size * source.shape[4],
            scratch=4 * (staged_start + (count * together + tallest) * blocks.pitch),
        )
    )


def _lower_as_sweeps(context: Context, work: BlockProduct) -> None:
    """Few rows unpack the weights as they add up. Many have them unpacked first, for each run."""
    (count, words, outputs), rows, parts = work.weights.shape, work.target.shape[2], 32 // work.bits
    shape = (parts, words, count, outputs)

    def dense(view: View) -> View:
        return context.pack(view, "dense", np.ascontiguousarray)

    def unpacked(word: Symbol, shift: Symbol, scale: Symbol, zero: Symbol) -> Symbol:
        field = apply("shift_right", word, shift) & (1 << work.bits) - 1
        return (field.cast(FLOAT32) - zero.cast(FLOAT32)) * scale

    shifts = View.of_constant(np.arange(0, 32, work.bits, dtype=INT32)).with_unit_axes((1, 2, 3))
    zeros = (
        dense(work.zeros) if work.zeros else View.of_constant(np.array(1 << work.bits - 1, INT32))
    )
    unpack = Chain.of(unpacked, shifts, dense(work.scales), zeros)
    source = dense(work.weights.transpose((1, 0, 2)))
    if mean(rows) > _FEW_ROWS:
        matrix = View.dense((1, 1, 1, count * words * parts, outputs), FLOAT32)
        target = matrix.regroup((count, words, parts, outputs)).transpose((2, 1, 0, 3))
        unpack = unpack.map(lambda view: view.broadcast(shape))
        context.sweep(context, Sweep(source=source.broadcast(shape), target=target, before=unpack))
        product = Convolution(
            source=work.source, target=work.target, weights=matrix, after=work.after
        )
        lower_convolution(context, product)
        return

    def kept(view: View) -> View:
        return view.transpose((2, 0, 1, 3, 4))

    x = work.source.regroup((rows, count, words, parts, 1)).transpose((0, 3, 2, 1, 4))
    terms = unpack.then(Chain.of(Symbol.__mul__, x)).map(
        lambda view: view.broadcast((rows, *shape))
    )
    source, target = source.broadcast((rows, *shape)), kept(work.target)
    context.sweep(
        context, Sweep(source=source, target=target, before=terms, after=work.after.map(kept))
    )
