"""Decides where direct convolution on the CPU skips zeros, and cuts it into tasks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from abut.compute.costs import cpu as costs
from abut.compute.halves import pieces
from abut.compute.product.reshaping import is_dilated
from abut.compute.product.sharing import Sharing, paired_vectors
from abut.compute.product.sparse_kernel import MASK_BITS, sparse_heights
from abut.compute.product.tile import LINE, Panels, tile_cycles
from abut.interop.store import release
from abut.ir.operations import Convolution
from abut.ir.sizes import always, derived, mean, typical
from abut.ir.spec import FLOAT32, ceil_divide, round_up
from abut.ir.target import Target
from abut.ir.view import View

_MOST_VECTORS = 12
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
    for piece in pieces(weights):
        found = np.isfinite(piece.view(FLOAT32)).all()
        release(piece)
        if not found:
            return False
    return True


def sparse_speed(device: Target, work: Convolution) -> float:
    """How many times as fast as the processor's peak it is likely to be, or 1 if not worth it."""
    if not (work.is_sparse and can_skip(device, work)):
        return 1
    rows, outputs = typical(math.prod(work.target.shape[:3])), work.weights.shape[4]
    density = costs.DENSITY
    if not is_dilated(work):  # else the dense kernel skips padding too
        for window, extent in zip(work.windows, work.source.shape[1:3], strict=True):
            density *= max(1 - mean(window.before) / 1.5 / mean(extent), 0.5)
    cycles, _, _ = _choose(rows, outputs, work.weights.shape[3], density, device, ())
    dense = rows * ceil_divide(outputs, device.lanes) / costs.PRODUCTS_PER_CYCLE / device.threads
    dense += ceil_divide(outputs, device.lanes) * _fetch_cycles(device) / device.threads
    dense += rows * costs.PIXEL_CYCLES / device.threads
    speed = dense / cycles
    return speed if speed > costs.SPARSE_COST else 1


def share_sparse(device: Target, work: Convolution, held: Sequence[Panels]) -> Sharing:
    """The cut with which the slowest thread is done soonest, in any panels that are `held`."""
    rows, (channels, outputs) = math.prod(work.target.shape[:3]), work.weights.shape[3:]
    _, panels, ways = _choose(typical(rows), outputs, channels, costs.DENSITY, device, tuple(held))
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


@functools.lru_cache(4096)
def _choose(
    rows: int, outputs: int, channels: int, density: float, device: Target, held: tuple[Panels, ...]
) -> tuple[float, Panels, int]:
    """The cycles for each term, the panels, and the ways through the rows."""
    total = ceil_divide(outputs, device.lanes)
    widths = dict.fromkeys(min(vectors, total) for vectors in (8, *range(_MOST_VECTORS, 3, -1)))
    options = held or [_panels(vectors, outputs, channels, device) for vectors in widths]
    ways = [count for count in range(device.threads, 0, -1) if device.threads % count == 0]
    cuts = [
        (cycles(rows, outputs, density, device, panels, count), panels, count)
        for panels in options
        for count in ways
    ]
    return min(cuts, key=lambda cut: cut[0] * (1 if cut[1] is options[0] else costs.CHANGE_COST))


def _fetch_cycles(device: Target) -> float:
    return device.vector_bytes * costs.FETCH_CYCLES_PER_BYTE


def cycles(
    rows: int, outputs: int, density: float, device: Target, panels: Panels, ways: int
) -> float:
    """Of the slowest thread, for one input channel at one tap."""
    block, count = _block(rows, ways), ceil_divide(outputs, panels.width)

    def panel_cycles(vectors: int) -> float:
        # A tile skips only the channels in which all of its pixels are zero.
        products = min(
            (1 - (1 - density) ** height) * tile_cycles(height, vectors) / height
            for height in sparse_heights(vectors, device.registers)
        )
        others = vectors * costs.PARTIAL_CYCLES / panels.chunk + costs.MASK_CYCLES / device.lanes
        return block * (products + others) + vectors * _fetch_cycles(device)

    usual, last = panel_cycles(panels.vectors), panel_cycles(panels.last_vectors)
    tasks = ceil_divide(ceil_divide(rows, block) * count, device.threads)
    rounds, extra = divmod(tasks, count)
    preparing = ceil_divide(tasks, count) * block * costs.PIXEL_CYCLES
    return rounds * ((count - 1) * usual + last) + extra * usual + preparing
