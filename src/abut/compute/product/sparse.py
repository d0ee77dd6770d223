"""Decides where direct convolution on the CPU skips zeros, and cuts it into tasks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from abut.compute.costs import cpu as costs
from abut.compute.halves import is_within
from abut.compute.product.reshaping import is_dilated, unpadded_share
from abut.compute.product.sharing import (
    Sharing,
    cheapest,
    paired_vectors,
    thread_cycles,
    ways_through_rows,
)
from abut.compute.product.sparse_kernel import MASK_BITS, sparse_heights
from abut.compute.product.tile import LINE, Panels, tile_cycles
from abut.ir.operations import Convolution
from abut.ir.sizes import always, derived, typical
from abut.ir.spec import FLOAT32, ceil_divide, round_up
from abut.ir.target import Target
from abut.ir.view import View

_WIDTHS = (8, 12, 11, 10, 9, 7, 6, 5, 4)  # in vectors, from the usual one
_LEAST_CHANNELS = 16


def can_skip(device: Target, work: Convolution) -> bool:
    """Only x86 makes a bit mask of a vector in one step."""
    groups, _, _, channels, outputs = work.weights.shape
    is_plain = work.weights.is_constant and work.weights.dtype == FLOAT32 and always(groups, 1)
    has_window = any(
        not (always(w.size, 1) and always(w.before, 0) and always(w.after, 0)) for w in work.windows
    )
    is_staged = bool(work.before.formula.terms)
    return (
        is_plain
        and "avx2" in device.features
        and channels >= _LEAST_CHANNELS
        and not paired_vectors(outputs, device)
        and not (is_staged and has_window)
    )


def is_finite(weights: View) -> bool:
    """Zero times anything else is NaN, and must not be skipped."""
    return is_within(weights, float(np.finfo(FLOAT32).max))


def least_sparse_cycles(device: Target, work: Convolution) -> float:
    """Of the best cut, with as many zeros as are usual."""
    rows, density = typical(math.prod(work.target.shape[:3])), costs.DENSITY
    density *= 1 if is_dilated(work) else unpadded_share(work)  # else the dense kernel skips it too
    channels, outputs = work.weights.shape[3:]
    choice = _choose(rows, channels, outputs, device, ())
    return sparse_cycles(density, device, _cut(rows, outputs, *choice))


def share_sparse(device: Target, work: Convolution, held: Sequence[Panels]) -> Sharing:
    """The cut with which the slowest thread is done soonest, in any panels that are `held`."""
    rows, (channels, outputs) = math.prod(work.target.shape[:3]), work.weights.shape[3:]
    return _cut(rows, outputs, *_choose(typical(rows), channels, outputs, device, tuple(held)))


def _cut(rows: int, outputs: int, panels: Panels, ways: int) -> Sharing:
    block = derived(_block, rows, ways, low=1)
    return Sharing(panels, block, (ceil_divide(rows, block), 1, ceil_divide(outputs, panels.width)))


def _block(rows: int, ways: int) -> int:
    blocks = round_up(ceil_divide(rows, costs.SPARSE_BLOCK), ways)
    return round_up(ceil_divide(rows, blocks), 2)


def _panels(vectors: int, outputs: int, channels: int, device: Target) -> Panels:
    lanes, total = device.lanes, ceil_divide(outputs, device.lanes)
    room = int(device.first_cache * costs.CHUNK_SHARE) // (vectors * device.vector_bytes)
    chunk = min(max(room // LINE, 1) * LINE, MASK_BITS, round_up(channels, 2 * LINE))
    last, is_ragged = total % vectors or vectors, outputs % lanes > 0
    return Panels(lanes, device.registers, vectors, last, is_ragged, chunk=chunk)


def sparse_cuts(
    rows: int, channels: int, outputs: int, device: Target, held: Sequence[Panels] = ()
) -> dict[tuple[Panels, int], Sharing]:
    """By the panels, and the ways through the rows."""
    total = ceil_divide(outputs, device.lanes)
    widths = dict.fromkeys(min(vectors, total) for vectors in _WIDTHS)
    return {
        (panels, ways): _cut(rows, outputs, panels, ways)
        for panels in held or [_panels(vectors, outputs, channels, device) for vectors in widths]
        for ways in ways_through_rows(device)
    }


@functools.lru_cache(4096)
def _choose(
    rows: int, channels: int, outputs: int, device: Target, held: tuple[Panels, ...]
) -> tuple[Panels, int]:
    cuts = sparse_cuts(rows, channels, outputs, device, held)
    return cheapest(cuts, functools.partial(sparse_cycles, costs.DENSITY, device))


def sparse_cycles(density: float, device: Target, sharing: Sharing) -> float:
    """For one input channel at one tap."""

    def products(vectors: int) -> float:
        # A tile skips only the channels in which all of its pixels are zero.
        tiles = min(
            (1 - (1 - density) ** height) * tile_cycles(height, vectors) / height
            for height in sparse_heights(vectors, device.registers)
        )
        partial = vectors * costs.PARTIAL_CYCLES / sharing.panels.chunk
        waiting = vectors * device.vector_bytes * costs.CHUNK_CYCLES_PER_BYTE
        return sharing.block * (tiles + partial + costs.MASK_CYCLES / device.lanes) + waiting

    return thread_cycles(device, sharing, products, costs.PIXEL_CYCLES)
