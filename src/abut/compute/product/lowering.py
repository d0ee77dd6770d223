"""Lowers convolutions and matrix products, by picking the method."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, access
from abut.compute.map.lowering import lower_sweep
from abut.compute.product.direct import is_few, lower_direct
from abut.compute.product.gpu_lowering import has_window, lower_tiled
from abut.compute.product.reshaping import (
    is_pointwise,
    with_long_rows,
    with_phases_as_channels,
    with_wide_groups,
)
from abut.compute.product.sweeping import lower_as_sweep
from abut.compute.product.unpacked import try_unpacked
from abut.compute.window.lowering import lower_depthwise
from abut.compute.winograd import gpu_lowering as gpu_winograd
from abut.compute.winograd.lowering import choose_method, lower_winograd
from abut.ir.operations import Chain, Convolution, Sweep
from abut.ir.sizes import always, mean
from abut.ir.spec import FLOAT32
from abut.ir.view import View

_FEW_ROWS = 4


def lower_convolution(context: Context, work: Convolution) -> None:
    groups, _, _, channels, outputs = work.weights.shape
    is_single = always(channels, 1) and always(outputs, 1) and not always(groups, 1)
    is_depthwise = is_single and work.target.is_contiguous_along(3)
    is_float = work.weights.dtype == FLOAT32
    # Run-time weights that meet only a few rows would take longer to pack than to use.
    is_plain = is_pointwise(work) and not work.before.formula.terms
    is_from_data = is_plain and not work.weights.is_constant
    if is_from_data and try_unpacked(context, work):
        return
    is_brief = is_from_data and mean(math.prod(work.target.shape[:3])) <= _FEW_ROWS
    if is_brief or not (is_float or (context.device.is_cpu and not is_depthwise)):
        lower_as_sweep(context, work)
        return
    if not is_float:
        lower_direct(context, with_long_rows(replace(work, source=context.contiguous(work.source))))
        return
    if is_depthwise:
        lower_depthwise(context, work)
        return
    if context.device.is_cpu and context.may_smear:
        work = with_wide_groups(context, work)
        context.has_smeared |= not always(work.source.shape[3], groups)
        groups, channels = work.source.shape[3:]
    can_stage = not context.device.is_cpu or (always(groups, 1) and not is_few(channels))
    is_uniform = all(access(operand, 3).is_uniform for operand in work.before.operands)
    if work.before.formula.terms and not (can_stage and is_uniform):
        source = View.dense(work.source.shape, FLOAT32)
        lower_sweep(context, Sweep(source=work.source, target=source, before=work.before))
        work = replace(work, source=source, before=Chain())
    if not is_few(channels) or any(stride < 0 for stride in work.source.strides):
        work = replace(work, source=context.contiguous(work.source))
    elif context.device.is_cpu and context.may_smear and channels > 1:
        work = with_phases_as_channels(context, work)
        context.has_smeared |= work.source.shape[4] > channels
    if not context.device.is_cpu:
        _lower_for_gpu(context, work)
    elif context.may_smear and (method := choose_method(context, work)):
        context.has_smeared = True
        lower_winograd(context, work, method)
    else:
        lower_direct(context, with_long_rows(work))


def _lower_for_gpu(context: Context, work: Convolution) -> None:
    if patch := gpu_winograd.choose_patch(work, context.device):
        context.has_smeared = True
        gpu_winograd.lower_winograd(context, work, patch)
        return
    work = with_long_rows(work)
    lower_tiled(context, work, has_window(work))
