"""Chooses a convolution's tile, by estimating the cycles that each would take."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from abut.compute.costs import gpu as costs
from abut.compute.move.gpu_kernel import WARP
from abut.compute.product.gpu_kernel import Tile
from abut.compute.product.gpu_pixels import LANES
from abut.ir.operations import Convolution
from abut.ir.sizes import typical
from abut.ir.spec import ceil_divide, round_up
from abut.ir.target import Target

_OWN_SHAPES = ((2, 4), (4, 4), (8, 4), (8, 8))
_SIDES = (8, 16, 32, 64, 128)
_MOST_FETCHED_VECTORS = 8  # that a thread holds in registers for the next round


class ProductShape(NamedTuple):
    """At the typical sizes."""

    groups: int
    pixels: int
    outputs: int
    terms: int  # with the padding of each tap's channels
    has_window: bool
    channels: int

    @staticmethod
    def of(work: Convolution, has_window: bool, itemsize: int = 4) -> ProductShape:
        groups, height, width, channels, outputs = map(typical, work.weights.shape)
        pixels = typical(math.prod(work.target.shape[:3]))
        terms = height * width * round_up(channels, 4 * LANES // itemsize)
        return ProductShape(groups, pixels, outputs, terms, has_window, channels)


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
            fetched = _fetched(tile, rows + columns)
            fits = tile.shared_floats * 4 <= device.group_bytes and tile.depth <= threads * LANES
            if fits and tile.depth >= 16 and 2 <= fetched <= _MOST_FETCHED_VECTORS:
                found.append(tile)
    return found


@functools.lru_cache(4096)
def choose_tile(product: ProductShape, device: Target) -> Tile:
    return min(tiles(device), key=lambda tile: cycles(tile, product, device.threads))


def least_cycles(product: ProductShape, device: Target) -> float:
    return cycles(choose_tile(product, device), product, device.threads)


def cycles(tile: Tile, product: ProductShape, multiprocessors: int) -> float:
    return costs.cycles(work_of(tile, product, multiprocessors), costs.TILE)


def work_of(tile: Tile, product: ProductShape, multiprocessors: int) -> costs.TileWork:
    """The instructions that a multiprocessor issues, and the latency that nothing hides."""
    groups, pixels, outputs, terms, has_window, _ = product
    count = groups * ceil_divide(pixels, tile.rows) * ceil_divide(outputs, tile.columns)
    each, rounds = ceil_divide(count, multiprocessors), ceil_divide(terms, tile.depth)
    steps, sums = tile.depth // tile.slices // LANES, tile.own_rows * tile.own_columns
    products, fetched = steps * LANES * sums, _fetched(tile, tile.rows + tile.columns)
    issues = each * rounds * tile.threads / WARP

    registers = tile.threads * (40 + 1.6 * sums + LANES * fetched)
    at_once = max(min(costs.REGISTERS // registers, costs.SHARED_FLOATS // tile.shared_floats), 1)
    waves = ceil_divide(each, int(at_once))
    handed = ceil_divide(tile.rows_at_once * tile.own_columns, LANES * tile.slices)
    return costs.TileWork(
        products=issues * products,
        reads=issues * steps * (tile.own_rows + tile.own_columns),
        fetches=issues * fetched,
        addresses=issues * _fetched(tile, tile.rows) * has_window,
        rounds=waves * rounds,
        serial_products=waves * rounds * products,
        partial_sums=waves * (tile.own_rows // tile.rows_at_once) * handed * tile.slices,
        steps=1,
    )


def _fetched(tile: Tile, lines: int) -> float:
    """The vectors that a thread loads in a round, for so many rows and columns."""
    return lines * tile.depth / LANES / tile.threads
