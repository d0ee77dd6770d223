"""Lowers direct convolution and matrix products for the CPU."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, fuse, traffic, zeros
from abut.compute.halves import narrowest
from abut.compute.product.kernel import TABLE_SLACK, TILE_HEIGHTS, Depth, convolve
from abut.compute.product.packing import pack_open
from abut.compute.product.panels import held_panels, pack_weights
from abut.compute.product.reshaping import (
    is_dilated,
    is_pointwise,
)
from abut.compute.product.sharing import Product, odd_lines, share
from abut.ir.operations import Convolution
from abut.ir.sizes import is_multiple, is_open, mean, typical
from abut.ir.spec import round_up
from abut.ir.step import Step
from abut.lang import type_of

_FEW_CHANNELS = 4  # an image's own channels, which are read where they lie
_SMALL_BLOCK = 96
_FEW_ROWS, _MANY_ROWS = 4, 32
_PIXEL_CYCLES = 0.1  # to fetch one channel of a pixel that another core may have made


def is_few(channels: int) -> bool:
    return not is_open([channels]) and channels <= _FEW_CHANNELS


def lower_direct(context: Context, work: Convolution) -> None:
    device, source, target = context.device, work.source, work.target
    groups, height, width, channels, outputs = work.weights.shape
    pixels, taps, dtype = math.prod(target.shape[:3]), height * width, work.weights.dtype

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
    narrow = replace(device, vector_bytes=device.vector_bytes * 4 // dtype.itemsize)
    held = held_panels(context, work.weights).get(None, ())
    panels, block, grid = share(product, narrow, held)
    stored = held[0].stored if held else type_of(narrowest(work.weights, device, context.precision))
    panels = panels._replace(type=type_of(dtype), stored=stored)
    weights = (pack_weights if work.weights.is_fixed else pack_open)(context, work.weights, panels)
    if not is_open([pixels]) and pixels < _FEW_ROWS:
        panels = panels._replace(most_rows=pixels)

    before, inputs = fuse("before", work.before, passing=source.dtype)
    after, others = fuse("after", work.after, passing=dtype)
    table_bytes = round_up((taps + 1 + len(others)) * (block + TABLE_SLACK) * 8, 64)
    staged_pitch = odd_lines(channels)
    depth = (
        Depth(channels, True) if is_few(channels) else Depth(1 + is_multiple(channels, 2), False)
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
