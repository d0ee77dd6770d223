"""Lowers a convolution of bytes for a GPU, whose tiled product takes four channels as one word."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from abut.compute.context import Context
from abut.compute.dot.instruction import Dot
from abut.compute.product.gpu_kernel import Packing
from abut.compute.product.gpu_lowering import emit_tiled, has_window
from abut.compute.product.gpu_pixels import LANES
from abut.ir.operations import NO_CHAIN, Chain, IntegerConvolution, MapReduce
from abut.ir.sizes import is_multiple
from abut.ir.spec import INT32, Array, ceil_divide, round_up
from abut.ir.view import View
from abut.lang import type_of

_SIGN_BITS = int(np.uint32(0x8080_8080).view(INT32))


def lower_for_gpu(context: Context, work: IntegerConvolution, instruction: Dot) -> None:
    source, (groups, height, width, channels, outputs) = work.source, work.weights.shape
    words = ceil_divide(channels, 4)

    def in_words(weights: Array) -> Array:
        ends = [(0, 0)] * 3 + [(0, -words % LANES), (0, -outputs % LANES)]
        return np.pad(instruction.words(weights), ends).reshape(
            groups, -1, round_up(outputs, LANES)
        )

    is_aligned = all(is_multiple(n, 4) for n in (channels, source.offset, *source.strides[:4]))
    is_ready = is_aligned and source.is_contiguous_along(4) and not work.before.formula.terms
    if not is_ready and height * width > 1:  # or each tap would pack the same pixel again
        whole = View.dense((*source.shape[:4], 4 * words), work.zero.dtype)
        source = whole._replace(shape=source.shape)
        context.map_reduce(
            context, MapReduce(source=work.source, target=source, before=work.before)
        )
    if is_ready or height * width > 1:
        source = source.restride((*source.shape[:4], words), (*source.strides[:4], 4))
        before = Chain.of(lambda x: x ^ _SIGN_BITS) if instruction.shift(source.dtype) else NO_CHAIN
        work = replace(work, source=source._replace(dtype=INT32), before=before)
        packing = Packing(False, type_of(work.zero.dtype))
    else:
        work = replace(work, before=work.before.then(instruction.fitting(work.zero.dtype)))
        packing = Packing(True, type_of(work.zero.dtype))
    weights = context.pack(work.weights, instruction, in_words)
    emit_tiled(context, work, weights, has_window(work), {"zero": work.zero}, packing)
