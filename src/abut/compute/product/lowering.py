"""Lowers convolutions and matrix products, by picking the method."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, access
from abut.compute.dot.choice import choose_dot
from abut.compute.dot.lowering import lower_in_words, without_gaps
from abut.compute.map.lowering import lower_map_reduce
from abut.compute.product.as_map_reduce import lower_as_map_reduce
from abut.compute.product.direct import is_few, lower_direct
from abut.compute.product.fragment_lowering import operand_of
from abut.compute.product.gpu_lowering import has_window, lower_tiled
from abut.compute.product.reshaping import (
    is_pointwise,
    with_long_rows,
    with_phases_as_channels,
    with_wide_groups,
)
from abut.compute.product.unpacked import try_unpacked
from abut.compute.window.lowering import lower_depthwise
from abut.compute.winograd import gpu_lowering as gpu_winograd
from abut.compute.winograd.lowering import choose_variant, lower_winograd
from abut.ir.operations import Chain, Convolution, MapReduce
from abut.ir.sizes import always, mean
from abut.ir.spec import FLOAT32
from abut.ir.step import Method
from abut.ir.view import View

_FEW_ROWS = 4


def lower_convolution(context: Context, work: Convolution) -> None:
    groups, _, _, channels, outputs = work.weights.shape
    is_single = always(channels, 1) and always(outputs, 1) and not always(groups, 1)
    is_depthwise = is_single and work.target.is_contiguous_along(3)
    is_float = work.weights.dtype == FLOAT32
    context.method = Method("sliding window" if is_depthwise else "direct", work.weights.dtype)
    # Run-time weights that meet only a few rows would take longer to pack than to use.
    is_plain = is_pointwise(work) and not work.before.formula.terms
    is_from_data = is_plain and not work.weights.is_constant
    if is_from_data and try_unpacked(context, work):
        return
    is_brief = is_from_data and mean(math.prod(work.target.shape[:3])) <= _FEW_ROWS
    if is_brief or not (is_float or (context.device.is_cpu and not is_depthwise)):
        lower_as_map_reduce(context, work)
    elif not is_float:
        lower_direct(context, with_long_rows(replace(work, source=context.contiguous(work.source))))
    elif is_depthwise:
        lower_depthwise(context, work)
    elif context.device.is_cpu:
        _lower_for_cpu(context, work)
    else:
        _lower_for_gpu(context, _readable(context, work, can_stage=True))


def _readable(context: Context, work: Convolution, can_stage: bool) -> Convolution:
    """With a prologue that a kernel can take, and dense channels unless they are few."""
    is_uniform = all(access(operand, 3).is_uniform for operand in work.before.operands)
    if work.before.formula.terms and not (can_stage and is_uniform):
        source = View.dense(work.source.shape, FLOAT32)
        lower_map_reduce(context, MapReduce(source=work.source, target=source, before=work.before))
        work = replace(work, source=source, before=Chain())
    if is_few(work.source.shape[4]) and all(stride >= 0 for stride in work.source.strides):
        return work
    return replace(work, source=context.contiguous(work.source))


def _lower_for_cpu(context: Context, work: Convolution) -> None:
    if context.may_spread_nan:
        groups, work = work.source.shape[3], with_wide_groups(context, work)
        context.can_spread_nan |= not always(work.source.shape[3], groups)
    groups, channels = work.source.shape[3:]
    if instruction := choose_dot(context, work):
        lower_in_words(
            context, with_long_rows(without_gaps(_readable(context, work, True))), instruction
        )
        return
    work = _readable(context, work, always(groups, 1) and not is_few(channels))
    if is_few(channels) and context.may_spread_nan and channels > 1:
        work = with_phases_as_channels(context, work)
        context.can_spread_nan |= work.source.shape[4] > channels
    if context.may_spread_nan and (variant := choose_variant(context, work)):
        context.can_spread_nan, context.method = True, Method("Winograd", FLOAT32)
        lower_winograd(context, work, variant)
    else:
        lower_direct(context, with_long_rows(work))


def _lower_for_gpu(context: Context, work: Convolution) -> None:
    operand = operand_of(context, work)
    if patch := gpu_winograd.choose_patch(work, context.device, operand):
        gpu_winograd.lower_winograd(context, work, patch)
        context.can_spread_nan, context.method = True, Method("Winograd", FLOAT32)
        return
    work = with_long_rows(work)
    lower_tiled(context, work, has_window(work), operand)
