"""Chooses a tile for a GPU's matrix units, by estimating the cycles that each would take."""

from __future__ import annotations

import functools
import itertools

from abut.compute.costs import gpu as costs
from abut.compute.move.gpu_kernel import WARP
from abut.compute.product import gpu_tiles
from abut.compute.product.fragment_kernel import ROUND_BYTES, FragmentTile
from abut.compute.product.gpu_tiles import ProductShape
from abut.ir.dtypes import DType
from abut.ir.spec import FLOAT32, ceil_divide
from abut.ir.target import Target

_SCHEDULERS = 4  # in a multiprocessor, each with its own matrix unit

# Warps down, across, and in slices. Small tiles are for small maps, which need slices.
_WHOLE = [(2, 1, 1), (4, 1, 1), (2, 2, 1), (4, 2, 1)]
_SLICED = [(1, 1, 2), (1, 1, 4), (1, 1, 8)]
_FAMILIES = [
    ([(1, 1), (2, 1)], [(2, 1, 1), (2, 1, 2), (1, 1, 16), *_SLICED], [2]),
    ([(1, 1), (2, 1)], _SLICED[1:], [4]),
    ([(4, 1), (4, 2)], [(2, 1, 2), *_SLICED, *_WHOLE], [2]),
    ([(4, 1), (8, 1), (8, 2)], _WHOLE[:3], [1]),
]


@functools.cache
def fragment_tiles(device: Target) -> list[FragmentTile]:
    every = (
        FragmentTile(*own, *warps, stages)
        for family in _FAMILIES
        for own, warps, stages in itertools.product(*family)
    )
    return [tile for tile in every if 4 * tile.shared_floats <= device.group_bytes]


@functools.lru_cache(4096)
def choose_fragment_tile(
    product: ProductShape, device: Target, operand: DType
) -> FragmentTile | None:
    """None if the product in shared memory is faster."""
    tile = min(fragment_tiles(device), key=lambda tile: _cycles(tile, product, device, operand))
    if operand != FLOAT32:
        return tile
    is_faster = _cycles(tile, product, device, operand) < gpu_tiles.least_cycles(product, device)
    return tile if is_faster else None


def least_cycles(product: ProductShape, device: Target, operand: DType | None) -> float:
    """By either kernel."""
    if operand is not None and (tile := choose_fragment_tile(product, device, operand)):
        return _cycles(tile, product, device, operand)
    return gpu_tiles.least_cycles(product, device)


def _cycles(tile: FragmentTile, product: ProductShape, device: Target, operand: DType) -> float:
    table = costs.TF32_FRAGMENTS if operand == FLOAT32 else costs.HALF_FRAGMENTS
    return costs.cycles(work_of(tile, product, device.threads, operand.itemsize), table)


def work_of(
    tile: FragmentTile, product: ProductShape, multiprocessors: int, itemsize: int
) -> costs.FragmentWork:
    """That of the busiest multiprocessor."""
    groups, pixels, outputs, terms, has_window, channels = product
    count = groups * ceil_divide(pixels, tile.rows) * ceil_divide(outputs, tile.columns)
    each, own = ceil_divide(count, multiprocessors), tile.fragments * tile.panels
    rounds, warps = ceil_divide(terms * itemsize, ROUND_BYTES * tile.slices), each * tile.warps
    turns, slices = ceil_divide(warps, _SCHEDULERS), tile.slices * (tile.slices > 1)

    operands = tile.stages * (16 * tile.panels + 4 * tile.fragments)
    splitting = (12 * tile.fragments + 16) * (itemsize == 4)
    registers = 30 + 8 * own + operands + splitting + (2 + 3 * has_window) * tile.fragments
    waves = ceil_divide(each, max(costs.REGISTERS // (min(registers, 255) * WARP * tile.warps), 1))
    return costs.FragmentWork(
        rounds=turns * rounds,
        panel_loads=warps * rounds * tile.panels,
        addresses=turns * rounds * tile.fragments * has_window,
        fetched=each * rounds * tile.slices * (tile.rows + tile.columns),
        results=turns * own,
        partial_sums=warps * own * bool(slices),
        waits=waves * ceil_divide(rounds, tile.stages),
        serial_products=waves * rounds * own,
        slices=waves * slices,
        kilobytes=groups * pixels * (channels + outputs) * itemsize / multiprocessors / 1000,
        steps=1,
    )
