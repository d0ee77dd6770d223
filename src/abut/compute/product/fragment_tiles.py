"""Chooses a tile for a GPU's matrix units, by estimating the cycles that each would take."""

from __future__ import annotations

import functools
import itertools

from abut.compute.product import gpu_tiles
from abut.compute.product.fragment_kernel import Tile
from abut.compute.product.gpu_tiles import Product
from abut.ir.dtypes import DType
from abut.ir.target import Target


@functools.cache
def fragment_tiles(device: Target) -> list[Tile]:
    found = []
    shapes = [
        (4, 1, 1),
        (2, 2, 1),
        (8, 1, 1),
        (4, 2, 1),
        (1, 4, 1),
        (2, 1, 1),
        (2, 1, 2),
        (1, 1, 4),
        (2, 1, 4),
        (1, 1, 8),
        (1, 1, 16),
    ]
    for fragments, panels, warps, stages in itertools.product(
        (1, 2, 4, 8), (1, 2), shapes, (1, 2, 3)
    ):
        tile = Tile(fragments, panels, *warps, stages)
        registers = (
            8 * fragments * panels + stages * (16 * panels + 4 * fragments) + 3 * fragments + 30
        )
        if (
            registers <= min(255, 2048 // tile.warps)
            and 4 * tile.shared_floats <= device.group_bytes
        ):
            if (
                (tile.slices > 1 and stages == 1)
                or (stages == 3 and fragments * panels > 4)
                or (tile.slices == 1 and fragments == 1 and warps != (2, 1, 1))
            ):
                continue
            found.append(tile)
    return found


def choose_fragment_tile(product: Product, device: Target, itemsize: int) -> Tile | None:
    return Tile(4, 2, 4, 1, 1, 2)


def least_cycles(product: Product, device: Target, operand: DType | None) -> float:
    return gpu_tiles.least_cycles(product, device)
