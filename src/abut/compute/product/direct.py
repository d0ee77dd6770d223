"""Lowers direct convolution and matrix products for the CPU."""

from __future__ import annotations

import math
from dataclasses import replace

from abut.compute.context import Context, chain_form, traffic, zeros
from abut.compute.costs import cpu as costs
from abut.compute.halves import narrowest
from abut.compute.product.image import has_lines, lower_image
from abut.compute.product.kernel import TILE_HEIGHTS, Depth, convolve
from abut.compute.product.open_packing import pack_open
from abut.compute.product.panels import held_panels, pack_weights
from abut.compute.product.reshaping import (
    is_dilated,
    is_pointwise,
)
from abut.compute.product.sharing import Product, Sharing, best_cut, odd_lines, share
from abut.compute.product.sparse import can_skip, is_finite, least_sparse_cycles, share_sparse
from abut.compute.product.sparse_kernel import convolve_sparse
from abut.compute.product.tables import TABLE_SLACK
from abut.ir.operations import Convolution
from abut.ir.sizes import is_multiple, is_open, mean, typical
from abut.ir.spec import FLOAT32, round_up
from abut.ir.step import Method, Step
from abut.ir.target import Target
from abut.lang import F32, type_of

_FEW_CHANNELS = 4  # an image's own channels, which are read where they lie
_FEW_ROWS = 4


def is_few(channels: int) -> bool:
    return not is_open([channels]) and channels <= _FEW_CHANNELS


def lower_direct(context: Context, work: Convolution, sharing: Sharing | None = None) -> None:
    device, source, target = context.device, work.source, work.target
    _, height, width, channels, _ = work.weights.shape
    pixels, taps, dtype = math.prod(target.shape[:3]), height * width, work.weights.dtype
    panels, block, grid = sharing or _share(context, work)
    weights = (pack_weights if work.weights.is_fixed else pack_open)(context, work.weights, panels)
    if is_few(channels) and panels.stored == F32 and has_lines(work):
        lower_image(context, work, panels, weights)
        return

    before, inputs = chain_form("before", work.before, passing=source.dtype)
    after, others = chain_form("after", work.after, passing=dtype)
    table_bytes = round_up((taps + 1 + len(others)) * (block + TABLE_SLACK) * 8, 64)
    staged_pitch, is_staged = odd_lines(channels), bool(work.before.formula.terms)
    scratch = wide_start = table_bytes + is_staged * taps * block * staged_pitch * 4
    if panels.chunk:
        context.method = Method("direct, skipping zeros", dtype)
        kernel = convolve_sparse(panels, before, after)
        scratch = table_bytes + (block + TABLE_SLACK) * panels.width * 4
    else:
        if not is_open([pixels]) and pixels < _FEW_ROWS:
            panels = panels._replace(most_rows=pixels)
        depth = Depth(1 + is_multiple(channels, 2), False)
        depth = Depth(channels, True) if is_few(channels) else depth
        # AMD's cores, which alone have SSE4a, widen beside their products. Others take turns.
        is_long = mean(block) >= costs.WIDENING_ROWS
        if panels.stored != panels.type and is_long and "sse4a" not in device.features:
            depth = depth._replace(widens_first=True)
            scratch += 4 * taps * channels * panels.width
        kernel = convolve(panels, depth, is_dilated(work), before, after)
    context.steps.append(
        Step(
            kernel,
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


def _share(context: Context, work: Convolution) -> Sharing:
    """Weights that some plan holds already keep their panels, and so their kernel."""
    device, weights = context.device, work.weights
    held = held_panels(context, weights).get(None, [])
    sparse = [panels for panels in held if panels.chunk]
    dense = [panels for panels in held if not panels.chunk]
    if sparse and can_skip(device, work):
        return share_sparse(device, work, sparse)
    # A sparse tile would widen a weight for every product, so those that narrow stay dense.
    is_sparse = not dense and sparse_speed(device, work) > 1
    if is_sparse and narrowest(weights, device) == FLOAT32 and is_finite(weights):
        return share_sparse(device, work, ())
    # Only a layer with few rows waits for its weights, and so gains by having them rounded.
    is_short = mean(math.prod(work.target.shape[:3])) <= costs.ROUNDING_ROWS
    precision = context.precision if is_short else FLOAT32
    stored = dense[0].stored if dense else type_of(narrowest(weights, device, precision))
    narrow = replace(device, vector_bytes=device.vector_bytes * 4 // weights.dtype.itemsize)
    panels, block, grid = share(dense_product(device, work), narrow, dense)
    return Sharing(panels._replace(type=type_of(weights.dtype), stored=stored), block, grid)


def sparse_speed(device: Target, work: Convolution) -> float:
    """How many times as fast it is likely to be if it skips zeros, or 1 if that is not worth it."""
    if not (work.is_sparse and can_skip(device, work)):
        return 1
    speed = best_cut(dense_product(device, work), device)[0] / least_sparse_cycles(device, work)
    return speed if speed > costs.SPARSE_COST else 1


def dense_product(device: Target, work: Convolution) -> Product:
    groups, height, width, channels, outputs = work.weights.shape
    pixels, taps = math.prod(work.target.shape[:3]), height * width
    # Weights that stay in a core's cache cost nothing to read again, so blocks can be small.
    # Larger ones are read once for each block, so blocks are as large as that cache allows.
    is_staged, room = bool(work.before.formula.terms), device.core_cache // 3
    most = room // (4 * typical(channels) * (taps if is_staged else min(taps, 4)) + 8 * taps)
    if mean(work.weights.nbytes) < room and mean(pixels) > 4 * costs.SMALL_BLOCK:
        most = min(most, costs.SMALL_BLOCK)
    can_pair = work.weights.is_constant and work.weights.dtype == FLOAT32
    can_pair = can_pair and channels % 2 == 0 and not is_few(channels)
    row_cycles = costs.PIXEL_CYCLES * (1 + is_staged)
    return Product(pixels, groups, outputs, most, row_cycles, TILE_HEIGHTS, can_pair)


def _padding_bytes(work: Convolution) -> int:
    """The zeros that stand for a pixel in the padding span as many bytes as a real pixel."""
    if is_pointwise(work):
        return 0
    shape, strides = work.source.shape, work.source.strides
    return (shape[3] - 1) * strides[3] + (shape[4] - 1) * strides[4] + work.source.dtype.itemsize
