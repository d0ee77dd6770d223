"""Chooses a convolution's tile, by estimating the cycles that each would take."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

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
_REGISTERS, _SHARED_FLOATS = 64 << 10, 48 << 10  # of a multiprocessor


class Product(NamedTuple):
    groups: int
    pixels: int
    outputs: int
    terms: int
    has_window: bool

    @staticmethod
    def typical(groups: int, pixels: int, outputs: int, terms: int, has_window: bool) -> Product:
        return Product(
            typical(groups), typical(pixels), typical(outputs), typical(terms), has_window
        )

    @staticmethod
    def of(work: Convolution, has_window: bool) -> Product:
        groups, height, width, channels, outputs = work.weights.shape
        pixels, terms = math.prod(work.target.shape[:3]), height * width * round_up(channels, LANES)
        return Product.typical(groups, pixels, outputs, terms, has_window)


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
def choose_tile(product: Product, device: Target) -> Tile:
    return min(tiles(device), key=lambda tile: cycles(tile, product, device.threads))


def least_cycles(product: Product, device: Target) -> float:
    return cycles(choose_tile(product, device), product, device.threads)


def cycles(tile: Tile, product: Product, multiprocessors: int) -> float:
    """The instructions that a multiprocessor issues, and the latency that nothing hides.

    The weights are a least-squares fit to times on an H100.
    """
    groups, pixels, outputs, terms, has_window = product
    count = groups * ceil_divide(pixels, tile.rows) * ceil_divide(outputs, tile.columns)
    each, rounds = ceil_divide(count, multiprocessors), ceil_divide(terms, tile.depth)
    steps, sums = tile.depth // tile.slices // LANES, tile.own_rows * tile.own_columns
    products, reads = steps * LANES * sums, steps * (tile.own_rows + tile.own_columns)
    fetched = _fetched(tile, tile.rows + tile.columns)
    addressing = 13 * _fetched(tile, tile.rows) * has_window
    issued = tile.threads / WARP * (0.18 * products + 1.5 * reads + 8.5 * fetched + addressing)

    registers = tile.threads * (40 + 1.6 * sums + LANES * fetched)
    at_once = max(min(_REGISTERS // registers, _SHARED_FLOATS // tile.shared_floats), 1)
    handed = ceil_divide(tile.rows_at_once * tile.own_columns, LANES * tile.slices)
    gathered = tile.own_rows // tile.rows_at_once * handed * tile.slices
    latency = rounds * (175 + 0.35 * products) + 21 * gathered
    return each * rounds * issued + ceil_divide(each, int(at_once)) * latency


def _fetched(tile: Tile, lines: int) -> float:
    """The vectors that a thread loads in a round, for so many rows and columns."""
    return lines * tile.depth / LANES / tile.threads
