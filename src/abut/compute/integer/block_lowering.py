"""Lowers products whose weights are quantized in blocks."""

from __future__ import annotations

import numpy as np

from abut.compute.context import Context, chain_form, traffic
from abut.compute.dot.instruction import dot_of
from abut.compute.halves import narrowest
from abut.compute.integer.block_kernel import Blocks, multiply_blocks
from abut.compute.product.gpu_kernel import BitFields
from abut.compute.product.gpu_lowering import emit_tiled
from abut.compute.product.gpu_pixels import LANES
from abut.compute.product.panels import packed
from abut.compute.product.tile import Panels
from abut.ir.operations import BlockProduct, Convolution
from abut.ir.sizes import is_open, least
from abut.ir.spec import FLOAT32, ceil_divide
from abut.ir.step import Method, Step
from abut.ir.view import View
from abut.lang import Type, type_of

_VECTORS = 2  # of a panel
_MOST_ROWS = 48  # that share one reading of the weights


def lower_block_product(context: Context, work: BlockProduct) -> None:
    context.method = Method(f"{work.bits}-bit weights", FLOAT32)
    if context.device.is_cpu:
        _lower_in_words(context, work)
    else:
        _lower_for_gpu(context, work)


def _lower_in_words(context: Context, work: BlockProduct) -> None:
    device, source, target = context.device, context.contiguous(work.source), work.target
    (count, words, outputs), rows = work.weights.shape, target.shape[2]
    operand = dot_of(device).operand
    blocks = Blocks(
        work.bits,
        words * 32 // work.bits,
        type_of(operand) if work.may_round and operand.itemsize == 1 else None,
        type_of(narrowest(work.scales, device)),
        _zero_type(work),
    )
    if blocks.operand and context.method:
        context.method = context.method._replace(operand=operand)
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
    after, others = chain_form("after", work.after)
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


def _lower_for_gpu(context: Context, work: BlockProduct) -> None:
    (count, _, outputs), size = work.weights.shape, work.weights.shape[1] * 32 // work.bits

    def padded(view: View) -> View:
        ends = [(0, 0), (0, -outputs % LANES)]
        return context.pack(view, "rows", lambda x: np.pad(x.reshape(-1, outputs), ends))

    tables = {"scales": padded(work.scales)} | ({"zeros": padded(work.zeros)} if work.zeros else {})
    # This view stands in for the weights, of which only the shape is read.
    outline = work.scales.at(0, count - 1).broadcast((1, 1, 1, count * size, outputs))
    source, fields = context.contiguous(work.source), BitFields(work.bits, size, _zero_type(work))
    product = Convolution(source=source, target=work.target, weights=outline, after=work.after)
    weights = padded(work.weights).with_unit_axes([0])
    emit_tiled(context, product, weights, False, tables, fields=fields)


def _zero_type(work: BlockProduct) -> Type | None:
    return None if work.zeros is None else type_of(work.zeros.dtype)
