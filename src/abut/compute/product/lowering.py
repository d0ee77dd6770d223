"""Lowers convolutions and matrix products: picks the method, and shares out a CPU's work."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, access, fuse, traffic, zeros
from abut.compute.halves import narrowest
from abut.compute.map.lowering import lower_sweep
from abut.compute.product.gpu_lowering import has_window, lower_tiled
from abut.compute.product.kernel import TABLE_SLACK, TILE_HEIGHTS, Depth, convolve
from abut.compute.product.packing import pack_open
from abut.compute.product.panels import held_panels, pack_weights
from abut.compute.product.reshaping import (
    is_dilated,
    is_pointwise,
    with_long_rows,
    with_phases_as_channels,
    with_wide_groups,
)
from abut.compute.product.sharing import Product, odd_lines, share
from abut.compute.product.sweeping import lower_as_sweep
from abut.compute.product.unpacked import try_unpacked
from abut.compute.window.lowering import lower_depthwise
from abut.compute.winograd import gpu_lowering as gpu_winograd
from abut.compute.winograd.lowering import choose_method, lower_winograd
from abut.ir.operations import Chain, Convolution, Sweep
from abut.ir.sizes import always, is_multiple, is_open, mean, typical
from abut.ir.spec import FLOAT32, round_up
from abut.ir.step import Step
from abut.ir.view import View
from abut.lang import type_of

_FEW_CHANNELS = 4  # an image's own channels, which are read where they lie
_SMALL_BLOCK = 96
_FEW_ROWS, _MANY_ROWS = 4, 32
_PIXEL_CYCLES = 0.1  # to fetch one channel of a pixel that another core may have made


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
        _lower_direct(
            context, with_long_rows(replace(work, source=context.contiguous(work.source)))
        )
        return
    if is_depthwise:
        lower_depthwise(context, work)
        return
    if context.device.is_cpu and context.may_smear:
        work = with_wide_groups(context, work)
        context.has_smeared |= not always(work.source.shape[3], groups)
        groups, channels = work.source.shape[3:]
    can_stage = not context.device.is_cpu or (always(groups, 1) and not _is_few(channels))
    is_uniform = all(access(operand, 3).is_uniform for operand in work.before.operands)
    if work.before.formula.terms and not (can_stage and is_uniform):
        source = View.dense(work.source.shape, FLOAT32)
        lower_sweep(context, Sweep(source=work.source, target=source, before=work.before))
        work = replace(work, source=source, before=Chain())
    if not _is_few(channels) or any(stride < 0 for stride in work.source.strides):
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
        _lower_direct(context, with_long_rows(work))


def _is_few(channels: int) -> bool:
    return not is_open([channels]) and channels <= _FEW_CHANNELS


def _lower_for_gpu(context: Context, work: Convolution) -> None:
    if patch := gpu_winograd.choose_patch(work, context.device):
        context.has_smeared = True
        gpu_winograd.lower_winograd(context, work, patch)
        return
    work = with_long_rows(work)
    lower_tiled(context, work, has_window(work))


def _lower_direct(context: Context, work: Convolution) -> None:
    device, source, target = context.device, work.source, work.target
    groups, height, width, channels, outputs = work.weights.shape
    pixels, taps = math.prod(target.shape[:3]), height * width

    # Weights that stay in a core's cache cost nothing to read again, so blocks can be small.
    # Larger ones are read once for each block, so blocks are as large as that cache allows.
    is_staged = bool(work.before.formula.terms)
    most = (
        device.core_cache
        // 3
        // (4 * typical(channels) * (taps if is_staged else min(taps, 4)) + 8 * taps)
    )
    if mean(work.weights.nbytes) < device.core_cache // 3 and mean(pixels) > 4 * _SMALL_BLOCK:
        most = min(most, _SMALL_BLOCK)
    product = Product(pixels, groups, outputs, most, _PIXEL_CYCLES * (1 + is_staged), TILE_HEIGHTS)
    narrow = replace(device, vector_bytes=device.vector_bytes * 4 // source.dtype.itemsize)
    held = held_panels(context, work.weights).get(None, ())
    panels, block, grid = share(product, narrow, held)
    stored = held[0].stored if held else type_of(narrowest(work.weights, device))
    panels = panels._replace(type=type_of(source.dtype), stored=stored)
    weights = (pack_weights if work.weights.is_fixed else pack_open)(context, work.weights, panels)
    if not is_open([pixels]) and pixels < _FEW_ROWS:
        panels = panels._replace(most_rows=pixels)

    before, inputs = fuse("before", work.before, passing=source.dtype)
    after, others = fuse("after", work.after, passing=source.dtype)
    table_bytes = round_up((taps + 1 + len(others)) * (block + TABLE_SLACK) * 8, 64)
    staged_pitch = odd_lines(channels)
    depth = (
        Depth(channels, True) if _is_few(channels) else Depth(1 + is_multiple(channels, 2), False)
    )
    scratch = wide_start = table_bytes + is_staged * taps * block * staged_pitch * 4
    # AMD's cores, which alone have SSE4a, widen beside their products. Others take turns.
    if stored != panels.type and mean(block) >= _MANY_ROWS and "sse4a" not in device.features:
        depth = depth._replace(widens_first=True)
        scratch += 4 * taps * channels * panels.width
    context.steps.append(
        Step(
            convolve(panels, depth, is_dilated(work), before, after),
            grid,
            {
                "source": source,
                "target": target,
                "weights": weights,
                "zeros": zeros(_padding_bytes(work)),
                "y_window": work.windows[0],
                "x_window": work.windows[1],
                "block": block,
                "staged_start": table_bytes // 4,
                "wide_start": wide_start // 4,
                "staged_pitch": staged_pitch,
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * taps * channels,
            scratch=scratch,
        )
    )


def _padding_bytes(work: Convolution) -> int:
    """How far the groups and channels of one pixel reach, which a padding pixel's must too."""
    if is_pointwise(work):
        return 0
    shape, strides = work.source.shape, work.source.strides
    return (shape[3] - 1) * strides[3] + (shape[4] - 1) * strides[4] + work.source.dtype.itemsize
