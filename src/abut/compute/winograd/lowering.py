"""Decides where Winograd convolution pays, and lowers it."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable

import numpy as np

from abut.compute.context import Context, chain_form, traffic, zeros
from abut.compute.costs import cpu as costs
from abut.compute.product.direct import dense_product, sparse_speed
from abut.compute.product.panels import Paneled, held_panels, packed
from abut.compute.product.reshaping import is_dilated, unpadded_share
from abut.compute.product.sharing import Product, best_cut, odd_lines, share
from abut.compute.product.tile import MOST_ROWS
from abut.compute.winograd.kernel import CHUNK, TILE_HEIGHTS, UNROLL, Variant, winograd
from abut.compute.winograd.patches import (
    patches_per_image,
    possible_patches,
    transformed,
    without_group,
)
from abut.ir.operations import Convolution
from abut.ir.sizes import mean
from abut.ir.spec import Array, ceil_divide, round_up
from abut.ir.step import Step
from abut.ir.target import Target


def possible_variants(work: Convolution) -> list[Variant]:
    patches = possible_patches(work, may_mix=True)
    return [Variant(patch, transforms) for patch in patches for transforms in (False, True)]


def choose_variant(context: Context, work: Convolution) -> Variant | None:
    """The variant that costs least, with its memory, or None if that is direct convolution."""
    if not (variants := possible_variants(work)):
        return None
    held = held_panels(context, work.weights)
    speed = sparse_speed(context.device, work)
    return min(
        [None, *variants],
        key=lambda one: (
            variant_cycles(work, one, context.device, speed) + _memory_cost(work, one, held)
        ),
    )


def _form(variant: Variant | None) -> Hashable:
    """A kernel that transforms the weights itself reads the same ones, whatever its patch."""
    return "taps" if variant and variant.transforms_weights else variant


def _memory_cost(work: Convolution, variant: Variant | None, held: Collection[Hashable]) -> float:
    """What one group's weights cost in the variant's form, in cycles, beside the forms `held`."""
    if _form(variant) in held:
        return 0
    nbytes = plain = work.weights.nbytes / work.weights.shape[0]
    if variant is not None and not variant.transforms_weights:
        nbytes *= variant.patch.points / variant.patch.taps
    if held:
        return nbytes * costs.COPY_PRICE if len(held) < costs.MOST_FORMS else math.inf
    return (nbytes - plain) * costs.GROWTH_PRICE if nbytes - plain >= costs.LARGE_GROWTH else 0


def variant_cycles(
    work: Convolution, variant: Variant | None, device: Target, speed: float = 1
) -> float:
    """For one group, summed over the threads. Skipping zeros gives direct convolution `speed`."""
    groups, height, width, channels, outputs = work.weights.shape
    inputs, results = ceil_divide(channels, device.lanes), ceil_divide(outputs, device.lanes)
    points, vectors = height * width, channels * results  # of weights, for one point
    product = dense_product(device, work) if variant is None else _product(work, variant, device)
    working, (_, block, (blocks, _, _)) = best_cut(product, device)
    working *= channels * device.threads / groups
    if variant is None:
        working *= points / speed * (unpadded_share(work) if is_dilated(work) else 1)
        others = 0.0
    else:
        working *= variant.patch.points
        cells = mean(product.rows) * variant.patch.points
        scratch = block * variant.patch.points * inputs * device.vector_bytes
        spilled = max(1 - device.core_cache * costs.SCRATCH_SHARE / scratch, 0)
        others = cells * (results * costs.OUTPUT_CYCLES + inputs * spilled * costs.SPILL_CYCLES)
        if variant.transforms_weights:
            others += blocks * variant.patch.points * vectors * costs.WEIGHT_CYCLES
        else:
            points = variant.patch.points
    rate = max(costs.MEMORY_BYTES_PER_CYCLE / device.threads, costs.LEAST_BYTES_PER_CYCLE)
    # Threads that cannot have outputs of their own share the rows, and each reads every weight.
    sharers = ceil_divide(device.threads, groups * ceil_divide(results, 2))
    rate = min(rate, costs.MEMORY_BYTES_PER_CYCLE / sharers)
    fetching = points * vectors * device.vector_bytes / rate
    return max(working, fetching) + min(working, fetching) * costs.UNHIDDEN_SHARE + others


def _product(work: Convolution, variant: Variant, device: Target) -> Product:
    """The matrix product of one point."""
    groups, _, _, channels, outputs = work.weights.shape
    patch, lanes = variant.patch, device.lanes
    patches = work.target.shape[0] * math.prod(patches_per_image(work, patch))
    # A block shares a core's cache with the weights if they fit. If they do not, it has to be
    # large enough for the products to hide the time that the weights take to arrive.
    patch_bytes = patch.points * (round_up(channels, lanes) + min(outputs, 4 * lanes)) * 4
    room = device.core_cache * 3 // 4 - patch.points * groups * channels * outputs * 4
    fewest, usual, largest = costs.WINOGRAD_BLOCKS
    most = min(room // patch_bytes, usual) if room >= fewest * patch_bytes else largest
    row_cycles, can_pair = costs.INPUT_CYCLES / lanes, not variant.transforms_weights
    return Product(patches, groups, outputs, most, row_cycles, TILE_HEIGHTS, can_pair)


def _arranged(variant: Variant, weights: Array) -> Array:
    groups, _, _, channels, outputs = weights.shape
    if spare := -channels % UNROLL:
        weights = np.pad(weights, [(0, 0), (0, 0), (0, 0), (0, spare), (0, 0)])
    if variant.transforms_weights:
        return weights.reshape(groups, -1, channels + spare, outputs).swapaxes(1, 2)
    return transformed(weights, variant.patch)


def lower_winograd(context: Context, work: Convolution, variant: Variant) -> None:
    device, lanes, patch = context.device, context.device.lanes, variant.patch
    source, target = without_group(work.source), without_group(work.target)
    groups, height, width, channels, outputs = work.weights.shape
    product = _product(work, variant, device)
    panels, block, grid = share(
        product, device, held_panels(context, work.weights).get(_form(variant), ())
    )
    arrange = functools.partial(_arranged, variant)
    weights = context.pack(
        work.weights, Paneled(_form(variant), panels), lambda w: packed(w, panels, arrange)
    )

    rows = block + MOST_ROWS
    planes = (rows * round_up(channels, lanes), rows * panels.width, CHUNK * panels.width)
    input_pitch, product_pitch, weight_pitch = map(odd_lines, planes)
    before, inputs = chain_form("before", work.before.map(without_group), passing=source.dtype)
    after, others = chain_form("after", work.after.map(without_group))
    context.steps.append(
        Step(
            winograd(variant, panels, channels % lanes > 0, before, after),
            grid,
            {
                "source": source,
                "target": target,
                "weights": weights,
                "zeros": zeros(groups * channels * 4),
                "padding": (work.windows[0].before, work.windows[1].before),
                "patches": product.rows,
                "patches_per_image": patches_per_image(work, patch),
                "block": block,
                "weight_pitch": weight_pitch,
                "depth": round_up(channels, UNROLL),
                "group_channels": (channels, outputs),
                "dilations": (work.windows[0].dilation, work.windows[1].dilation),
                "pitches": (input_pitch, block * lanes, product_pitch),
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
            scratch=patch.points
            * (input_pitch + product_pitch + weight_pitch * variant.transforms_weights)
            * 4,
        )
    )
