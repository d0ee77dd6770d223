"""Lowers convolutions of bytes. Kernels add up plain products, so zero points become epilogues."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from abut.compute.context import Context, access
from abut.compute.dot.instruction import dot_of, signed
from abut.compute.dot.lowering import lower_in_words, without_gaps
from abut.compute.integer import depthwise
from abut.compute.integer.gpu_lowering import lower_for_gpu
from abut.compute.product.reshaping import with_long_rows
from abut.ir.formula import Symbol
from abut.ir.operations import NO_CHAIN, Chain, IntegerConvolution, MapReduce
from abut.ir.spec import INT8, INT32, Array
from abut.ir.step import Method
from abut.ir.view import View


def lower_integer_convolution(context: Context, work: IntegerConvolution) -> None:
    groups, height, width, channels, outputs = work.weights.shape
    instruction, rests = dot_of(context.device), signed(work.weight_zeros.values()).astype(INT32)
    context.method = Method("dot products", INT8)
    is_single = channels == outputs == 1 < groups and work.target.is_contiguous_along(3)
    is_depthwise = is_single and height * width <= depthwise.MOST_EXACT_TAPS
    is_uniform = all(access(operand, 3).is_uniform for operand in work.before.operands)
    if is_depthwise or rests.any() or not is_uniform:
        work = _without_prologue(context, work)
    if is_depthwise and (rests.any() or not depthwise.has_kernel(context, work, instruction)):
        depthwise.lower_in_floats(context, work)
        context.method = Method("sliding window", INT8)
        return
    if rests.any():
        work = replace(work, after=_less_windows(context, work, rests).then(work.after))

    shift, totals = (
        instruction.shift(work.zero.dtype),
        context.pack(work.weights, "totals", _totals),
    )
    if work.zero.is_constant:
        offsets = View.of_constant(totals.values() * (int(work.zero.values()) + shift))
        after = Chain.of(Symbol.__sub__, offsets)
    else:
        after = Chain.of(lambda x, n, zero: x - n * (zero.cast(INT32) + shift), totals, work.zero)
    after = after.map(lambda operand: operand.broadcast(work.target.shape))
    work = replace(without_gaps(work), after=after.then(work.after))
    lower = lower_in_words if context.device.is_cpu else lower_for_gpu
    if is_depthwise:
        depthwise.lower_by_rows(context, work, instruction)
    else:
        lower(context, with_long_rows(work), instruction)


def _totals(weights: Array) -> Array:
    totals: Array = signed(weights).sum((1, 2, 3), INT32)
    return totals


def _without_prologue(context: Context, work: IntegerConvolution) -> IntegerConvolution:
    if not work.before.formula.terms:
        return work
    order = work.source.order() if work.source.shape[4] <= 4 else None
    source = View.dense(work.source.shape, work.before.dtype(work.source.dtype), order)
    context.map_reduce(context, MapReduce(source=work.source, target=source, before=work.before))
    return replace(work, source=source, before=NO_CHAIN)


def _less_windows(context: Context, work: IntegerConvolution, rests: Array) -> Chain:
    """Takes off what the weights' zero points add: each times the sum of the pixels in a window."""
    ones = View.of_constant(np.ones((), INT8)).broadcast((*work.weights.shape[:4], 1))
    sums = View.dense((*work.target.shape[:4], 1), INT32)
    zeros = View.of_constant(np.zeros((), INT8))
    summing = replace(work, target=sums, weights=ones, weight_zeros=zeros, after=NO_CHAIN)
    lower_integer_convolution(context, summing)
    operands = (view.broadcast(work.target.shape) for view in (sums, View.of_constant(rests)))
    return Chain.of(lambda x, total, rest: x - total * rest, *operands)
