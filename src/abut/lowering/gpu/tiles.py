"""Chooses a convolution's tile, by estimating the cycles that each would take."""

from __future__ import annotations

import functools
import itertools

from abut.core.spec import ceil_divide
from abut.core.target import Target
from abut.kernels.gpu.convolution import LANES, Tile

_OWN_SHAPES = ((2, 4), (4, 4), (8, 4), (8, 8))
_SIDES = (8, 16, 32, 64, 128)
_WARP = 32
_MOST_FETCHED_VECTORS = 8  # that a thread holds in registers for the next round


@functools.cache
def tiles(device: Target) -> list[Tile]:
    """Every tile that the device can run, and that wastes none of its threads."""
    found = []
    sizes = (device.group_threads // 2, device.group_threads)
    for rows, columns, own, threads in itertools.product(_SIDES, _SIDES, _OWN_SHAPES, sizes):
        slices = threads // (rows // own[0] * (columns // own[1]))
        if not 1 <= slices <= 32 or not 0.25 <= rows / columns <= 8:
            continue
        for steps in (1, 2, 4):
            tile = Tile(rows, columns, *own, slices, slices * steps * LANES)
            fetched = (rows + columns) * tile.depth / LANES / threads
            fits = tile.shared_floats * 4 <= device.group_bytes and tile.depth <= threads * LANES
            if fits and tile.depth >= 16 and 2 <= fetched <= _MOST_FETCHED_VECTORS:
                found.append(tile)
    return found


@functools.lru_cache(4096)
def choose_tile(groups: int, pixels: int, outputs: int, terms: int, device: Target) -> Tile:
    return min(tiles(device), key=lambda tile: cycles(tile, groups, pixels, outputs, terms, device))


def cycles(tile: Tile, groups: int, pixels: int, outputs: int, terms: int, device: Target) -> float:
    count = groups * ceil_divide(pixels, tile.rows) * ceil_divide(outputs, tile.columns)
    rounds, warps = ceil_divide(terms, tile.depth), tile.threads / _WARP
    steps = tile.depth // tile.slices // LANES
    fetched = (tile.rows + tile.columns) * tile.depth / LANES / tile.threads
    products = steps * LANES * tile.own_rows * tile.own_columns
    reads = steps * (tile.own_rows + tile.own_columns)
    work = warps * (products / 4 + 1.5 * reads + 8 * fetched + 10)
    ending = warps * (40 + 3 * tile.own_rows * tile.own_columns)
    each = ceil_divide(count, device.threads)
    resident = max(65536 // (tile.threads * (48 + 2 * tile.own_rows * tile.own_columns)), 1)
    return each * (rounds * work + ending) + ceil_divide(each, resident) * (rounds * 300 + 1000)
