"""Cuts a matrix product into tasks for the CPU: blocks of rows, by panels of output channels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from abut.compute.costs import cpu as costs
from abut.compute.product.tile import LINE, Panels, tile_cycles
from abut.ir.sizes import derived, is_open, typical
from abut.ir.spec import ceil_divide, round_up
from abut.ir.target import Target

_Choice = TypeVar("_Choice")


class Product(NamedTuple):
    """All costs are for one input channel, since their number multiplies everything alike."""

    rows: int
    groups: int
    outputs: int
    most_rows: int  # in one block
    row_cycles: float  # to make one row ready, which every thread does that has a part in its block
    heights: int  # how many heights of register tile the kernel has
    can_pair: bool = False  # its channels


class Sharing(NamedTuple):
    panels: Panels
    block: int
    grid: tuple[int, int, int]  # blocks, groups, panels


def odd_lines(floats: int) -> int:
    """Rows that lie an odd number of cache lines apart stay out of each other's cache sets."""
    return (ceil_divide(floats, LINE) // 2 * 2 + 1) * LINE


def paired_vectors(outputs: int, device: Target) -> int:
    """For outputs so few that one tile of four rows holds two sums for each. Otherwise 0."""
    vectors = ceil_divide(2 * outputs, device.lanes)
    return vectors if 5 * vectors < device.registers else 0


def share(product: Product, device: Target, held: Sequence[Panels] = ()) -> Sharing:
    """The cut with which the slowest thread is done soonest, at the typical sizes.

    Weights that are `held` in some panels stay in those, as another width is not worth a copy.
    """
    widths = tuple(sorted({panels.vectors for panels in held}, reverse=True))
    if not is_open(product):
        return _cut(product, device, *_choose(product, device, widths))
    usual = _typical(product)
    groups = usual.groups
    vectors, _ = _choose(usual, device, widths)
    panels, _, (_, _, count) = _cut(usual, device, vectors, 1)
    tallest, *_, lowest = panels.heights(vectors, product.heights)
    most = max(usual.most_rows // tallest, 1) * tallest
    # Few rows stay together if there is other work to share, since each block reads the weights.
    has_other_work = groups * count >= 4 * device.threads or groups * count % device.threads == 0
    fewest = min(costs.FEW_TILES * tallest, most) if has_other_work else lowest
    block = derived(_block, product.rows, most, fewest, tallest, lowest, device.threads, low=1)
    if is_open([product.outputs]):
        panels = panels._replace(last_vectors=0, is_ragged=True)
    grid = (
        ceil_divide(product.rows, block),
        product.groups,
        ceil_divide(product.outputs, panels.width),
    )
    return Sharing(panels, block, grid)


def best_cut(product: Product, device: Target) -> tuple[float, Sharing]:
    """The fewest cycles at the typical sizes, and the cut that takes them."""
    usual = _typical(product)
    cut = _cut(usual, device, *_choose(usual, device, ()))
    return dense_cycles(usual, device, cut), cut


def _typical(product: Product) -> Product:
    return Product._make([*map(typical, product[:4]), *product[4:]])


def _block(rows: int, most: int, fewest: int, tallest: int, lowest: int, ways: int) -> int:
    blocks = round_up(ceil_divide(rows, most), ways if rows > fewest else 1)
    return round_up(ceil_divide(rows, blocks), lowest if blocks <= 4 * ways else tallest)


def ways_through_rows(device: Target) -> list[int]:
    """Threads form a grid: so many ways through the rows, the rest through the outputs."""
    return [count for count in range(device.threads, 0, -1) if device.threads % count == 0]


def dense_cuts(
    product: Product, device: Target, widths: tuple[int, ...] = ()
) -> dict[tuple[int, int], Sharing]:
    """By the vectors in a panel, and the ways through the rows. The usual panels come first."""
    total = ceil_divide(product.outputs, device.lanes)
    widths = widths or ((4, 3, 2) if device.registers >= 32 else (2, 3))
    if product.can_pair and paired_vectors(product.outputs, device):
        widths = (total,)
    return {
        (vectors, ways): _cut(product, device, vectors, ways)
        for vectors in dict.fromkeys(min(vectors, total) for vectors in widths)
        for ways in ways_through_rows(device)
    }


def cheapest(cuts: Mapping[_Choice, Sharing], cycles: Callable[[Sharing], float]) -> _Choice:
    """A near tie with the first is not worth another kernel and another copy of the weights."""
    usual = next(iter(cuts.values())).panels
    return min(
        cuts,
        key=lambda one: cycles(cuts[one]) * (1 if cuts[one].panels == usual else costs.CHANGE_COST),
    )


@functools.lru_cache(4096)
def _choose(product: Product, device: Target, widths: tuple[int, ...]) -> tuple[int, int]:
    cuts = dense_cuts(product, device, widths)
    return cheapest(cuts, functools.partial(dense_cycles, product, device))


def _cut(product: Product, device: Target, vectors: int, ways: int) -> Sharing:
    total, is_ragged = (
        ceil_divide(product.outputs, device.lanes),
        product.outputs % device.lanes > 0,
    )
    panels = Panels(device.lanes, device.registers, vectors, total % vectors or vectors, is_ragged)
    if product.can_pair:
        panels = panels._replace(paired=paired_vectors(product.outputs, device))
    tallest, *_, lowest = panels.heights(vectors, product.heights)
    most = max(product.most_rows // tallest, 1) * tallest
    block = _block(product.rows, most, 0, tallest, lowest, ways)
    return Sharing(
        panels,
        block,
        (ceil_divide(product.rows, block), product.groups, ceil_divide(total, vectors)),
    )


def dense_cycles(product: Product, device: Target, sharing: Sharing) -> float:
    def products(vectors: int) -> float:
        heights, paired = sharing.panels.heights(vectors, product.heights), sharing.panels.paired
        whole, rest = divmod(sharing.block, heights[0])
        tiles = [(whole, heights[0]), (rest > 0, min(h for h in heights if h >= rest))]
        cycles = sum(number * tile_cycles(height, paired or vectors) for number, height in tiles)
        return cycles / 2 if paired else cycles

    return thread_cycles(device, sharing, products, product.row_cycles)


def thread_cycles(
    device: Target, sharing: Sharing, products: Callable[[int], float], row_cycles: float
) -> float:
    """Of the slowest thread. `products` gives those of a block by a panel of so many vectors."""
    panels, block, (blocks, groups, count) = sharing
    usual, last = (
        products(vectors) + vectors * device.vector_bytes * costs.FETCH_CYCLES_PER_BYTE
        for vectors in (panels.vectors, panels.last_vectors)
    )
    tasks = ceil_divide(blocks * groups * count, device.threads)
    rounds, extra = divmod(tasks, count)
    preparing = ceil_divide(tasks, groups * count) * block * row_cycles
    return rounds * ((count - 1) * usual + last) + extra * usual + preparing
